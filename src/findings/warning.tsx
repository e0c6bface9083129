import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ITranslator } from '@jupyterlab/translation';
import React from 'react';

import { CommandIDs } from '../commands';
import { QuietButton } from '../components/buttons';
import { FindingNotice } from '../components/finding';
import { Banner } from '../documents/banner';
import { createHost, useHost } from '../host';
import { attempt } from '../notify';
import { addCommand } from '../once';
import { type IDocument, IDocuments, IGpuGuard } from '../tokens';
import { TakeTurns } from '../waiting/turns';
import { offerRemedy } from './remedies';
import { StartWarning } from './start';

function Warning(props: { document: IDocument; warning: StartWarning }): JSX.Element | null {
  const { document, warning } = props;
  const host = useHost();
  const { commands, trans } = host;
  const mute = () => void commands.execute(CommandIDs.muteWarning, { document: document.panel.id });
  return document.kernel?.wait
    ? null
    : warning.shown && (
        <FindingNotice
          tone="warning"
          finding={warning.shown}
          offer={remedy => offerRemedy(remedy, document, host)}
          beside={<TakeTurns finding={warning.shown} document={document} />}
          onDismiss={() => warning.dismiss()}
        >
          <QuietButton onClick={mute}>{trans.__('Never for this notebook')}</QuietButton>
        </FindingNotice>
      );
}

export const warningPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-gpu-guard:start-warning',
  description: 'Warns when a kernel starts on a GPU that is short of memory.',
  autoStart: true,
  requires: [IGpuGuard, IDocuments, ITranslator],
  activate: (app, model: IGpuGuard, documents: IDocuments, translator: ITranslator) => {
    const host = createHost(app, model, translator);
    const { commands, trans } = host;
    documents.forEach(document => {
      const warning = new StartWarning(document, model);
      new Banner(host, document, () => <Warning document={document} warning={warning} />)
        .follow(warning.changed)
        .follow(model.changed);
    });

    addCommand(commands, CommandIDs.muteWarning, {
      label: trans.__('Never Warn About a Full GPU in This Notebook'),
      isEnabled: args => !!documents.resolve(args)?.kernel,
      isToggled: args => !!documents.resolve(args)?.kernel?.muted,
      execute: args => {
        const document = documents.resolve(args);
        return (
          document && attempt(document.changeKernel({ muted: !document.kernel?.muted }), trans)
        );
      }
    });
  }
};
