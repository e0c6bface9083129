import { type ChildProcess, spawn } from 'node:child_process';
import { randomUUID } from 'node:crypto';
import { once } from 'node:events';
import { mkdirSync, readdirSync, rmSync, writeFileSync } from 'node:fs';
import path from 'node:path';

import { expect } from '@playwright/test';

/** A loopback address for this process alone, so that no other can take its ports. */
export const HOST = [
  127,
  64 + (process.pid >> 16),
  (process.pid >> 8) & 255,
  process.pid & 255
].join('.');

const NO_DEBUGGER = path.join(__dirname, '../../tests/support/no_debugger');

/** Parts of JupyterLab that GPU Guard does not use, and that slow down each load of the page. */
const UNUSED_EXTENSIONS = [
  ...`audio cell-toolbar celltags completer csvviewer debugger documentsearch extensionmanager
    fileeditor help htmlviewer imageviewer inspector javascript json logconsole lsp markdownviewer
    mathjax mermaid metadataform pdf pluginmanager settingeditor terminal toc tooltip vega5 video`
    .split(/\s+/)
    .map(name => `@jupyterlab/${name}-extension`),
  '@jupyterlab/apputils-extension:splash',
  '@jupyterlab/notebook-extension:export',
  '@jupyter-notebook/lab-extension',
  'jupyterlab_pygments'
];

/** Spare the pages of the servers with this configuration the work that no test looks at. */
export function writePageConfig(configDirectory: string, allExtensions = false): void {
  const unused = allExtensions ? [] : UNUSED_EXTENSIONS;
  const config = {
    buildCheck: false, // It runs Yarn.
    disabledExtensions: Object.fromEntries(unused.map(name => [name, true]))
  };
  const folder = path.join(configDirectory, 'labconfig');
  mkdirSync(folder, { recursive: true });
  writeFileSync(path.join(folder, 'page_config.json'), JSON.stringify(config));
}

/** Jupyter can hang on its way out, on a thread that a request for a file has left behind. */
export async function terminate(server: ChildProcess, exited: Promise<unknown>): Promise<void> {
  server.kill();
  const timer = setTimeout(() => server.kill('SIGKILL'), 30_000);
  await exited;
  clearTimeout(timer);
}

export function answers(serverUrl: string): Promise<boolean> {
  return fetch(`${serverUrl}/api`).then(
    ({ ok }) => ok,
    () => false
  );
}

export function notebookOf(sources: string[]): object {
  return {
    nbformat: 4,
    nbformat_minor: 5,
    metadata: { kernelspec: { name: 'python3', display_name: 'Python 3' } },
    cells: sources.map((source, index) => ({
      id: `cell-${index}`,
      cell_type: 'code',
      execution_count: null,
      metadata: {},
      outputs: [],
      source
    }))
  };
}

/** A real Jupyter server on loopback, which keeps all of its files in one directory. */
export class Server {
  readonly token = randomUUID();
  /** With the `base_url`, and no slash at the end. */
  readonly url: string;
  readonly root: string;
  log = '';

  constructor(
    private readonly _directory: string,
    private readonly _port: number,
    private readonly _baseUrl: string,
    private readonly _environment: Record<string, string>
  ) {
    this.url = `http://${HOST}:${_port}${_baseUrl}`;
    this.root = this._folder('root');
  }

