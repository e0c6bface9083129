import type { TranslationBundle } from '@jupyterlab/translation';

import type { Gpu, Usage } from './api/types';

const KIB = 1024;
export const MIB = 1024 ** 2;
export const GIB = 1024 ** 3;
export const MINUTE_MS = 60_000;

/** The same rounding as in the server's sentences, which are shown beside these figures. */
function inUnitOf(bytes: number, scale: number): number {
  return scale < 1000 * MIB ? Math.round(bytes / MIB) : Math.round((10 * bytes) / GIB) / 10;
}

export function formatBytes(bytes: number | null, trans: TranslationBundle): string {
  if (bytes === null) {
    return trans.__('unknown');
  }
  if (bytes > 0 && bytes < 1000 * KIB) {
    return bytes < 1000 ? trans.__('%1 B', bytes) : trans.__('%1 KiB', Math.round(bytes / KIB));
  }
  const amount = inUnitOf(bytes, bytes);
  return bytes < 1000 * MIB ? trans.__('%1 MiB', amount) : trans.__('%1 GiB', amount);
}

/** The two halves of "0.6 of 24 GiB". A part too small for the whole's unit keeps its own. */
export function formatPart(part: number, whole: number, trans: TranslationBundle): string[] {
  const amount = inUnitOf(part, whole);
  return [amount || !part ? `${amount}` : formatBytes(part, trans), formatBytes(whole, trans)];
}

export function formatUsage(usage: Omit<Usage, 'gpu'>, trans: TranslationBundle): string {
  const size = formatBytes(usage.bytes, trans);
  return usage.basis === 'lower_bound' && usage.bytes !== null ? `≥ ${size}` : size;
}

export function formatFree(gpu: Gpu, trans: TranslationBundle): string {
  if (gpu.asleep) {
    return trans.__('asleep');
  }
  return gpu.free_bytes === null || gpu.total_bytes === null
    ? trans.__('free memory unknown')
    : trans.__('%1 of %2 free', ...formatPart(gpu.free_bytes, gpu.total_bytes, trans));
}

export function formatGpu(gpu: Gpu, trans: TranslationBundle): string {
  return trans.__('GPU %1', gpu.index);
}

/** The time from a moment of the server's to its `now`. */
export function formatSince(moment: string, now: number, trans: TranslationBundle): string {
  return formatDuration(Math.max(0, Math.floor((now - Date.parse(moment)) / 1000)), trans);
}

export function formatDuration(seconds: number, trans: TranslationBundle): string {
  if (seconds < 60) {
    return trans.__('%1 s', seconds);
  }
  if (seconds < 3600) {
    return trans.__('%1 min', Math.floor(seconds / 60));
  }
  if (seconds < 48 * 3600) {
    return trans.__('%1 h', Math.floor(seconds / 3600));
  }
  return trans._n('%1 day', '%1 days', Math.floor(seconds / 86_400));
}

export const BETWEEN_FACTS = ' · ';

/** Short facts on one line, less those that do not apply. */
export function formatFacts(facts: unknown[]): string {
  return facts.filter(fact => typeof fact === 'string' && fact).join(BETWEEN_FACTS);
}

export function formatBusy(gpu: Gpu, trans: TranslationBundle): string | null {
  return gpu.utilization_percent === null ? null : trans.__('%1% busy', gpu.utilization_percent);
}
