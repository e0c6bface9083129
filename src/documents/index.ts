import type { JupyterFrontEndPlugin } from '@jupyterlab/application';
import { type ConsolePanel, IConsoleTracker } from '@jupyterlab/console';
import { INotebookTracker, NotebookPanel } from '@jupyterlab/notebook';
import { ITranslator } from '@jupyterlab/translation';
import type { Widget } from '@lumino/widgets';

import { type IDocument, IDocuments, IGpuGuard } from '../tokens';
import { ConsoleDocument, NotebookDocument } from './document';

export const documentsPlugin: JupyterFrontEndPlugin<IDocuments> = {
  id: 'jupyter-gpu-guard:documents',
  description: 'Follows the kernels of open notebooks and consoles.',
  provides: IDocuments,
  requires: [IGpuGuard, ITranslator],
  optional: [INotebookTracker, IConsoleTracker],
  activate: (
    app,
    model: IGpuGuard,
    translator: ITranslator,
    notebooks: INotebookTracker | null,
    consoles: IConsoleTracker | null
  ): IDocuments => {
    const trackers = [notebooks, consoles].filter(tracker => tracker !== null);
    const documents = new Map<Widget | null, IDocument>();
    const isOpen = (path: string) => !!notebooks?.find(({ context }) => context.path === path);

    function of(panel: NotebookPanel | ConsolePanel): IDocument {
      let document = documents.get(panel);
      if (!document) {
        document =
          panel instanceof NotebookPanel
            ? new NotebookDocument(panel, model, app.serviceManager.contents, isOpen, translator)
            : new ConsoleDocument(panel, model);
        documents.set(panel, document);
        panel.disposed.connect(() => documents.delete(panel));
      }
      return document;
    }

    return {
      of,
      resolve: args =>
        args.document === undefined
          ? documents.get(app.shell.currentWidget)
          : [...documents.values()].find(({ panel }) => panel.id === args.document),
      forEach(callback) {
        const visit = (panel: NotebookPanel | ConsolePanel) => callback(of(panel));
        for (const tracker of trackers) {
          tracker.forEach(visit);
          tracker.widgetAdded.connect((_, panel) => visit(panel));
        }
      }
    };
  }
};
