/** The questions asked before anything is lost. Each names what would go. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import React from 'react';

import type { ActionRequest, Holder, HolderDetails } from '../api/types';
import { formatBytes, formatUsage } from '../format';
import { totalUsage } from '../holders';
import type { IHost } from '../host';
import { notify } from '../notify';

const MOST_NAMED = 3;

export interface IQuestion {
  title: string;
  paragraphs: (string | false | null | undefined)[];
  accept: string;
  cancel?: string;
  checkbox?: string;
}

/** Ask once. Enter cancels, so that a stray key loses nothing. */
export function ask(question: IQuestion): Promise<Dialog.IResult<unknown>> {
  const { title, paragraphs, accept, cancel, checkbox } = question;
  return showDialog({
    title,
    body: (
      <div className="jp-GpuGuard jp-GpuGuard-dialog">
        {paragraphs.map((text, index) => text && <p key={index}>{text}</p>)}
      </div>
    ),
    checkbox: checkbox ? { label: checkbox } : null,
    buttons: [
      Dialog.cancelButton(cancel ? { label: cancel } : {}),
      Dialog.warnButton({ label: accept })
    ],
    defaultButton: 0
  });
}

/** The question can be asked without them, and the action itself will report any failure. */
function detailsOf(holderId: string, { model }: IHost): Promise<HolderDetails | null> {
  return model.client.holder(holderId).catch(() => null);
}

/** What goes when a kernel is restarted or shut down. */
export async function describeLoss(holder: Holder | undefined, host: IHost): Promise<string> {
  const { trans } = host;
  const details = holder && (await detailsOf(holder.id, host));
  const named = details?.variables
    .slice(0, MOST_NAMED)
    .map(({ name, bytes }) => `${name} (${formatBytes(bytes, trans)})`);
  return named?.length
    ? trans.__('All of its variables will be lost, among them %1.', named.join(', '))
    : trans.__('All of its variables will be lost.');
}

/** Resolves to the request to send, or to `null` if the user cancels. */
export async function confirmLoss(
  action: 'restart' | 'shutdown' | 'end',
  holder: Holder,
  host: IHost
): Promise<ActionRequest | null> {
  const { trans } = host;
  const [title, accept] = {
    restart: [trans.__('Restart %1?', holder.label), trans.__('Restart')],
    shutdown: [trans.__('Shut down %1?', holder.label), trans.__('Shut Down')],
    end: [
      holder.kind === 'terminal'
        ? trans.__('End the GPU job in %1?', holder.label)
        : trans.__('End %1?', holder.label),
      trans.__('End')
    ]
  }[action] as [string, string];
  const paths = holder.kernel?.paths ?? [];
  const { button } = await ask({
    title,
    accept,
    paragraphs: [
      holder.state === 'busy' && trans.__('It is working right now, and that work will stop.'),
      holder.state === 'unknown' && trans.__('It may be working right now.'),
      holder.origin && trans.__('It is left over from %1.', holder.origin),
      action === 'end'
        ? trans._n(
            'Process %2 will be terminated, and whatever it has not saved will be lost.',
            'Processes %2 will be terminated, and whatever they have not saved will be lost.',
            holder.pids.length,
            holder.pids.join(', ')
          )
        : await describeLoss(holder, host),
      paths.length > 1 && trans.__('This kernel is shared by %1.', paths.join(', '))
    ]
  });
  // Only what the user was told about is forced: a holder that has woken up since is refused.
  return button.accept ? { force: holder.state !== 'idle' || !!holder.progress } : null;
}

/** Asks about those of a kernel's children, or about all. */
export async function confirmEndChildren(
  holder: Holder,
  pids: number[] | undefined,
  { trans }: IHost
): Promise<ActionRequest | null> {
  const children = holder.kernel!.children.filter(({ pid }) => !pids || pids.includes(pid));
  if (!children.length) {
    notify(trans.__('It no longer holds any GPU memory.'), 'info', trans);
    return null;
  }
  const { button } = await ask({
    title: trans._n(
      'End a child process of %2?',
      'End %1 child processes of %2?',
      children.length,
      holder.label
    ),
    accept: trans.__('End'),
    paragraphs: [
      holder.state !== 'idle' && trans.__('It may be working right now.'),
      ...children.map(({ name, pid, usage }) =>
        trans.__('%1, PID %2, holds %3.', name, pid, formatUsage(totalUsage(usage), trans))
      ),
      trans.__('Whatever has not been saved there will be lost. The kernel and its variables stay.')
    ]
  });
  return button.accept
    ? { pids: children.map(({ pid }) => pid), force: holder.state !== 'idle' }
    : null;
}

/** Resolves to the request to send, or to `null` if the user cancels. */
export async function confirmDrop(
  holder: Holder,
  names: string[],
  history: boolean,
  host: IHost
): Promise<ActionRequest | null> {
  const { trans } = host;
  const details = await detailsOf(holder.id, host);
  const dropped = details?.variables.filter(({ name }) => names.includes(name)) ?? [];
  const sharers = [...new Set(dropped.flatMap(variable => variable.shared_with))].filter(
    name => !names.includes(name)
  );
  const keepers = [...new Set(dropped.flatMap(variable => variable.kept_by ?? []))];
  const sized = names.map(name => {
    const variable = dropped.find(candidate => candidate.name === name);
    return variable ? `${name} (${formatBytes(variable.bytes, trans)})` : name;
  });
  const { button, isChecked } = await ask({
    title: names.length
      ? trans.__('Drop %1?', names.join(', '))
      : trans.__('Drop the history of %1?', holder.label),
    accept: trans.__('Drop'),
    paragraphs: [
      names.length > 0 &&
        trans._n(
          'The variable %2 will be deleted from %3.',
          'The variables %2 will be deleted from %3.',
          names.length,
          sized.join(', '),
          holder.label
        ),
      sharers.length > 0 &&
        trans._n(
          'The same memory is also in %2, and stays taken while that lives.',
          'The same memory is also in %2, and stays taken while those live.',
          sharers.length,
          sharers.join(', ')
        ),
      keepers.length > 0 &&
        trans.__('The memory is also kept by %1, so this may free nothing.', keepers.join(', ')),
      history &&
        trans.__(
          'The results kept in Out and the last traceback will be deleted. After an interrupt, that traceback may hold the only copy of a model. What the notebook shows stays.'
        )
    ],
    checkbox: sharers.length ? trans.__('Drop %1 too', sharers.join(', ')) : undefined
  });
  return button.accept ? { names: isChecked ? [...names, ...sharers] : names, history } : null;
}
