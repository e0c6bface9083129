import React, { type CSSProperties } from 'react';

import type { Gpu, History } from '../api/types';
import { formatBytes, formatFree, formatUsage, MINUTE_MS } from '../format';
import { memoryOn, sum } from '../holders';
import { useHost } from '../host';
import { colorOf, type IGpuShares } from './layout';

/** A narrower segment could not be seen, so such holders share one. */
const THINNEST_SEGMENT = 0.01;
const MOST_MINUTES = 15;

/** The GPU's memory, with a segment for each holder. Stripes are cache. */
export function Bar({ gpu, shares, desktop }: IGpuShares): JSX.Element {
  const { trans } = useHost();
  const total = gpu.total_bytes ?? 0;
  const wide = shares.filter(({ usage }) => (usage.bytes ?? 0) >= total * THINNEST_SEGMENT);
  const others = sum([...shares.slice(wide.length), ...desktop].map(({ usage }) => usage.bytes));
  const unattributed = gpu.unattributed_bytes ?? 0;
  const width = (bytes: number): CSSProperties => ({ width: percent(bytes, total) });
  return (
    <div className="jp-GpuGuard-bar" role="img" aria-label={formatFree(gpu, trans)}>
      {wide.map(({ holder, usage }, rank) => (
        <span
          key={holder.id}
          style={{ ...width(usage.bytes ?? 0), backgroundColor: colorOf(rank) }}
          title={`${holder.label}: ${formatUsage(usage, trans)}`}
        >
          <span
            className="jp-GpuGuard-stripes"
            style={{
              width: percent(memoryOn(holder, gpu.uuid)?.cache_bytes ?? 0, usage.bytes ?? 0)
            }}
          />
        </span>
      ))}
      {others > 0 && (
        <span
          className="jp-mod-others"
          style={width(others)}
          title={trans.__('Others: %1', formatBytes(others, trans))}
        />
      )}
      {unattributed > 0 && (
        <span
          className="jp-mod-unattributed"
          style={width(unattributed)}
          title={trans.__('Unattributed: %1', formatBytes(unattributed, trans))}
        />
      )}
    </div>
  );
}

function percent(part: number, whole: number): string {
  return `${whole && Math.min(100, (100 * part) / whole)}%`;
}

type Sample = History['gpus'][string][number];
type Point = [x: number, y: number];

/** Unbroken stretches of a series. Time without readings stays empty. */
function stretches(points: Point[], longestGap: number): Point[][] {
  const result: Point[][] = [];
  let previous = -Infinity;
  for (const point of points) {
    if (point[0] - previous > longestGap) {
      result.push([]);
    }
    result.at(-1)!.push(point);
    previous = point[0];
  }
  return result;
}

/** Memory as an area and load as a dotted line, over as much of 15 minutes as is known. */
export function Sparkline({ gpu, history }: { gpu: Gpu; history: History | null }): JSX.Element {
  const { model, trans } = useHost();
  const samples = history?.gpus[gpu.uuid] ?? [];
  const longestGap = (3 * 1000 * (history?.interval_seconds ?? 0)) / MINUTE_MS;
  const age = ({ at }: Sample) => (model.now - Date.parse(at ?? '')) / MINUTE_MS;
  const minutes = Math.min(MOST_MINUTES, Math.ceil(Math.max(1, ...samples.map(age))));

  // The picture's x is minutes from now, and its y is the share of the GPU, upwards.
  const series = (valueOf: (sample: Sample) => number | null, whole: number | null) => {
    const points = samples.flatMap((sample): Point[] => {
      const value = valueOf(sample);
      return value === null || !whole ? [] : [[-age(sample), -value / whole]];
    });
    return stretches(points, longestGap);
  };
  const memory = series(sample => sample.used_bytes, gpu.total_bytes);
  const load = series(sample => sample.utilization_percent, 100);
  const line = (points: Point[]) => `M${points.join('L')}`;
  const area = (points: Point[]) => `${line(points)}V0H${points[0]![0]}Z`;
  const peak = Math.max(gpu.used_bytes ?? 0, ...samples.map(sample => sample.used_bytes ?? 0));
  const label = trans._n(
    'Memory peaked at %2 in the last minute. The dotted line is how busy the GPU was.',
    'Memory peaked at %2 in the last %1 minutes. The dotted line is how busy the GPU was.',
    minutes,
    formatBytes(peak, trans)
  );
  return (
    <div className="jp-GpuGuard-history" title={label}>
      <svg
        viewBox={`${-minutes} -1.05 ${minutes} 1.1`}
        preserveAspectRatio="none"
        role="img"
        aria-label={label}
      >
        <path className="jp-mod-area" d={memory.map(area).join('')} />
        <path className="jp-mod-memory" d={memory.map(line).join('')} />
        <path className="jp-mod-load" d={load.map(line).join('')} />
      </svg>
      <span aria-hidden>{trans.__('%1 min', minutes)}</span>
    </div>
  );
}
