"""``jupyter gpu-guard run``"""

from __future__ import annotations

import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import Path
from typing import NoReturn

import click

from ..diagnosis.remedies import describe_holder
from ..model import Action, GoneError, Gpu, RefusedError, State
from ..units import format_bytes
from ..visible_devices import allowed_gpus, freest, selection_environment
from .claims import Claim, current_claims
from .machine import Machine, open_machine
from .overview import Overview
from .room import Need, big_enough, has_room, holders_on, ways_to_make_room
from .terminal import print_finding, say

# As in env, nice and timeout, these leave the lower statuses to the command.
NO_ROOM, CANNOT_EXECUTE, NOT_FOUND = 125, 126, 127

_LOOK_SECONDS = 1
_LONGEST_SILENCE_SECONDS = 60
_RETRY_ACTION_SECONDS = 60
_HOLDERS_NAMED = 5


def _need(text: str) -> Need:
    try:
        return Need.parse(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command(context_settings={"allow_interspersed_args": False})
@click.option("--need", required=True, type=_need, metavar="SIZE", help="Such as 8GiB or 50%.")
@click.option("--release", is_flag=True, help="Release idle kernels if there is no room.")
@click.option("--park", is_flag=True, help="Park idle kernels if that makes room.")
@click.option("--wait", is_flag=True, help="Wait until there is room.")
@click.argument("command", nargs=-1, required=True)
def run(need: Need, release: bool, park: bool, wait: bool, command: tuple[str, ...]) -> None:
    """Run a command on a GPU that has enough free memory.

    The exit status is the command's own, or 125 if there is no room, 126 if the command cannot
    be executed and 127 if it is not found.

    \b
    Examples:
      jupyter gpu-guard run --need 8GiB -- python train.py
      jupyter gpu-guard run --need 50% --release --wait -- python train.py
    """
    # Found first, so that a typing mistake parks nothing and waits for nothing.
    program = shutil.which(command[0])
    if program is None:
        if os.sep in command[0] and Path(command[0]).exists():
            _stop(CANNOT_EXECUTE, f"{command[0]} is not executable.")
        _stop(NOT_FOUND, f"{command[0]} was not found.")
    asked: dict[Action, bool] = {"release": release, "park": park}
    with open_machine() as machine:
        search = Search(machine, need, [action for action in asked if asked[action]], wait)
        selection = search.find_room()
    try:
        _become(program, command, {**os.environ, **selection})
    except OSError as error:
        _stop(CANNOT_EXECUTE, f"{command[0]} could not be started: {error.strerror}.")


class Search:
    def __init__(self, machine: Machine, need: Need, actions: list[Action], wait: bool) -> None:
        self._machine = machine
        self._need = need
        self._actions = actions
        self._wait = wait
        self._tried_at: dict[tuple[str, Action], float] = {}
        self._next_report_at = -math.inf
        self._silence_seconds = 0.5
        self._reported = ""

    def find_room(self) -> dict[str, str]:
        """The environment variables that put a command on a GPU with room."""
        while True:
            overview = self._machine.look()
            gpus = self._candidates(overview.local)
            roomy = [gpu for gpu in gpus if has_room(gpu, self._need, overview.local)]
            if gpu := self._claim(roomy, overview.local):
                say(f"Running on GPU {gpu.index}, which has {_free(gpu)}.", stderr=True)
                return selection_environment([gpu], overview.local.gpus, os.environ)
            if not roomy and self._make_room(gpus, overview):
                continue
            if not self._wait:
                self._name_holders(gpus, overview.state)
                _stop(NO_ROOM, f"No GPU has {self._need} free. {self._hint(gpus, overview.state)}")
            self._report_progress(gpus, overview.state, promised=bool(roomy))
            time.sleep(_LOOK_SECONDS)

    def _candidates(self, state: State) -> list[Gpu]:
        if state.problem:
            if self._wait and state.problem.cause == "driver_hung":
                return []
            print_finding(state.problem, stderr=True)
            sys.exit(NO_ROOM)
        allowed = allowed_gpus(state.gpus, os.environ)
        if not allowed:
            _stop(NO_ROOM, "CUDA_VISIBLE_DEVICES leaves no GPU that is sure to be usable.")
        largest = max((gpu.total_bytes or 0 for gpu in allowed if not gpu.problem), default=0)
        if not largest:
            _stop(NO_ROOM, "No usable GPU reports its memory. See `jupyter gpu-guard doctor`.")
        if self._need.size > largest:
            raise click.BadParameter(
                f"{self._need} is more than any GPU has. The largest has {format_bytes(largest)}.",
                param_hint="'--need'",
            )
        return big_enough(allowed, self._need)

    def _claim(self, roomy: Sequence[Gpu], state: State) -> Gpu | None:
        """Prefer room that no other command was just promised. Only a wait insists on it."""
        if not roomy:
            return None
        try:
            with current_claims() as claims:
                left = [_without(claims, gpu, state) for gpu in roomy]
                best = freest(g for g in left if not self._wait or has_room(g, self._need, state))
                if best:
                    claims.append(Claim.now(best, self._need.on(best)))
        except (RefusedError, OSError):
            return freest(roomy)  # A read-only home directory must not stop a job.
        return best and state.gpu(best.uuid)

    def _make_room(self, gpus: Sequence[Gpu], overview: Overview) -> bool:
        for holder, action in ways_to_make_room(gpus, self._need, overview.state, self._actions):
            tried_at = self._tried_at.get((holder.id, action), -math.inf)
            if time.monotonic() - tried_at > _RETRY_ACTION_SECONDS:
                try:
                    say(self._machine.act(holder, action, caches_only=True).message, stderr=True)
                except (RefusedError, GoneError) as error:
                    say(f"Could not {action} {holder.label}: {error}", stderr=True)
                self._tried_at[holder.id, action] = time.monotonic()
                return True
        return False

    def _name_holders(self, gpus: Sequence[Gpu], state: State) -> None:
        for gpu in gpus:
            exclusive = ", and takes one process at a time" if gpu.exclusive else ""
            say(f"GPU {gpu.index} has {_free(gpu)}{exclusive}.", stderr=True)
            for holder in holders_on(gpu, state)[:_HOLDERS_NAMED]:
                say(f"  {describe_holder(holder, gpu, datetime.now(UTC))}.", stderr=True)
                if "park" in self._actions and holder.kernel and holder.kernel.park_refusal:
                    say(f"    {holder.kernel.park_refusal}", stderr=True)

    def _hint(self, gpus: Sequence[Gpu], state: State) -> str:
        ways = ways_to_make_room(gpus, self._need, state, ("release", "park"))
        untried = dict.fromkeys(action for _, action in ways if action not in self._actions)
        return f"Try {' or '.join(f'--{option}' for option in [*untried, 'wait'])}."

    def _report_progress(self, gpus: Sequence[Gpu], state: State, promised: bool) -> None:
        if promised:
            news = "a command that has just started gets the free memory first"
        elif best := freest(gpus):
            news = f"GPU {best.index} has {_free(best)}"
        else:
            news = "the driver is not answering"
        if news != self._reported and time.monotonic() >= self._next_report_at:
            if not self._reported:
                self._name_holders(gpus, state)
            say(f"Waiting for {self._need}: {news}.", stderr=True)
            # Ever more rarely, so that a night of waiting does not fill a log.
            self._reported, self._next_report_at = news, time.monotonic() + self._silence_seconds
            self._silence_seconds = min(2 * self._silence_seconds, _LONGEST_SILENCE_SECONDS)


def _without(claims: Sequence[Claim], gpu: Gpu, state: State) -> Gpu:
    promised = sum(claim.outstanding_bytes(gpu, state) for claim in claims)
    return replace(gpu, free_bytes=(gpu.free_bytes or 0) - promised)


def _free(gpu: Gpu) -> str:
    return f"{format_bytes(gpu.free_bytes)} free"


def _stop(status: int, message: str) -> NoReturn:
    say(message, stderr=True)
    sys.exit(status)


def _become(program: str, command: Sequence[str], environment: dict[str, str]) -> NoReturn:
    """Replace this process, so that signals and the exit status need no passing on."""
    if sys.platform == "win32":
        # There is no exec. The console sends Ctrl+C to the command too.
        signal.signal(signal.SIGINT, lambda *_: None)
        sys.exit(subprocess.call([program, *command[1:]], env=environment))
    else:
        # Python ignores these, and a command would inherit that.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            signal.signal(number, signal.SIG_DFL)
        os.execve(program, list(command), environment)
