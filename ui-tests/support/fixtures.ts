import { mkdtempSync, rmSync, writeFileSync } from 'node:fs';
import { tmpdir } from 'node:os';
import path from 'node:path';
import { isDeepStrictEqual } from 'node:util';

import { test as galata } from '@jupyterlab/galata';
import { expect } from '@playwright/test';

import { Lab } from './lab';
import { Machine } from './machine';
import { freePort, Server } from './server';

interface IOptions {
  /** The sizes of the simulated GPUs, separated by spaces. */
  gpus: string;
  /** Keyword arguments of the Python `Simulator`. */
  machineOptions: object;
  /** Traits of the server, as in `{ 'GpuGuard.allow_park': 'True' }`. */
  traits: Record<string, string | number>;
  basePath: string;
  /** Further variables for the server and its kernels. */
  environment: Record<string, string>;
  /** The content of each `kernel.json`, by the kernel's name. */
  kernelspecs: Record<string, object>;
  /** For a test that leaves more behind than `Server.reset` undoes. */
  ownServer: boolean;
}

const DEFAULTS: IOptions = {
  gpus: '11GiB',
  machineOptions: {},
  traits: {},
  basePath: '',
  environment: {},
  kernelspecs: {},
  ownServer: false
};

/** A server on a simulated machine. */
interface ISite {
  directory: string;
  machine: Machine;
  server: Server;
}

async function open(options: IOptions): Promise<ISite> {
  const directory = mkdtempSync(path.join(tmpdir(), 'gpu-guard-'));
  const gpus = options.gpus.split(' ');
  const machine = new Machine(path.join(directory, 'machine'), gpus, options.machineOptions);
  const environment = { ...(await machine.environment()), ...options.environment };
  const server = new Server(directory, await freePort(), options.basePath, environment);
  const site = { directory, machine, server };
  try {
    Object.entries(options.kernelspecs).forEach(entry => server.writeKernelspec(...entry));
    await server.start(Object.entries(options.traits).map(([name, value]) => `--${name}=${value}`));
  } catch (error) {
    await close(site);
    throw new Error(`The server did not start:\n${server.log}`, { cause: error });
  }
  return site;
}

async function close({ directory, machine, server }: ISite): Promise<void> {
  await server.stop();
  await machine.stop();
  rmSync(directory, { recursive: true, maxRetries: 5 });
}

interface IFixtures {
  site: ISite;
  machine: Machine;
  server: Server;
  lab: Lab;
}

/**
 * Tests that change no option share their worker's server, and any other gets its own. Either way
 * a test starts with a clean one and a new page, so Galata need not mock or tidy anything.
 */
export const test = galata.extend<IOptions & IFixtures, { shared: { site?: ISite } }>({
  gpus: [DEFAULTS.gpus, { option: true }],
  machineOptions: [DEFAULTS.machineOptions, { option: true }],
  traits: [DEFAULTS.traits, { option: true }],
  basePath: [DEFAULTS.basePath, { option: true }],
  environment: [DEFAULTS.environment, { option: true }],
  kernelspecs: [DEFAULTS.kernelspecs, { option: true }],
  ownServer: [DEFAULTS.ownServer, { option: true }],

  autoGoto: false,
  kernels: null,
  mockConfig: false,
  mockSettings: false,
  mockState: false,
  mockUser: false,
  sessions: null,
  terminals: null,
  tmpPath: '',
  // eslint-disable-next-line no-empty-pattern -- Playwright reads a fixture's needs from here.
  waitForApplication: async ({}, use) => {
    await use(page => page.evaluate(() => window.jupyterapp.restored).then(() => undefined));
  },

  // Playwright replaces a worker after a failure, and this with it.
  shared: [
    // eslint-disable-next-line no-empty-pattern
    async ({}, use) => {
      const shared: { site?: ISite } = {};
      await use(shared);
      if (shared.site) {
        await close(shared.site);
      }
    },
    { scope: 'worker' }
  ],

  site: async (
    { shared, gpus, machineOptions, traits, basePath, environment, kernelspecs, ownServer },
    use,
    testInfo
  ) => {
    const options = { gpus, machineOptions, traits, basePath, environment, kernelspecs, ownServer };
    const shares = isDeepStrictEqual(options, DEFAULTS);
    const site = shares ? (shared.site ??= await open(options)) : await open(options);
    await use(site);
    if (testInfo.status !== 'passed') {
      writeFileSync(testInfo.outputPath('server.log'), site.server.log);
    }
    if (!shares) {
      await close(site);
    } else if (testInfo.status === testInfo.expectedStatus) {
      await site.machine.call('reset');
      await site.server.reset();
    }
  },

  machine: ({ site }, use) => use(site.machine),
  server: ({ site }, use) => use(site.server),
  baseURL: ({ server }, use) => use(server.url),

  /** The page, loaded. A test fails if GPU Guard throws or writes an error to the console. */
  lab: async ({ page, server }, use) => {
    const lab = new Lab(page, server);
    await page.goto(`?token=${server.token}`);
    await use(lab);
    expect(lab.errors).toEqual([]);
  }
});

export { expect };
