import { classes } from '@jupyterlab/ui-components';
import type { IDisposable } from '@lumino/disposable';
import type { Message } from '@lumino/messaging';
import { Poll } from '@lumino/polling';
import React from 'react';

import type { History, State } from '../api/types';
import { keepFocus } from '../components/focus';
import { View } from '../components/view';
import { type IHost, useHost } from '../host';
import { TurnsSwitch } from '../waiting/turns';
import { FreeGpu, GpuCard } from './gpu';
import { isFree, sharesByGpu } from './layout';
import { HolderRow } from './row';
import { ConnectionStatus, StateStatus } from './status';
import { WaitingLine } from './waiting';

const HISTORY_POLL_MS = 5000;

function Gpus({ state, history }: { state: State; history: History | null }): JSX.Element {
  const { model, trans } = useHost();
  const elsewhere = state.holders.filter(holder => !holder.usage.length);
  return (
    <div className={classes('jp-GpuGuard-gpus', { 'jp-mod-old': !model.isFresh })}>
      {sharesByGpu(state).map(group => (
        <div key={group.gpu.uuid} className="jp-GpuGuard-gpu">
          {isFree(group) && state.gpus.length > 1 ? (
            <FreeGpu gpu={group.gpu} />
          ) : (
            <GpuCard {...group} history={history} />
          )}
        </div>
      ))}
      {state.waiting.length > 0 && <WaitingLine waiters={state.waiting} />}
      {elsewhere.length > 0 && (
        <div className="jp-GpuGuard-gpu">
          <h4>{trans.__('Not on a GPU')}</h4>
          <ul className="jp-GpuGuard-rows">
            {elsewhere.map(holder => (
              <HolderRow key={holder.id} holder={holder} />
            ))}
          </ul>
        </div>
      )}
      {state.gpus.length > 0 && !state.holders.length && model.isFresh && (
        <p className="jp-GpuGuard-placeholder">
          {trans.__('Notebooks appear here when they take GPU memory.')}
        </p>
      )}
    </div>
  );
}

/** The panel's main section. It polls quickly, and draws, only while it can be seen. */
export class MemoryView extends View {
  constructor(host: IHost) {
    super(host, () => {
      const { state } = host.model;
      return (
        <>
          <ConnectionStatus />
          {state && <StateStatus state={state} />}
          {!!state?.gpus.length && host.model.preferences && <TurnsSwitch />}
          {state && <Gpus state={state} history={this._history} />}
        </>
      );
    });
    this.follow(host.model.changed);
    keepFocus(this.node, focused => {
      const holder = focused.closest<HTMLElement>('[data-holder]')?.dataset.holder ?? '';
      const toggle = `[data-holder="${CSS.escape(holder)}"] button`;
      return () =>
        (this.node.querySelector<HTMLElement>(toggle) ?? this.node).focus({ preventScroll: true });
    });
  }

  protected override onUpdateRequest(message: Message): void {
    if (this.isVisible) {
      super.onUpdateRequest(message);
    }
  }

  protected override onAfterAttach(message: Message): void {
    super.onAfterAttach(message);
    this._setWatching(this.isVisible);
  }

  protected override onAfterShow(): void {
    this._setWatching(this.isVisible);
  }

  protected override onAfterHide(): void {
    this._setWatching(false);
  }

  private _setWatching(watching: boolean): void {
    this._watching?.dispose();
    this._watching = watching ? this.host.model.watch() : null;
    void (watching ? this._historyPoll.start() : this._historyPoll.stop());
    this.update();
  }

  private _history: History | null = null;
  private _watching: IDisposable | null = null;
  private readonly _historyPoll = new Poll({
    name: 'jupyter-gpu-guard:history',
    auto: false,
    factory: async () => {
      const { client, connection } = this.host.model;
      if (connection !== 'missing') {
        this._history = await client.history();
      }
    },
    frequency: { interval: HISTORY_POLL_MS }
  });
}
