import AxeBuilder from '@axe-core/playwright';
import type { JupyterFrontEnd } from '@jupyterlab/application';
import type { NotebookPanel } from '@jupyterlab/notebook';
import type { ReadonlyJSONObject } from '@lumino/coreutils';
import { expect, type Locator, type Page } from '@playwright/test';

import type { Server } from './server';

declare global {
  interface Window {
    jupyterapp: JupyterFrontEnd;
  }
}

/** Playwright would otherwise have the page draw 60 frames a second while it waits. */
const POLLING = { polling: 50 };

/** Code that takes this much GPU memory in a variable. */
export function allocate(name: string, gib: number | string): string {
  return `${name} = torch.empty(int(${gib} * 2**30), dtype=torch.uint8, device="cuda")`;
}

/** Code that leaves this much in the variable `model`, and this much more as cache. */
export function hold(liveGib: number | string, cacheGib = 0): string {
  const cache = cacheGib ? `\n${allocate('batch', cacheGib)}\ndel batch` : '';
  return `import torch\n${allocate('model', liveGib)}${cache}`;
}

/** Code that writes to a tensor. */
export function fill(name: string, value: number): string {
  return `${name}.fill_(${value});`;
}

export function button(within: Locator, name: string | RegExp): Locator {
  return within.getByRole('button', { name, exact: true });
}

/** An open notebook, and what GPU Guard shows on it. */
export class Notebook {
  readonly panel: Locator;
  readonly banners: Locator;
  readonly figure: Locator;

  constructor(
    private readonly _page: Page,
    readonly id: string
  ) {
    this.panel = _page.locator(`[id="${id}"]`);
    this.banners = this.panel.locator('.jp-GpuGuard-banner .jp-GpuGuard-notice');
    this.figure = this.panel.locator('.jp-GpuGuard-indicator');
  }

  cell(index: number): Locator {
    return this.panel.locator('.jp-CodeCell').nth(index);
  }

  output(index: number): Locator {
    return this.cell(index).locator('.jp-OutputArea');
  }

  finding(index: number): Locator {
    return this.cell(index).locator('.jp-GpuGuard-notice');
  }

  async activate(): Promise<void> {
    await this._page.evaluate(id => window.jupyterapp.shell.activateById(id), this.id);
    await expect(this.panel).toBeVisible();
  }

  /** Run a cell as a user does, without waiting for it. */
  async start(index: number): Promise<void> {
    await this.activate();
    await this.cell(index).locator('.jp-InputArea-prompt').click();
    await this._page.keyboard.press('Control+Enter');
  }

  async run(index: number): Promise<void> {
    const prompt = this.cell(index).locator('.jp-InputArea-prompt');
    const before = await prompt.textContent();
    await this.start(index);
    await expect(prompt).not.toHaveText(before!);
    await expect(prompt).toHaveText(/\d/);
  }
}

/** JupyterLab or Jupyter Notebook, with the parts of GPU Guard that tests look at. */
export class Lab {
  readonly panel: Locator;
  readonly dialog: Locator;
  readonly statusItem: Locator;
  /** What our code has thrown or logged as an error. JupyterLab's own are not ours to judge. */
  readonly errors: string[] = [];

  constructor(
    private readonly _page: Page,
    private readonly _server?: Server
  ) {
    this.panel = _page.locator('#jp-gpu-guard');
    this.dialog = _page.locator('.jp-Dialog-content');
    this.statusItem = _page.locator('#jp-main-statusbar .jp-GpuGuard-indicator');
    const note = (error: string) =>
      /jupyter-gpu-guard|^Warning: /.test(error) && this.errors.push(error);
    _page.on('pageerror', ({ stack = '' }) => note(stack));
    _page.on('console', message => {
      if (message.type() === 'error') {
        note(`${message.text()} at ${message.location().url}`);
      }
    });
  }

  /** Load a route of the server, and wait until the application has restored its layout. */
  async visit(route = 'lab'): Promise<void> {
    await this._page.goto(`${this._server!.url}/${route}?token=${this._server!.token}`);
    await this._restored();
  }

  async reload(): Promise<void> {
    await this._page.reload();
    await this._restored();
  }

  /** A holder's row, and not the one that it may have among those who wait. */
  row(label: string): Locator {
    const name = this._page.locator('.jp-GpuGuard-name').getByText(label, { exact: true });
    return this.panel.locator('[data-holder]').filter({ has: name });
  }

  toast(text: string | RegExp): Locator {
    return this._page.locator('.Toastify__toast').filter({ hasText: text });
  }

