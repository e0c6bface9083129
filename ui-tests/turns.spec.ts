import { expect, test } from './support/fixtures';
import { allocate, button, fill, hold } from './support/lab';
import { GIB } from './support/machine';

const UNTIL_DONE = 'import os, time\nwhile not os.path.exists("done"):\n    time.sleep(0.1)';

// Turns may park only half of the host's RAM, so most of the card is taken from the start.
test.beforeEach(({ machine }) => machine.call('occupy', 7 * GIB));

test('after one click, notebooks take turns with one quiet line each', async ({
  lab,
  page,
  server
}) => {
  const a = await lab.notebook('a.ipynb', [
    `${hold(2)}\n${fill('model', 7)}`,
    'print(model[0:1].item(), model.device)',
    UNTIL_DONE
  ]);
  await a.run(0);
  const b = await lab.notebook('b.ipynb', [`import torch\n${allocate('x', 2)}\nprint("fits")`]);
  await b.run(0);
  await lab.showPanel();
  const toggle = lab.panel.getByRole('switch', { name: 'Take turns' });
  await expect(toggle).not.toBeChecked();
  await expect(button(b.finding(0), 'Park a.ipynb and run again')).toBeVisible();

  await button(b.finding(0), 'Take turns from now on and run again').click();

  await expect(b.output(0)).toHaveText('fits');
  await expect(b.cell(0)).toContainText(/Parked a\.ipynb to make room, \d\.\d s\./);
  await expect(toggle).toBeChecked();
  await a.run(1);
  await expect(a.output(1)).toHaveText('7 cuda:0');
  await expect(a.cell(1)).toContainText('Parked b.ipynb to make room');
  await expect(page.locator('.Toastify__toast')).toHaveCount(0);

  await test.step('an allocation behind a busy notebook shows in its cell and the panel', async () => {
    await a.start(2);
    // No other test has this name, since a shared server's Recent Actions outlast a test.
    const c = await lab.notebook('late.ipynb', [
      `import torch\n${allocate('x', 2)}\nprint("fits")`
    ]);
    await c.start(0);
    await expect(c.cell(0)).toContainText('Waiting for 2 GiB. a.ipynb is running a cell.');
    await expect(page.locator('.jp-GpuGuard-waiting')).toContainText('late.ipynb');
    await lab.expectAccessible();
    server.writeFile('done');
    await expect(c.output(0)).toHaveText('fits');
    await expect(c.finding(0)).toHaveCount(0);
  });

  await lab.command('gpu-guard:show-journal');
  await expect(lab.panel.getByText('To make room for late.ipynb')).toBeVisible();
  await expect(
    lab.panel.getByText(/^late\.ipynb waits for 2 GiB on GPU 0\. a\.ipynb/)
  ).toBeVisible();
  await toggle.press('Space');
  await expect(toggle).not.toBeChecked();
});

test('a turn that does not come says why, and its button lets it go on', async ({ lab, page }) => {
  await lab.command('gpu-guard:take-turns', { on: true });
  const a = await lab.notebook('a.ipynb', [hold(2), 'print("back")']);
  await a.run(0);
  await lab.showPanel();
  await expect(lab.row('a.ipynb')).toBeVisible();
  await lab.command('gpu-guard:pin');
  await expect(lab.row('a.ipynb')).toContainText('pinned');
  const b = await lab.notebook('b.ipynb', [
    'import cupy\narray = cupy.zeros(2**31)\nprint("fits")'
  ]);
  await lab.command('gpu-guard:run-when-room', { bytes: 2.5 * GIB });
  const inPanel = page.locator('.jp-GpuGuard-waiting');
  for (const place of [b.cell(0), inPanel]) {
    await expect(place).toContainText('a.ipynb is idle. It is pinned.');
  }
  await lab.expectAccessible();
  await button(inPanel, 'Unpin a.ipynb').click();
  await expect(b.output(0)).toHaveText('fits');

  await test.step("the driver's consent is asked for under the waiting cell", async () => {
    await a.start(1);
    await expect(a.cell(1)).toContainText('It uses CuPy, which only the driver can park');
    await button(a.cell(1), 'Park b.ipynb with the driver').click();
    await button(lab.dialog, 'Turn On Parking').click();
    await expect(lab.row('b.ipynb')).toContainText('parked in host RAM');
    await expect(a.output(1)).toHaveText('back');
    await expect(page.locator('.jp-Notification-Toast-error')).toHaveCount(0);
  });
});

test('three notebooks that load piece by piece under Run All all end well', async ({
  lab,
  page,
  server
}) => {
  await lab.command('gpu-guard:take-turns', { on: true });
  const cells = [
    `import torch\n${UNTIL_DONE}`,
    `layers = []
for number in range(13):
    layers.append(torch.ones(200 * 2**20, dtype=torch.uint8, device="cuda").fill_(number))
    time.sleep(0.1)`,
    'print(sum(layer.item() for layer in layers))'
  ];
  const notebooks = [];
  for (const name of ['a', 'b', 'c']) {
    notebooks.push(await lab.notebook(`${name}.ipynb`, cells));
    await lab.command('notebook:run-all-cells');
  }

  server.writeFile('done');

  for (const notebook of notebooks) {
    await notebook.activate();
    await expect(notebook.output(2)).toHaveText('78');
    await expect(notebook.panel.locator('[data-mime-type$="stderr"]')).toHaveCount(0);
    await expect(notebook.panel.locator('.jp-GpuGuard-notice')).toHaveCount(0);
  }
  await expect(page.locator('.Toastify__toast')).toHaveCount(0);
});
