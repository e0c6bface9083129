/** Which cell an explanation belongs under, and which output is worth explaining. */

import shared from '../api/shared.json';

const GPU_WORDS = new RegExp(shared.gpu_words, 'i');

export interface ICellFacts {
  source: string;
  executionCount: number | null;
  /** This page has run it on the present kernel, so its count can be trusted. */
  ranHere: boolean;
}

/**
 * The index of the cell, or -1. After a reload, or in another window, a cell's count may be
 * missing or from an earlier kernel, and so it is known by its code.
 */
export function placeOf(
  run: { source: string; execution_count: number | null },
  cells: readonly ICellFacts[]
): number {
  const counted = (cell: ICellFacts) => cell.executionCount === run.execution_count;
  const same = (cell: ICellFacts) => !cell.ranHere && cell.source === run.source;
  const tests = [
    (cell: ICellFacts) => cell.ranHere && cell.executionCount !== null && counted(cell),
    (cell: ICellFacts) => same(cell) && counted(cell),
    same
  ];
  return tests.map(test => cells.findIndex(test)).find(index => index >= 0) ?? -1;
}

/** Most output has none of the words that every known GPU error has one of. */
export function mayConcernGpu(printed: string): boolean {
  return GPU_WORDS.test(printed);
}
