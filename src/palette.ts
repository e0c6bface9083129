import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { ITranslator } from '@jupyterlab/translation';

import { actionCommand, CommandIDs } from './commands';
import { loadTranslations } from './host';

const ITEMS = [
  ...[
    CommandIDs.showPanel,
    CommandIDs.showJournal,
    actionCommand('release'),
    CommandIDs.releaseAll,
    actionCommand('park'),
    actionCommand('resume'),
    CommandIDs.parkByDriver,
    CommandIDs.allowPark,
    CommandIDs.takeTurns,
    CommandIDs.pin,
    CommandIDs.chooseGpus,
    CommandIDs.growOnDemand,
    CommandIDs.growAllOnDemand,
    CommandIDs.muteWarning,
    CommandIDs.runWhenRoom,
    CommandIDs.cancelRunWhenRoom,
    CommandIDs.runParked,
    CommandIDs.checkMachine,
    CommandIDs.checkKernel,
    CommandIDs.copyReport
  ].map(command => ({ command })),
  { command: CommandIDs.runWhenRoom, args: { all: true } }
];

export const palettePlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-gpu-guard:palette',
  description: 'Lists the commands in the command palette.',
  autoStart: true,
  requires: [ITranslator],
  optional: [ICommandPalette],
  activate: (_, translator: ITranslator, palette: ICommandPalette | null) => {
    const trans = loadTranslations(translator);
    ITEMS.forEach(item => palette?.addItem({ ...item, category: trans.__('GPU Guard') }));
  }
};
