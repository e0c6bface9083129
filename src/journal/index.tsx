import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { Time } from '@jupyterlab/coreutils';
import { ITranslator } from '@jupyterlab/translation';
import type { SidePanel } from '@jupyterlab/ui-components';
import React, { memo } from 'react';

import type { JournalEntry } from '../api/types';
import { CommandIDs } from '../commands';
import { View } from '../components/view';
import { formatFacts } from '../format';
import { createHost, useHost } from '../host';
import { addCommand } from '../once';
import { Section } from '../panel/section';
import { IGpuGuard, IGpuGuardPanel } from '../tokens';
import { Announcer } from './announcer';
import { describeEntry, describeWhy } from './words';

const Journal = memo(function Journal(props: { entries: readonly JournalEntry[]; user?: string }) {
  const { entries, user } = props;
  const { trans } = useHost();
  if (!entries.length) {
    return <p className="jp-GpuGuard-placeholder">{trans.__('Nothing has been done yet.')}</p>;
  }
  return (
    <ul className="jp-GpuGuard-journal">
      {[...entries].reverse().map(entry => (
        <li key={entry.id}>
          <p>{describeEntry(entry, trans)}</p>
          <p className="jp-GpuGuard-muted">
            {formatFacts([
              Time.format(entry.at),
              describeWhy(entry, user, trans),
              entry.result === 'dry_run' && trans.__('dry run')
            ])}
          </p>
        </li>
      ))}
    </ul>
  );
});

export const journalPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-gpu-guard:journal',
  description: 'Lists recent actions, and announces those that the user did not ask for.',
  autoStart: true,
  requires: [IGpuGuard, IGpuGuardPanel, ITranslator],
  activate: (app, model: IGpuGuard, panel: SidePanel, translator: ITranslator) => {
    const host = createHost(app, model, translator);
    const { commands, trans } = host;
    const view = new View(host, () => (
      <Journal entries={model.journal} user={app.serviceManager.user.identity?.username} />
    )).follow(model.changed);
    const section = new Section(panel, trans.__('Recent Actions'), view, {
      collapsed: true,
      share: 2
    });

    addCommand(commands, CommandIDs.showJournal, {
      label: trans.__('Show Recent GPU Actions'),
      execute: () => {
        app.shell.activateById(panel.id);
        section.expand();
      }
    });

    const { baseUrl } = app.serviceManager.serverSettings;
    // JupyterLab shows no toast for a notification that comes before it is ready.
    void app.restored.then(() => new Announcer(host, `jupyter-gpu-guard:announced:v1:${baseUrl}`));
  }
};