  async start(args: string[] = []): Promise<void> {
    const server = spawn(
      'jupyter-lab',
      [
        `--config=${path.join(__dirname, 'jupyter_server_config.py')}`,
        `--ServerApp.ip=${HOST}`,
        `--ServerApp.root_dir=${this.root}`,
        `--ServerApp.port=${this._port}`,
        `--ServerApp.base_url=${this._baseUrl}/`,
        ...args
      ],
      {
        stdio: ['ignore', 'ignore', 'pipe'],
        env: {
          ...process.env,
          CUDA_VISIBLE_DEVICES: undefined,
          ...this._environment,
          IPYTHONDIR: this._folder('ipython'),
          JUPYTER_CONFIG_DIR: this._folder('config'),
          JUPYTER_CONFIG_PATH: path.join(__dirname, '../../tests/support/config'),
          JUPYTER_DATA_DIR: this._folder('data'),
          JUPYTER_PREFER_ENV_PATH: '0', // So that a test's `python3` comes before the environment's.
          JUPYTER_RUNTIME_DIR: this._folder('runtime'),
          JUPYTER_TOKEN: this.token,
          // Each kernel would import debugpy at its start. The Hub's tests have it.
          PYTHONPATH: [this._environment.PYTHONPATH, NO_DEBUGGER].join(path.delimiter),
          TMPDIR: this._folder('tmp')
        }
      }
    );
    server.stderr.on('data', chunk => (this.log += chunk));
    this._running = { server, exited: once(server, 'exit') };
    await expect.poll(() => answers(this.url), { intervals: [100], timeout: 60_000 }).toBe(true);
  }

  async stop(): Promise<void> {
    if (this._running) {
      await terminate(this._running.server, this._running.exited);
    }
    this._running = null;
  }

  /** Undo what a test may do: kernels, files, choices, settings and the layout. */
  async reset(): Promise<void> {
    for (const { id } of await this._call<{ id: string }[]>('GET', 'api/kernels')) {
      await this._call('DELETE', `api/kernels/${id}`);
    }
    const empty = { status: 'ok', holders: [], gpus: [{ used_bytes: 0 }] };
    await expect
      .poll(() => this._call('GET', 'gpu-guard/api/v1/state'), { intervals: [100] })
      .toMatchObject(empty);
    await this._call('PATCH', 'gpu-guard/api/v1/preferences'); // After any write that is under way.
    for (const name of ['root', 'config', 'data/gpu-guard', 'data/kernels', 'ipython']) {
      const folder = this._folder(name);
      readdirSync(folder).forEach(entry => rmSync(path.join(folder, entry), { recursive: true }));
    }
    this.log = '';
  }

  /** Spare the page work that no test looks at. */
  configurePage(allExtensions: boolean): void {
    writePageConfig(this._folder('config'), allExtensions);
    this.writeSettings('@jupyterlab/apputils-extension/notification', { fetchNews: 'false' });
    this.writeSettings('@jupyterlab/codemirror-extension/plugin', {
      defaultConfig: { cursorBlinkRate: 0 }
    });
  }

  writeNotebook(name: string, sources: string[]): void {
    this.writeFile(name, JSON.stringify(notebookOf(sources)));
  }

  writeFile(name: string, content = ''): void {
    writeFileSync(path.join(this.root, name), content);
  }

  /** A plugin's user settings, which the page reads when it loads. */
  writeSettings(plugin: string, settings: object): void {
    const folder = this._folder(path.join('config/lab/user-settings', path.dirname(plugin)));
    const file = `${path.basename(plugin)}.jupyterlab-settings`;
    writeFileSync(path.join(folder, file), JSON.stringify(settings));
  }

  writeIPythonConfig(source: string): void {
    writeFileSync(path.join(this._folder('ipython/profile_default'), 'ipython_config.py'), source);
  }

  writeKernelspec(name: string, spec: object): void {
    writeFileSync(
      path.join(this._folder(`data/kernels/${name}`), 'kernel.json'),
      JSON.stringify(spec)
    );
  }

  private async _call<Answer>(method: string, route: string): Promise<Answer> {
    const headers = { Authorization: `token ${this.token}` };
    const response = await fetch(`${this.url}/${route}`, { method, headers });
    const text = await response.text();
    expect(response.ok, text).toBe(true);
    return JSON.parse(text || 'null') as Answer;
  }

  private _folder(name: string): string {
    const folder = path.join(this._directory, name);
    mkdirSync(folder, { recursive: true });
    return folder;
  }

  private _running: { server: ChildProcess; exited: Promise<unknown> } | null = null;
}
