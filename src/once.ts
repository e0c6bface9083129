/** Keeps a button, a command or a notification's action from doing its work twice. */

import type { CommandRegistry } from '@lumino/commands';
import type { ReadonlyPartialJSONObject as Args } from '@lumino/coreutils';

/**
 * Whether a click is the second or a later one of a double click. That one may land on another
 * button than the first, if the first has changed the screen.
 */
export function isRepeatedClick({ detail }: { detail: number }): boolean {
  return detail > 1;
}

/** The work that is under way, by key. */
export class UnderWay<Key> {
  has(key: Key): boolean {
    return this._keys.has(key);
  }

  /** Do the work, unless work with one of its keys is under way. That resolves to `false`. */
  async once<Result>(keys: readonly Key[], work: () => Result): Promise<Awaited<Result> | false> {
    if (keys.some(key => this.has(key))) {
      return false;
    }
    keys.forEach(key => this._keys.add(key));
    try {
      return await work();
    } finally {
      keys.forEach(key => this._keys.delete(key));
    }
  }

  private readonly _keys = new Set<Key>();
}

/**
 * Add a command that is ignored while it is still running with the same arguments. A switch that
 * already shows its new state can be switched back at once.
 */
export function addCommand(
  commands: CommandRegistry,
  id: string,
  options: CommandRegistry.ICommandOptions
): void {
  const underWay = new UnderWay<string>();
  const keyOf = (args: Args) => JSON.stringify([args, commands.isToggled(id, args)]);
  // eslint-disable-next-line no-restricted-syntax
  commands.addCommand(id, {
    ...options,
    execute: args => underWay.once([keyOf(args)], (): unknown => options.execute(args))
  });
}
