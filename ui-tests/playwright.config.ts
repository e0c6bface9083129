import { existsSync } from 'node:fs';
import path from 'node:path';

import { defineConfig } from '@playwright/test';

const directories = (process.env.PATH ?? '').split(path.delimiter);

/** The system's Chromium, at best its lighter shell. Without one, Playwright uses its own. */
const chromium = ['chromium-headless-shell', 'chromium']
  .flatMap(name => directories.map(directory => path.join(directory, name)))
  .find(existsSync);

function launchOptions(...args: string[]) {
  return { executablePath: chromium, args: ['--disable-gpu', '--disable-quic', ...args] };
}

/** A test's page is gone before optimizing its code, or collecting its garbage, has paid off. */
const SHORT_LIVED = '--js-flags=--max-opt=1 --min-semi-space-size=64 --initial-old-space-size=512';
const FOR_TESTS = { launchOptions: launchOptions(SHORT_LIVED) };

export default defineConfig({
  outputDir: 'test-results',
  reporter: 'list',
  forbidOnly: !!process.env.CI,
  fullyParallel: true,
  // Enough to keep two cores busy. Each has a browser whose caches start cold.
  workers: 3,
  // Generous, because they only bound a wait for a condition.
  timeout: 180_000,
  expect: { timeout: 30_000 },
  use: {
    actionTimeout: 30_000,
    screenshot: 'only-on-failure',
    viewport: { width: 1280, height: 800 },
    launchOptions: launchOptions()
  },
  projects: [
    // These are the longest. Run last, they would leave a core idle.
    { name: 'hub', testMatch: 'hub/*.spec.ts', use: FOR_TESTS },
    { name: 'tests', testMatch: '*.spec.ts', testIgnore: 'hub/*', use: FOR_TESTS },
    { name: 'installed', testMatch: 'installed.ts' },
    { name: 'benchmark', testMatch: 'smoothness.ts' },
    { name: 'screenshots', testMatch: 'screenshots.ts' }
  ]
});