  /** Choose from a row's overflow menu. */
  async choose(label: string, item: string): Promise<void> {
    // A menu has the actions of the moment at which it opens, and there are none during one.
    await expect(this.row(label).locator('.jp-GpuGuard-progress')).toBeHidden();
    await button(this.row(label), `Actions on ${label}`).click();
    await this._page.getByRole('menuitem', { name: item }).click();
  }

  /** Start a command once it is enabled. It may go on to wait for an answer in a dialog. */
  async command(id: string, args: ReadonlyJSONObject = {}): Promise<void> {
    await this._page.waitForFunction(
      ([id, json]) => {
        const { commands } = window.jupyterapp;
        const args = JSON.parse(json) as never;
        const isEnabled = commands.isEnabled(id, args);
        if (isEnabled) {
          void commands.execute(id, args);
        }
        return isEnabled;
      },
      [id, JSON.stringify(args)] as const,
      POLLING
    );
  }

  async showPanel(): Promise<void> {
    await this.command('gpu-guard:show-panel');
    await expect(this.panel).toBeVisible();
  }

  /** Click a tab of the side bar. */
  async openSideTab(id: string): Promise<void> {
    await this._page.locator(`.jp-SideBar [data-id="${id}"]`).click();
    await expect(this._page.locator(`[id="${id}"]`)).toBeVisible();
  }

  /** Drag the edge of the open panel. */
  async setPanelWidth(width: number): Promise<void> {
    const { mouse } = this._page;
    await expect(this.panel).toBeVisible();
    const box = (await this.panel.boundingBox())!;
    await mouse.move(box.x + box.width + 1, box.y + box.height / 2);
    await mouse.down();
    await mouse.move(box.x + width + 1, box.y + box.height / 2);
    await mouse.up();
    await expect.poll(async () => (await this.panel.boundingBox())!.width).toBeCloseTo(width, -1);
  }

  async setTheme(name: 'Light' | 'Dark' | 'Dark High Contrast'): Promise<void> {
    const theme = `JupyterLab ${name}`;
    await this.command('apputils:change-theme', { theme });
    await expect(this._page.locator('body')).toHaveAttribute('data-jp-theme-name', theme);
    await expect(this._page.locator('#jupyterlab-splash')).toHaveCount(0);
  }

  /** Save the current notebook. */
  async save(): Promise<void> {
    await this._page.evaluate(() =>
      (window.jupyterapp.shell.currentWidget as NotebookPanel).context.save()
    );
  }

  /** Write a notebook with these cells, open it, and wait for its kernel. */
  async notebook(name: string, cells: string[]): Promise<Notebook> {
    this._server!.writeNotebook(name, cells);
    return this.open(name);
  }

  async open(path: string): Promise<Notebook> {
    await this.command('docmanager:open', { path });
    return this.ready(path);
  }

  async ready(path: string): Promise<Notebook> {
    const id = await this._page.waitForFunction(
      path => {
        const app: JupyterFrontEnd | undefined = window.jupyterapp;
        const panel = app?.shell.currentWidget as NotebookPanel | null | undefined;
        const session = panel?.sessionContext;
        return (
          session?.path === path &&
          session.session?.kernel?.connectionStatus === 'connected' &&
          panel!.id
        );
      },
      path,
      POLLING
    );
    return new Notebook(this._page, (await id.jsonValue()) as string);
  }

  async restartKernel(): Promise<void> {
    await this._page.evaluate(() =>
      (window.jupyterapp.shell.currentWidget as NotebookPanel).sessionContext.restartKernel()
    );
  }

  /** Check everything of ours that is on the screen with axe-core. */
  async expectAccessible(): Promise<void> {
    // JupyterLab's body has no height, from which axe-core concludes that no text can be seen.
    await this._page.addStyleTag({ content: 'body { height: 100vh }' });
    const { passes, violations } = await new AxeBuilder({ page: this._page })
      .include('.jp-GpuGuard')
      .setLegacyMode()
      .analyze();
    const found = violations.flatMap(({ id, nodes }) =>
      nodes.map(node => `${id}: ${node.html} ${node.failureSummary}`)
    );
    expect(found).toEqual([]);
    expect(passes.map(({ id }) => id)).toContain('color-contrast');
  }

  private async _restored(): Promise<void> {
    await this._page.waitForFunction(() => !!window.jupyterapp, null, POLLING);
    await this._page.evaluate(() => window.jupyterapp.restored.then(() => undefined));
    await expect(this._page.locator('#jupyterlab-splash')).toHaveCount(0);
  }
}
