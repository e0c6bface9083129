import { spawn } from 'node:child_process';
import { once } from 'node:events';
import { cpSync } from 'node:fs';
import path from 'node:path';
import { createInterface } from 'node:readline';

import { type Browser, expect, type Page, test as base } from '@playwright/test';

import { Lab, type Notebook } from '../support/lab';
import { notebookOf, writePageConfig } from '../support/server';

type Role = 'owner' | 'asker' | 'bystander' | 'remote' | 'admin';

interface IDeployment {
  url: string;
  directory: string;
  names: Record<Role, string>;
  tokens: Record<'owner' | 'asker', string>;
}

/** A JupyterHub with two nodes, as tests/hub/for_browser.py sets it up. */
class Hub {
  constructor(
    private readonly _browser: Browser,
    private readonly _deployment: IDeployment,
    private readonly _tell: (line: string) => Promise<unknown>
  ) {}

  get names(): Record<Role, string> {
    return this._deployment.names;
  }

  /** Log in with a browser of the user's own, and go to a path under the Hub's prefix. */
  async visit(role: Role, target: string): Promise<Page> {
    const page = await this._browser.newPage();
    await page.goto(this._deployment.url + target);
    await page.getByLabel('Username').fill(this.names[role]);
    await page.getByLabel('Password').fill('-');
    await page.getByRole('button', { name: 'Sign in' }).click();
    return page;
  }

  /** Where turns are taken, have a user without a browser run, start or interrupt a cell. */
  async run(
    role: 'owner' | 'bystander',
    code: string,
    how: 'run' | 'start' | 'interrupt' = 'run'
  ): Promise<void> {
    await this._tell(JSON.stringify([role, code, how]));
  }

  /** Log in to JupyterLab, with a new notebook open. */
  async work(role: 'owner' | 'asker', name: string, cells: string[]): Promise<IDesk> {
    const server = `user/${this.names[role]}`;
    const written = await fetch(`${this._deployment.url}${server}/api/contents/${name}`, {
      method: 'PUT',
      headers: { Authorization: `token ${this._deployment.tokens[role]}` },
      body: JSON.stringify({ type: 'notebook', content: notebookOf(cells) })
    });
    expect(written.ok).toBe(true);
    const page = await this.visit(role, `${server}/lab/tree/${name}`);
    const lab = new Lab(page);
    return { page, lab, notebook: await lab.ready(name) };
  }
}

interface IDesk {
  page: Page;
  lab: Lab;
  notebook: Notebook;
}

export const test = base.extend<{ hub: Hub; deploymentArgs: string[] }>({
  deploymentArgs: [[], { option: true }],

  hub: async ({ browser, deploymentArgs }, use, testInfo) => {
    const python = spawn('python', ['-m', 'hub.for_browser', ...deploymentArgs], {
      cwd: path.join(__dirname, '../../tests'),
      stdio: ['pipe', 'pipe', 'inherit']
    });
    const exited = once(python, 'exit');
    const lines = createInterface(python.stdout)[Symbol.asyncIterator]();
    const answer = async () => JSON.parse((await lines.next()).value as string) as unknown;
    const tell = (line: string) => {
      python.stdin.write(`${line}\n`);
      return answer();
    };
    const deployment = (await answer()) as IDeployment;
    writePageConfig(path.join(deployment.directory, 'config'));
    await use(new Hub(browser, deployment, tell));
    if (testInfo.status !== testInfo.expectedStatus) {
      // The Hub's log, and each user's home with their scheduler's log and recording.
      for (const name of ['hub.log', 'home']) {
        cpSync(path.join(deployment.directory, name), testInfo.outputPath(name), {
          recursive: true
        });
      }
    }
    await Promise.all(browser.contexts().map(context => context.close()));
    python.stdin.end();
    await exited;
  }
});
