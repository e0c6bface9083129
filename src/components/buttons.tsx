import {
  Button,
  caretDownIcon,
  caretRightIcon,
  classes,
  type LabIcon
} from '@jupyterlab/ui-components';
import React, { type ButtonHTMLAttributes, type ReactNode } from 'react';

import { useHost } from '../host';
import { isRepeatedClick } from '../once';

export interface IButtonProps extends ButtonHTMLAttributes<HTMLButtonElement> {
  primary?: boolean;
  /** Ignore clicks. Unlike `disabled`, this lets the button keep the focus. */
  waiting?: boolean;
}

export function TextButton({ primary, waiting, onClick, ...props }: IButtonProps): JSX.Element {
  // What only opens and closes can be clicked as fast as the user likes.
  const mayRepeat = props['aria-expanded'] !== undefined;
  return (
    <Button
      small
      className={classes('jp-GpuGuard-button', { 'jp-mod-primary': !!primary })}
      aria-disabled={waiting}
      onClick={event => {
        if (!waiting && (mayRepeat || !isRepeatedClick(event))) {
          onClick?.(event);
        }
      }}
      // In a notebook, Enter and the letters are otherwise the cell's shortcuts.
      data-lm-suppress-shortcuts
      {...props}
    />
  );
}

/** For what is not a remedy: Details, Dismiss, Show more. */
export function QuietButton(props: IButtonProps): JSX.Element {
  return <TextButton className="jp-GpuGuard-button jp-mod-quiet" {...props} />;
}

export function IconButton({
  icon,
  label,
  ...props
}: IButtonProps & { icon: LabIcon; label: string }): JSX.Element {
  return (
    <TextButton className="jp-GpuGuard-iconButton" title={label} aria-label={label} {...props}>
      <Icon icon={icon} />
    </TextButton>
  );
}

interface IToggleProps {
  subject: string;
  open: boolean;
  onToggle: (open: boolean) => void;
}

/** The caret that opens a row. */
export function Toggle({ subject, open, onToggle }: IToggleProps): JSX.Element {
  const { trans } = useHost();
  return (
    <IconButton
      icon={open ? caretDownIcon : caretRightIcon}
      label={trans.__('Details of %1', subject)}
      aria-expanded={open}
      onClick={() => onToggle(!open)}
    />
  );
}

/** An icon that only repeats what the text or the label beside it says. */
export function Icon({ icon }: { icon: LabIcon }): JSX.Element {
  return (
    <span className="jp-GpuGuard-icon" aria-hidden>
      <icon.react tag="span" />
    </span>
  );
}

export function Buttons({ children }: { children: ReactNode }): JSX.Element {
  return <div className="jp-GpuGuard-buttons">{children}</div>;
}
