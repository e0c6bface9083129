import { Dialog, Notification, showDialog } from '@jupyterlab/apputils';
import type { TranslationBundle } from '@jupyterlab/translation';

import { statusOf } from './api/client';
import { isRepeatedClick } from './once';

/** JupyterLab cuts a notification off after this many characters. */
const LONGEST_MESSAGE = 140;
const SHOWN_MS = 6000;

export interface INotice {
  /** The notification to replace, if it is still there. */
  id?: string;
  /** Keep it until the user closes it. */
  sticky?: boolean;
  actions?: Notification.IAction[];
}

/** Show a notification, with a way to read it whole, and return its id. */
export function notify(
  message: string,
  type: Notification.TypeOptions,
  trans: TranslationBundle,
  { id, sticky = type === 'error' || type === 'in-progress', actions = [] }: INotice = {}
): string {
  const readAll = {
    label: trans.__('Read All'),
    callback: (event: MouseEvent) => {
      event.preventDefault(); // Or the notification would close, with its other buttons.
      void showDialog({
        title: trans.__('GPU Guard'),
        body: message,
        buttons: [Dialog.okButton()]
      });
    }
  };
  const options = {
    autoClose: sticky ? (false as const) : SHOWN_MS,
    actions: (message.length > LONGEST_MESSAGE ? [...actions, readAll] : actions).map(action => ({
      ...action,
      callback: (event: MouseEvent) =>
        isRepeatedClick(event) ? event.preventDefault() : action.callback(event)
    }))
  };
  return id && Notification.update({ id, message, type, ...options })
    ? id
    : Notification.emit(message, type, options);
}

/** A rejected call in a sentence. Refusals come with the server's own. */
export function describeError(error: unknown, trans: TranslationBundle): string {
  if (statusOf(error) === 404) {
    return trans.__('That kernel or process is gone.');
  }
  return statusOf(error) === null
    ? trans.__('The Jupyter server did not answer.')
    : (error as Error).message;
}

/** Wait for a call, and tell the user if it fails. Resolves to whether it worked. */
export async function attempt(call: Promise<unknown>, trans: TranslationBundle): Promise<boolean> {
  try {
    await call;
    return true;
  } catch (error) {
    notify(describeError(error, trans), 'error', trans);
    return false;
  }
}
