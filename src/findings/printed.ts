/** The server hears of a cell's error by itself, but not of what the cell printed. */

import type { CodeCell } from '@jupyterlab/cells';
import { isError, isStream } from '@jupyterlab/nbformat';

import type { IHost } from '../host';
import type { IDocument } from '../tokens';
import { mayConcernGpu } from './placing';

/** Half of what the server takes, which is far more than any error needs. */
const MOST_CHARACTERS = 32_768;
const LONGEST_SOURCE = 65_536;

/** The end of what a cell printed, and its error. Results and displays are left out. */
function tailOf({ model: { outputs } }: CodeCell): { printed: string; error: string } {
  let [printed, error] = ['', ''];
  for (let index = outputs.length - 1; index >= 0 && printed.length < MOST_CHARACTERS; index--) {
    const model = outputs.get(index);
    const output = ['stream', 'error'].includes(model.type) ? model.toJSON() : null;
    if (output && isError(output)) {
      error = `\n${[...output.traceback, `${output.ename}: ${output.evalue}`].join('\n')}${error}`;
    } else if (output && isStream(output)) {
      printed = [output.text].flat().join('') + printed;
    }
  }
  return { printed: printed.slice(-MOST_CHARACTERS), error };
}

export function reportPrinted(cell: CodeCell, { kernelId }: IDocument, { model }: IHost): void {
  if (!kernelId || !model.settings.explainErrors || model.connection !== 'connected') {
    return;
  }
  const { printed, error } = tailOf(cell);
  if (mayConcernGpu(printed)) {
    const output = {
      text: (printed + error).slice(-MOST_CHARACTERS),
      source: cell.model.sharedModel.getSource().slice(0, LONGEST_SOURCE),
      execution_count: cell.model.executionCount
    };
    // Nobody asked for this, so a failure is not worth an interruption.
    model.client.explainOutput(kernelId, output).catch(() => undefined);
  }
}
