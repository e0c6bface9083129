import path from 'node:path';

import { expect } from '@playwright/test';

import { button, hold } from '../support/lab';
import { test } from './deployment';

function image(name: string): string {
  return path.join(__dirname, '../../docs/images', `${name}.png`);
}

test.describe(() => {
  test.use({ deploymentArgs: ['--one-account'] });

  test("the admin's page", async ({ hub }) => {
    await (await hub.work('owner', 'finetune.ipynb', [hold(0.5, 8)])).notebook.run(0);
    const asker = await hub.work('asker', 'next.ipynb', [hold(1)]);
    await asker.notebook.run(0);
    await asker.lab.showPanel();
    await button(asker.lab.row('owner'), /Ask for It Back/).click();
    await button(asker.lab.dialog, 'Ask').click();

    const admin = await hub.visit('admin', 'services/gpu-guard/');
    await expect(admin.getByText('None yet')).toBeVisible();
    await expect(admin.getByRole('button', { name: 'Release' })).toHaveCount(2);
    await admin.screenshot({ path: image('hub'), fullPage: true });
  });
});

test.describe(() => {
  test.use({ deploymentArgs: ['--one-account', '--turns'] });

  test('a place in line', async ({ hub }) => {
    const { lab, notebook, page } = await hub.work('asker', 'next.ipynb', [hold(1), 'model.shape']);
    await page.setViewportSize({ width: 1170, height: 540 });
    await lab.showPanel();
    await notebook.run(0);
    await hub.run('owner', hold(1));
    await hub.run('bystander', hold(1));
    await hub.run('bystander', 'import time; time.sleep(600)', 'start');
    await hub.run('owner', 'model.shape', 'start');
    const admin = await hub.visit('admin', 'services/gpu-guard/');
    await expect(admin.getByRole('table', { name: 'Waiting' })).toContainText('owner');
    await notebook.start(1);
    await expect(notebook.cell(1)).toContainText('You are number 2 in line.');
    await lab.toast('To make room').getByTitle('Hide notification').click();
    await button(lab.toast('Jupyter news'), 'No').click();
    await expect(lab.toast(/./)).toHaveCount(0);
    await page.screenshot({ path: image('hub-line') });
  });
});
