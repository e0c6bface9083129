"""Adds variables to the environment of each kernel and terminal.

Jupyter has no official hook for that. Only public methods of instances are wrapped, so this works
with any configured manager class.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from ..attribution.marks import LAUNCH_VARIABLE, new_mark

Environment = Mapping[str, str]
#: Takes the environment that a process was to get, and returns the one to use.
Prepare = Callable[[Environment], Environment]


def hook_kernel_launches(
    kernel_managers: Any, prepare: Callable[[Any, Environment], Environment], log: logging.Logger
) -> None:
    """Have ``prepare`` called with a kernel's manager before its every start and restart."""
    create = kernel_managers.kernel_manager_factory

    def create_hooked(*args: Any, **kwargs: Any) -> Any:
        manager = create(*args, **kwargs)
        _hook_manager(manager, _unfailing(partial(prepare, manager), log))
        return manager

    kernel_managers.kernel_manager_factory = create_hooked


def _hook_manager(manager: Any, prepare: Prepare) -> None:
    start, restart, update = manager.start_kernel, manager.restart_kernel, manager.update_env
    # Kept apart from our additions, so that a restart can take those back.
    given: dict[str, str] = {}
    restarting = False

    def start_kernel(*args: Any, **kwargs: Any) -> Any:
        if restarting:  # Some managers restart by calling this with what restart_kernel got.
            return start(*args, **kwargs)
        given.update(os.environ if kwargs.get("env") is None else kwargs["env"])
        return start(*args, **kwargs | {"env": dict(prepare(given))})

    def restart_kernel(*args: Any, **kwargs: Any) -> Any:
        nonlocal restarting
        restarting = True
        given.update(kwargs.get("env") or {})
        return restart(*args, **kwargs | {"env": dict(prepare(given))})

    def update_env(*, env: dict[str, str]) -> None:
        given.update(env)
        update(env=env)

    manager.start_kernel = start_kernel
    manager.restart_kernel = restart_kernel
    manager.update_env = update_env


def hook_terminal_launches(terminal_manager: Any, prepare: Prepare, log: logging.Logger) -> None:
    """Give each new terminal what ``prepare`` makes of its environment, and a mark for its jobs."""
    make_environment, prepare = terminal_manager.make_term_env, _unfailing(prepare, log)

    def make_term_env(*args: Any, **kwargs: Any) -> dict[str, str]:
        return {**prepare(make_environment(*args, **kwargs)), LAUNCH_VARIABLE: new_mark("terminal")}

    terminal_manager.make_term_env = make_term_env


def _unfailing(prepare: Prepare, log: logging.Logger) -> Prepare:
    """Return ``prepare``, changed so that no fault of ours keeps a process from starting."""

    def attempt(given: Environment) -> Environment:
        try:
            return prepare(given)
        except Exception:
            log.exception("GPU Guard could not prepare a kernel's or a terminal's environment")
            return given

    return attempt
