import { Signal } from '@lumino/signaling';

import type { Finding } from '../api/types';
import type { IDocument, IGpuGuard } from '../tokens';
import { importsGpuFramework } from './imports';

/** Decides when a kernel's start warning is shown: once, and only to a user whom it concerns. */
export class StartWarning {
  readonly changed = new Signal<this, void>(this);

  constructor(
    private readonly _document: IDocument,
    private readonly _model: IGpuGuard
  ) {
    _document.changed.connect(this._onKernelChanged, this);
    _document.sourceChanged.connect(this._judge, this);
    _model.changed.connect(this._judge, this);
    _document.panel.disposed.connect(() => Signal.clearData(this));
    this._onKernelChanged();
  }

  get shown(): Finding | null {
    // A failed cell's own explanation says the same, and its remedies run the cell again.
    const explanations = this._model.settings.explainErrors && this._document.kernel?.explanations;
    const repeated = (explanations || []).some(({ finding }) => finding.shortage?.over === false);
    return this._shownForLaunch && !repeated ? this._standing : null;
  }

  dismiss(): void {
    this._shownForLaunch = null;
    this.changed.emit();
  }

  private get _standing(): Finding | null {
    const { kernel } = this._document;
    const wanted = kernel && !kernel.muted && this._model.settings.showStartWarnings;
    // The banner that explains a crash already names the same holders.
    return wanted && !(kernel.crashed && kernel.diagnosis?.holders.length) ? kernel.warning : null;
  }

  private _onKernelChanged(): void {
    const { kernel } = this._document;
    if (!this._standing || kernel?.holder_id !== this._shownForLaunch) {
      this.dismiss();
    }
    this._markedSeen = false;
    this._judge();
  }

  private _judge(): void {
    const { kernel } = this._document;
    const warning = this._standing;
    if (warning && kernel && !kernel.warning_seen && !this._markedSeen && this._wantsGpu()) {
      this._shownForLaunch = kernel.holder_id;
      this._markedSeen = true;
      // If this fails, the worst outcome is the same warning after a reload.
      this._document.changeKernel({ warning_seen: true }).catch(() => undefined);
      this.changed.emit();
    }
  }

  private _wantsGpu(): boolean {
    const document = this._document;
    return (
      !!document.kernel?.wants_gpu ||
      document.codeCells().some(cell => importsGpuFramework(cell.model.sharedModel.getSource()))
    );
  }

  private _markedSeen = false;
  private _shownForLaunch: string | null = null;
}
