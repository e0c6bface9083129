import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { IToolbarWidgetRegistry } from '@jupyterlab/apputils';
import type { NotebookPanel } from '@jupyterlab/notebook';
import { ITranslator } from '@jupyterlab/translation';
import { Debouncer } from '@lumino/polling';
import React from 'react';

import type { Holder, Kernel } from '../api/types';
import { describeVisible, visibleGpus } from '../choice/words';
import { CommandIDs } from '../commands';
import { Icon } from '../components/buttons';
import { View } from '../components/view';
import { formatBytes, formatFacts, formatUsage } from '../format';
import { totalUsage } from '../holders';
import { createHost, type IHost, useHost } from '../host';
import { gpuIcon } from '../icons';
import { type IDocument, IDocuments, IGpuGuard } from '../tokens';

/** Long enough for the server's next reading to include what a cell has just allocated. */
const AFTER_CELL_MS = 1100;

/** The GPUs that the kernel is on, or else those chosen for it, and how much it holds. */
function describe(kernel: Kernel, holder: Holder | undefined, host: IHost): string {
  const { model, trans } = host;
  if (holder?.state === 'parked') {
    return trans.__('Parked');
  }
  if (holder?.state === 'lost') {
    return trans.__('Lost');
  }
  const usage = holder?.usage ?? [];
  const used = model.state?.gpus.filter(({ uuid }) => usage.some(({ gpu }) => gpu === uuid));
  const chosen = kernel.gpus === 'default' ? null : visibleGpus(kernel, host);
  const gpus = used?.length ? used : chosen;
  if (gpus?.length === 0) {
    return trans.__('No GPU');
  }
  const name = gpus ? trans.__('GPU %1', gpus.map(gpu => gpu.index).join(', ')) : trans.__('GPU');
  return formatFacts([
    // The toolbar is short of room, and the only GPU needs no name.
    (!usage.length || model.state?.gpus.length !== 1) && name,
    usage.length > 0 && formatUsage(totalUsage(usage), trans),
    usage.length > 0 && !model.isFresh && trans.__('old')
  ]);
}

function Figure({ document, kernel }: { document: IDocument; kernel: Kernel }): JSX.Element {
  const host = useHost();
  const { commands, model, trans } = host;
  const holder = model.holder(kernel.holder_id);
  const title = [
    describeVisible(kernel, host),
    holder?.peak_bytes && trans.__('Its peak is %1.', formatBytes(holder.peak_bytes, trans)),
    trans.__('Click to choose GPUs.')
  ];
  return (
    <button
      className="jp-GpuGuard-indicator"
      title={title.filter(Boolean).join('\n')}
      aria-haspopup="dialog"
      onClick={() => void commands.execute(CommandIDs.chooseGpus, { document: document.panel.id })}
    >
      <Icon icon={gpuIcon} />
      {describe(kernel, holder, host)}
    </button>
  );
}

export const toolbarPlugin: JupyterFrontEndPlugin<void> = {
  id: 'jupyter-gpu-guard:toolbar',
  description: "Shows a notebook's own GPU memory in its toolbar.",
  autoStart: true,
  requires: [IGpuGuard, IDocuments, IToolbarWidgetRegistry, ITranslator],
  activate: (
    app,
    model: IGpuGuard,
    documents: IDocuments,
    toolbars: IToolbarWidgetRegistry,
    translator: ITranslator
  ) => {
    const host = createHost(app, model, translator);
    const afterCell = new Debouncer(() => model.refresh(), AFTER_CELL_MS);
    toolbars.addFactory<NotebookPanel>('Notebook', 'gpu-guard', panel => {
      const document = documents.of(panel);
      document.cellFinished.connect(() => void afterCell.invoke());
      return new View(host, () => {
        const { kernel } = document;
        return !!kernel?.allowed_gpus.length && <Figure document={document} kernel={kernel} />;
      }).follow(model.changed, document.changed);
    });
  }
};
