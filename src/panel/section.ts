import { PanelWithToolbar, type SidePanel } from '@jupyterlab/ui-components';
import type { AccordionPanel, Widget } from '@lumino/widgets';

const LEAST_HEIGHT = 60;

/** A collapsible part of the side panel, whose content scrolls. */
export class Section extends PanelWithToolbar {
  constructor(
    panel: SidePanel,
    label: string,
    content: Widget,
    { collapsed = false, share = 2 } = {}
  ) {
    super();
    this._share = share;
    this.title.label = label;
    this.toolbar.node.setAttribute('aria-label', label);
    content.addClass('jp-GpuGuard-section');
    // So that the keyboard can scroll it, even when it holds no button.
    content.node.tabIndex = 0;
    this.addWidget(content);
    this._accordion = panel.content as AccordionPanel;
    this._accordion.addWidget(this);
    if (collapsed) {
      this._accordion.collapse(this._index);
    }
  }

  /** Open it, with at least its share of the panel. */
  expand(): void {
    this._accordion.expand(this._index);
    const shares = this._shares();
    const due = this._share / shares.reduce((sum, share) => sum + share);
    if (this._accordion.relativeSizes()[this._index]! < due) {
      this._accordion.setRelativeSizes(shares);
    }
  }

  protected override onAfterShow(): void {
    this._makeRoom();
  }

  /** JupyterLab restores the sections' sizes and their states apart, which can leave one none. */
  protected override onResize({ height }: Widget.ResizeMessage): void {
    if (height === 0) {
      this._makeRoom();
    }
  }

  private _makeRoom(): void {
    requestAnimationFrame(() => {
      if (this.isVisible && this.node.offsetHeight < LEAST_HEIGHT) {
        this._accordion.setRelativeSizes(this._shares());
      }
    });
  }

  private _shares(): number[] {
    const sections = this._accordion.widgets as readonly Section[];
    return sections.map(each => (each.isHidden ? 0 : each._share));
  }

  private get _index(): number {
    return this._accordion.widgets.indexOf(this);
  }

  /** Its weight when the panel's height is shared out. */
  private readonly _share: number;
  private readonly _accordion: AccordionPanel;
}
