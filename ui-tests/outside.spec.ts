import { spawn } from 'node:child_process';

import { expect, test } from './support/fixtures';
import { button, hold } from './support/lab';

test('a kernel of VS Code is named, looked into, parked and resumed', async ({
  lab,
  machine
}, testInfo) => {
  const code = `__vsc_ipynb_file__ = "/projects/tune.ipynb"\n${hold(1)}`;
  const file = testInfo.outputPath('kernel-v3abc.json');
  const kernel = spawn('python', ['-m', 'ipykernel_launcher', `--f=${file}`, '-c', code], {
    env: { ...process.env, ...(await machine.environment()), IPYTHONDIR: testInfo.outputPath() },
    stdio: 'ignore'
  });
  try {
    await lab.showPanel();
    await expect(lab.row('VS Code kernel')).toContainText('idle');

    await lab.row('VS Code kernel').getByRole('button', { expanded: false }).first().click();

    const row = lab.row('tune.ipynb (VS Code kernel)');
    await expect(button(row, 'Drop model')).toBeVisible();
    await lab.expectAccessible();
    await button(row, /^Park/).click();
    await expect(row).toContainText('parked in host RAM');
    await button(row, 'Resume').click();
    await expect(row).toContainText('1.3 GiB');
  } finally {
    kernel.kill('SIGKILL');
  }
});
