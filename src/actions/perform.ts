/** Carries actions out, and reports what each one measurably did. */

import type { Action, ActionRequest, Holder } from '../api/types';
import { formatBytes } from '../format';
import { isIdleKernel, sum } from '../holders';
import type { IHost } from '../host';
import { describeError, notify } from '../notify';

/** Resolves to whether the action was done. */
export async function perform(
  action: Action,
  holder: Holder,
  request: ActionRequest,
  underWay: string,
  { model, trans }: IHost
): Promise<boolean> {
  const id = notify(underWay, 'in-progress', trans);
  try {
    const { message } = await model.act(holder.id, action, request);
    notify(message, 'success', trans, { id });
    return true;
  } catch (error) {
    notify(describeError(error, trans), 'error', trans, { id });
    return false;
  }
}

export function releasableKernels({ model }: IHost): Holder[] {
  const holders = model.state?.holders ?? [];
  return holders.filter(holder => isIdleKernel(holder) && holder.actions.includes('release'));
}

export async function releaseAll(host: IHost): Promise<void> {
  const { model, trans } = host;
  await model.refresh();
  const kernels = releasableKernels(host);
  const freed: (number | null)[] = [];
  const failures: string[] = [];
  let id: string | undefined;
  for (const [index, { id: holderId, label }] of kernels.entries()) {
    const step = trans.__('Releasing %1 (%2 of %3)…', label, index + 1, kernels.length);
    id = notify(step, 'in-progress', trans, { id });
    try {
      freed.push((await model.act(holderId, 'release', { caches_only: true })).freed_bytes);
    } catch (error) {
      failures.push(`${label}: ${describeError(error, trans)}`);
    }
  }
  const result = freed.includes(null)
    ? trans._n('Released %1 idle kernel.', 'Released %1 idle kernels.', freed.length)
    : trans._n(
        'Released %1 idle kernel, which freed %2.',
        'Released %1 idle kernels, which freed %2.',
        freed.length,
        formatBytes(sum(freed), trans)
      );
  notify([result, ...failures].join('\n'), failures.length ? 'warning' : 'success', trans, { id });
}
