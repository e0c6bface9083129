import { Notification } from '@jupyterlab/apputils';
import { PageConfig } from '@jupyterlab/coreutils';

import { askToAllowPark } from '../actions/parking';
import type { Answered, Outcome } from '../api/types';
import { formatGpu } from '../format';
import { movesTensors } from '../holders';
import type { IHost } from '../host';
import { attempt, notify } from '../notify';

type MemoryRequest = Answered<'MemoryRequest'>;
type Choice = Answered<'Answer'>['answer'];

/** Shows the owner each request until it is answered, and the asker each answer once. */
export class RequestNotices {
  constructor(private readonly _host: IHost) {}

  async refresh(): Promise<void> {
    const ticket = ++this._lastAsked;
    const requests = await this._host.model.client
      .request<Record<'incoming' | 'outgoing', MemoryRequest[]>>('GET', 'requests')
      .catch(() => null); // The model reports the outage, and its end brings another refresh.
    if (requests && ticket === this._lastAsked) {
      this._showRequests(requests.incoming);
      this._showAnswers(requests.outgoing);
    }
  }

  private _showRequests(incoming: MemoryRequest[]): void {
    for (const [id, notification] of this._notifications) {
      if (!incoming.some(request => request.id === id)) {
        Notification.dismiss(notification);
        this._notifications.delete(id);
      }
    }
    for (const request of incoming) {
      if (!this._notifications.has(request.id)) {
        this._showRequest(request);
      }
    }
  }

  private _showRequest(request: MemoryRequest): void {
    const { model, trans } = this._host;
    const gpus = (model.state?.gpus ?? []).filter(gpu => request.gpus.includes(gpu.uuid));
    const where = gpus.map(gpu => formatGpu(gpu, trans)).join(', ') || trans.__('the GPU');
    const question = trans.__(
      '%1 asks for the memory that you hold idle on %2.',
      request.asker,
      where
    );
    const choices: [Choice, string, string][] = [
      ['release', trans.__('Release'), trans.__('Empty the caches of your idle notebooks')],
      ['park', trans.__('Park'), trans.__('Move your idle notebooks to host RAM until needed')],
      ['keep', trans.__('Keep'), trans.__('Tell them that you need the memory')]
    ];
    const actions = choices.map(([choice, label, caption]) => ({
      label,
      caption,
      callback: () => void this._answer(request, choice)
    }));
    const message = request.note ? `${question} “${request.note}”` : question;
    const notification = notify(message, 'warning', trans, { sticky: true, actions });
    this._notifications.set(request.id, notification);
  }

  private async _answer(request: MemoryRequest, answer: Choice): Promise<void> {
    const { model, trans } = this._host;
    const canPark = model.preferences?.allow_park || model.state?.holders.some(movesTensors);
    if (answer !== 'park' || canPark || (await askToAllowPark(this._host))) {
      const answering = model.client.request<Outcome>('POST', `requests/${request.id}`, { answer });
      await attempt(
        answering.then(({ message }) => notify(message, 'success', trans)),
        trans
      );
    }
    // The click closed the notification. If the request is still open, it comes back.
    this._notifications.delete(request.id);
    await this.refresh();
  }

  private _showAnswers(outgoing: MemoryRequest[]): void {
    const answered = outgoing.filter(request => request.message !== null);
    // In the browser's storage, so that neither a reload nor a second tab repeats an answer.
    const key = `jupyter-gpu-guard:answers-seen:v1:${PageConfig.getBaseUrl()}`;
    const seen = localStorage.getItem(key)?.split(' ') ?? [];
    for (const { answer, message } of answered.filter(({ id }) => !seen.includes(id))) {
      localStorage.setItem(key, answered.map(request => request.id).join(' '));
      notify(message!, answer === 'keep' ? 'info' : 'success', this._host.trans, { sticky: true });
    }
  }

  private _lastAsked = 0;
  /** By the id of the request. */
  private readonly _notifications = new Map<string, string>();
}
