"""``jupyter gpu-guard watch``: guards outside kernels, with no Jupyter server."""

from __future__ import annotations

import logging
import signal

import click

from ..server.headless.host import LOG, NoKernels, headless_guard
from ..settings import GpuGuardSettings
from .headless import run_until_stopped, settings_from


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("settings", nargs=-1, metavar="[--GpuGuard.SETTING=VALUE]...")
def watch(settings: tuple[str, ...]) -> None:
    """Guard your kernels in VS Code and elsewhere, with no Jupyter server.

    It takes on each kernel of yours that has no guard, until it is stopped. The settings are
    those of a server, and come from the same files.

    \b
    Examples:
      jupyter gpu-guard watch --GpuGuard.take_turns=True
      jupyter gpu-guard watch --GpuGuard.idle_timeout=3600 --GpuGuard.idle_action=release
    """
    chosen = settings_from(settings)
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%F %T")
    LOG.setLevel(logging.INFO)
    if run_until_stopped(_watch(chosen)) == signal.SIGINT:
        raise KeyboardInterrupt


async def _watch(settings: GpuGuardSettings) -> None:
    async with headless_guard(NoKernels(), settings) as (guard, _):
        turns = "on" if (await guard.effective_preferences()).take_turns else "off"
        LOG.info("GPU Guard: watching for kernels that have no guard. Taking turns is %s.", turns)
        await guard.outside.adopt_all()
