/** The questions asked before anything is lost. The server says what would go. */

import { Dialog, showDialog } from '@jupyterlab/apputils';
import React from 'react';

import type { Action, ActionRequest, Cost, Holder } from '../api/types';
import { formatBytes } from '../format';
import type { IHost } from '../host';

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

/** What else would go if the memory is to come free, with the size of each. */
function describeWider(cost: Cost, wider: Cost, { trans }: IHost): string {
  const others = wider.variables
    .filter(({ name }) => !cost.names.includes(name))
    .map(({ name, bytes }) => `${name} (${formatBytes(bytes, trans)})`);
  const unsized = wider.names.filter(
    name => !cost.names.includes(name) && !wider.variables.some(each => each.name === name)
  );
  const history = wider.history && !cost.history ? [trans.__('the history')] : [];
  return trans.__(
    'Drop %1 too, which frees about %2',
    [...others, ...unsized, ...history].join(', '),
    formatBytes(wider.freed_bytes, trans)
  );
}

export interface IConfirmation {
  action: Action;
  holder: Holder;
  /** What to drop or to end. */
  choice: ActionRequest;
  accept: string;
  /** Why the question is asked again. */
  news?: string;
}

/** Resolves to the request that does just what was shown, or to `null` if the user cancels. */
export async function confirmCost(
  { action, holder, choice, accept, news }: IConfirmation,
  host: IHost
): Promise<ActionRequest | null> {
  const cost = await host.model.client.cost(holder.id, action, choice);
  const { button, isChecked } = await ask({
    title: cost.question,
    accept,
    paragraphs: [news, ...cost.consequences],
    checkbox: cost.wider ? describeWider(cost, cost.wider, host) : undefined
  });
  const { confirmation, working, names, history } = (isChecked && cost.wider) || cost;
  const dropped = action === 'drop' ? { names, history } : {};
  return button.accept ? { ...choice, ...dropped, confirmation, force: working } : null;
}
