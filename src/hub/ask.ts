import { InputDialog } from '@jupyterlab/apputils';

import { actionCommand } from '../commands';
import type { IHost } from '../host';
import { attempt, notify } from '../notify';
import { addCommand } from '../once';

const LONGEST_NOTE = 200;

export function addAskCommand({ commands, model, trans }: IHost): void {
  const askable = (id: unknown) => {
    const holder = model.holder(id as string);
    const isOpen = holder?.actions.includes('ask') && !holder.progress;
    return holder && isOpen && !model.isActingOn(holder.id) ? holder : undefined;
  };

  addCommand(commands, actionCommand('ask'), {
    label: trans.__('Ask for It Back'),
    caption: trans.__('Ask the owner to release or park their idle GPU memory'),
    describedBy: { args: { type: 'object', properties: { holder: { type: 'string' } } } },
    isEnabled: args => askable(args.holder) !== undefined,
    execute: async args => {
      const holder = askable(args.holder);
      if (!holder) {
        return false;
      }
      const { value: note } = await InputDialog.getText({
        title: trans.__('Ask %1 for GPU Memory', holder.label),
        label: trans.__(
          'They can release it, park it or keep it. Add a note if you like, of up to %1 characters:',
          LONGEST_NOTE
        ),
        okLabel: trans.__('Ask'),
        pattern: `.{0,${LONGEST_NOTE}}`
      });
      if (note === null) {
        return false;
      }
      const asking = model.act(holder.id, 'ask', { note });
      return attempt(
        asking.then(({ message }) => notify(message, 'info', trans)),
        trans
      );
    }
  });
}
