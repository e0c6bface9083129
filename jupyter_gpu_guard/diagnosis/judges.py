"""Decides between the causes that one message can have, from the machine's state.

Each signature names the function in ``JUDGES`` that decides for it.
"""

from __future__ import annotations

import re
import shlex
from collections.abc import Callable
from dataclasses import replace

from ..driver.visible_devices import VISIBLE, visible_gpus
from ..model import Finding, Remedy
from ..units import GIB, format_bytes
from . import own_usage, pools, shell, shortage
from .builds_in_logs import built_for_cuda, first_cuda_for, is_cpu_only
from .case import Case
from .cell_code import reloaded_variable
from .facts import Facts
from .pressure import EMPTY_BYTES, Pressure
from .wording import advice, candidates, certain, likely

#: The first driver for CUDA 12, which every current framework is built on.
_OLDEST_CURRENT_DRIVER = 525
#: The first driver for Blackwell cards. Code that it refuses is more likely for another card.
_RECENT_DRIVER = 570
#: Frameworks that preallocate leave up to a tenth of the GPU.
_NEARLY_ALL = 0.88
_NVIDIAS = re.compile(r"cu[a-z]{2}|nv[a-z]|nccl|active drivers")
_BFLOAT16 = re.compile(r"16bf|bf16|bfloat16")
_PREALLOCATORS = re.compile(r"tensorflow|keras|\bjax", re.I)
_OTHER_CAUSES = ("library_mismatch", "driver_too_old", "driver_broken", "program_bug")


def _by_text(case: Case) -> Finding:
    """Judge a message that states its cause."""
    return certain(case.match.signature.cause, case.match.signature.says)


def _by_elimination(case: Case, others: tuple[str, ...] = ()) -> Finding:
    """Judge a message by its usual cause, which nothing on the machine confirms."""
    return _likely(case, case.match.signature.cause, case.match.signature.says, others)


def _likely(case: Case, cause: str, topic: str | None, others: tuple[str, ...]) -> Finding:
    """Return a probable cause, with only those premises that the machine bears out."""
    state = case.facts.state
    premises = {"has_room": case.has_room, "has_gpu": state.gpus and state.status == "ok"}
    return likely(cause, topic, others, [name for name, holds in premises.items() if holds])


def _by_build(case: Case) -> Finding:
    """Judge a message from a CPU-only build. Without a driver, a CUDA build would not help."""
    problem = case.facts.state.problem
    return problem if problem and problem.cause == "no_driver" else _by_text(case)


def _cpu_build(case: Case) -> Finding | None:
    """Return a finding if the log shows that the framework is a CPU-only build."""
    is_shown = case.facts.state.gpus and is_cpu_only(case.match.printed)
    return certain("hidden_gpu", "cpu_build") if is_shown else None


def _unfit_for_card(case: Case) -> Finding | None:
    """Return a finding if the log shows a build or a number format that the card cannot run."""
    built, needed = built_for_cuda(case.match.printed), first_cuda_for(case.capability)
    if built and needed and built < needed:
        finding = _likely(case, "unsupported_gpu", None, _OTHER_CAUSES)
        return replace(finding, evidence=(f"The log shows a build for CUDA {built}.",))
    if case.is_before_ampere and _BFLOAT16.search(case.match.context):
        return _likely(case, "unsupported_gpu", "precision", _OTHER_CAUSES)
    if case.match.signature.judge == "image" and (_driver_major(case) or 0) >= _RECENT_DRIVER:
        return _likely(case, "unsupported_gpu", None, _OTHER_CAUSES)
    return None


def _if_before_ampere(case: Case) -> Finding | None:
    """Judge a compiler's failure, which only an old card explains."""
    return (_unfit_for_card(case) or _by_elimination(case)) if case.is_before_ampere else None


def _by_all_but_memory(case: Case) -> Finding:
    """Judge a failure with several possible causes, of which a full GPU is not one."""
    shown = hidden_gpus(case.facts) or _driver_problem(case) or _ruined_context(case.facts)
    return shown or _unfit_for_card(case) or _by_elimination(case, _OTHER_CAUSES)


def _by_driver(case: Case) -> Finding:
    return _driver_problem(case) or _by_text(case)


def _by_libcuda(case: Case) -> Finding:
    """Judge a version mismatch. If the driver answers us, the process has another libcuda."""
    state = case.facts.state
    return _driver_problem(case) or (_by_text(case) if state.gpus else certain("driver_broken"))


def _if_there_is_a_gpu(case: Case) -> Finding | None:
    return _by_text(case) if case.facts.state.gpus else None


def _by_hint(case: Case) -> Finding | None:
    """Judge a message that is a fault only if the machine shows one."""
    return hidden_gpus(case.facts) or _driver_problem(case)


def _by_visibility(case: Case) -> Finding | None:
    """Judge a message that says that there is no GPU."""
    if case.match.signature.slow and not case.facts.state.gpus:
        return _driver_problem(case)
    return (
        _cpu_build(case)
        or hidden_gpus(case.facts)
        or _driver_problem(case)
        or _exclusive(case)
        or _by_elimination(case)
    )


def _by_ordinal(case: Case) -> Finding:
    """Judge a request for a GPU number that does not exist."""
    gpus, environment = case.facts.state.gpus, case.facts.environment
    visible = visible_gpus(gpus, environment)
    if shown := _cpu_build(case) or _driver_problem(case):
        return shown
    if VISIBLE not in environment or not visible or len(visible) == len(gpus):
        return hidden_gpus(case.facts) or _by_elimination(case)
    summary = (
        f"The program asks for a GPU that it cannot see: {VISIBLE}={environment[VISIBLE]} shows it "
        f"{len(visible)} of {len(gpus)}, renumbered from 0."
    )
    return Finding("hidden_gpu", summary, remedies=advice("no_such_gpu"))


def _by_allocation(case: Case) -> Finding:
    """Judge a failed allocation, where the only question is who had the memory."""
    pressure = case.pressure
    if pressure is None:
        return _undecided_shortage(case)
    if case.match.signature.judge == "pool" and pools.cannot_grow(case.facts, pressure):
        return pools.crowded_out(case.facts, pressure) or _own(case, pressure)
    if pressure.could_never_fit:
        return _own(case, pressure)
    if of_ram := shortage.page_cache(case.facts, pressure) or _refused_for_ram(case):
        return of_ram
    refused = pressure.full or (pressure.requested or 0) > pressure.free
    # With room to spare now, whatever filled the rest is gone: a child process, or temporaries.
    mostly_others = pressure.others >= pressure.total * (0.75 if pressure.own is None else 0.5)
    if mostly_others or (refused and pressure.crowded):
        return _contention(case, pressure)
    if pressure.own is None:
        # Of a program that has ended, on a GPU that nobody else uses, it is the likely one.
        is_alone = not (case.facts.witnessed or case.facts.newcomers or pressure.crowded)
        return _own(case, pressure) if is_alone else _undecided_shortage(case)
    if pressure.crowded and pressure.own < pressure.others:
        return _undecided_shortage(case)
    return _own(case, pressure)


def _if_it_filled_the_gpu(case: Case) -> Finding | None:
    """Judge a lack of memory that may be RAM, and so is never blamed on another holder."""
    pressure = case.pressure
    if pressure and (pressure.own or 0) >= pressure.total * _NEARLY_ALL:
        return _own(case, pressure)
    return None


def _if_shared_memory_is_small(case: Case) -> Finding | None:
    """Judge a worker's death, which only a small ``/dev/shm`` explains."""
    size = case.facts.host and case.facts.host.shm_total_bytes
    if not size or size >= GIB:
        return None
    return replace(_by_elimination(case), evidence=(f"/dev/shm has only {format_bytes(size)}.",))


def _by_share(case: Case) -> Finding | None:
    """Judge an engine that wanted a share of the whole GPU, as vLLM does."""
    pressure = case.pressure
    if pressure is None:
        return None if case.match.signature.slow else _undecided_shortage(case)
    # An engine that says what it wants is refused by anyone who leaves it less.
    outbid = pressure.requested and pressure.others > max(pressure.own or 0, GIB)
    if pressure.others >= max(pressure.total * 0.1, GIB) or outbid:
        return _contention(case, pressure)
    return _own(case, pressure)


def _by_disguise(case: Case) -> Finding:
    """Judge a library that failed without saying why, by trying each cause in order."""
    facts, pressure = case.facts, case.pressure
    shown = hidden_gpus(facts) or _driver_problem(case) or _ruined_context(facts)
    if finding := shown or _exclusive(case):
        return finding
    if pressure and (cached := shortage.page_cache(facts, pressure)):
        return cached
    if pressure and _starved(pressure) and pressure.crowded:
        return _contention(case, pressure)
    if facts.unwritable_cache:
        finding = blocked_cache(facts.unwritable_cache)
        return replace(finding, remedies=finding.remedies + advice(finding.cause))
    if unfit := _unfit_for_card(case):
        return unfit
    # A process can take the whole GPU and die of it between two readings.
    unseen_at_work = facts.returncode is not None and pressure and not pressure.own
    if pressure is None or pressure.own is None or unseen_at_work:
        return likely("unknown", others=_memory_causes(case) + _OTHER_CAUSES)
    # A convolution's workspace can be as large as the data.
    share = 0.6 if case.match.signature.judge == "workspace" else _NEARLY_ALL
    if pressure.own >= pressure.total * share or (pressure.full and pressure.own > pressure.others):
        return _own(case, pressure)
    if pressure.full:
        return likely("unknown", others=_memory_causes(case) + _OTHER_CAUSES)
    if case.match.signature.cause in ("library_mismatch", "unknown") and _driver_is_old(case):
        return _likely(case, "driver_too_old", None, _OTHER_CAUSES)
    return _by_elimination(case, _OTHER_CAUSES)


def _starved(pressure: Pressure) -> bool:
    """Return whether the GPU was probably full at the failure."""
    # A script that has exited took its own part with it, and leaves the GPU short of full.
    return pressure.full or (not pressure.own and pressure.free < min(pressure.total / 5, 3 * GIB))


def _contention(case: Case, pressure: Pressure) -> Finding:
    """Blame the other holders, unless the cell only reloads a variable that it still has."""
    reloaded = reloaded_variable(case.facts, case.failing_line, pressure)
    # What the failed load had taken so far shows whether the new value outgrows the old one.
    if reloaded and reloaded.bytes >= min(case.facts.traceback_bytes, pressure.others):
        return own_usage.finding(
            case.match, case.facts, case.figures, pressure, reloaded, case.failing_line
        )
    if pools.is_far_too_small(case.facts, pressure):
        opening = shortage.opening_for(case.match, pressure)
        if too_small := pools.crowded_out(case.facts, pressure, opening):
            return too_small
    return shortage.contention(case.match, case.facts, pressure)


def _own(case: Case, pressure: Pressure) -> Finding:
    """Blame the process itself: its framework's preallocation, or else its code."""
    if _preallocation_is_the_trouble(case, pressure):
        return shortage.preallocation(case.match, case.facts, pressure)
    reloaded = reloaded_variable(case.facts, case.failing_line, pressure)
    return own_usage.finding(
        case.match, case.facts, case.figures, pressure, reloaded, case.failing_line
    )


def _preallocation_is_the_trouble(case: Case, pressure: Pressure) -> bool:
    """Return whether a framework's pool left no room for something outside of it."""
    own, holder = pressure.own or 0, case.facts.holder
    if case.match.signature.judge in ("pool", "share") or own < pressure.total / 2:
        return False
    if pressure.has_own_processes:
        return False
    if holder and holder.memory and holder.memory.preallocated:
        return True
    if holder and holder.memory and holder.memory.live_bytes is not None:
        return False  # The kernel itself says that nothing preallocated.
    if shortage.grows_on_demand(case.facts):
        return False
    if case.figures.pool is not None:
        return own - case.figures.pool > pressure.total / 2
    return case.match.from_preallocator


def _memory_causes(case: Case) -> tuple[str, ...]:
    """Return the causes of a lack of memory that are possible for this process."""
    facts, memory = case.facts, case.facts.holder and case.facts.holder.memory
    named = " ".join((case.match.printed, facts.source, *(memory.frameworks if memory else ())))
    may_preallocate = case.match.from_preallocator or _PREALLOCATORS.search(named)
    possible = {
        "contention": True,
        "own_usage": True,
        "preallocation": may_preallocate or (memory and memory.preallocated),
        "host_memory": facts.wddm or facts.lacks_ram,
    }
    return tuple(cause for cause, is_possible in possible.items() if is_possible)


def _refused_for_ram(case: Case) -> Finding | None:
    """Return a finding if Windows, which backs GPU memory with RAM, had only the former."""
    free, asked = case.figures.free, case.figures.requested
    had_room = free and asked and free > asked + GIB
    is_limited = own_usage.has_limited_itself(case.figures)
    if had_room and case.facts.wddm and case.facts.lacks_ram and not is_limited:
        return likely("host_memory")
    return None


def _undecided_shortage(case: Case) -> Finding:
    summary = "The GPU ran out of memory, and the evidence does not say who had it at the time."
    return Finding("unknown", summary, candidates=candidates(*_memory_causes(case)))


def _exclusive(case: Case) -> Finding | None:
    """Return a finding if the GPU takes one process at a time, and another has it."""
    pressure = case.pressure
    if not (pressure and pressure.gpu and pressure.gpu.exclusive) or pressure.own:
        return None
    desktops = [rival for rival in pressure.rivals if rival.kind == "desktop"]
    drawn = sum(desktop.bytes_on(pressure.gpu.uuid) for desktop in desktops)
    taken = len(desktops) < len(pressure.rivals) or pressure.others - drawn > EMPTY_BYTES
    return shortage.contention(case.match, case.facts, pressure) if taken else None


def _driver_problem(case: Case) -> Finding | None:
    """Return the fault of the driver or of the GPUs, if it explains this message."""
    state = case.facts.state
    visible = visible_gpus(state.gpus, case.facts.environment) or ()
    if visible and all(gpu.problem for gpu in visible):
        return visible[0].problem
    # A driver that is only slow explains nothing, and without one the CPU is the right place.
    signature = case.match.signature
    wants_a_gpu = signature.judge in ("visibility", "ordinal")
    needs_nvidia = (wants_a_gpu or _NVIDIAS.search(case.match.context)) and not signature.slow
    telling = ("driver_broken", "no_driver") if needs_nvidia else ("driver_broken",)
    return state.problem if state.problem and state.problem.cause in telling else None


def _ruined_context(facts: Facts) -> Finding | None:
    """Name the GPU kernel's failure after which every library fails, each in its own words."""
    if facts.cuda_failure is None:
        return None
    finding = certain("driver_broken" if "ECC" in facts.cuda_failure else "program_bug")
    return replace(finding, evidence=(facts.cuda_failure,))


def _driver_major(case: Case) -> int | None:
    return case.figures.driver_major or case.facts.state.driver_major


def _driver_is_old(case: Case) -> bool:
    major = _driver_major(case)
    return major is not None and major < _OLDEST_CURRENT_DRIVER


def hidden_gpus(facts: Facts) -> Finding | None:
    """Return a finding if the environment hides every GPU from a process that is on none."""
    gpus, environment = facts.state.gpus, facts.environment
    if not gpus or visible_gpus(gpus, environment) != () or (facts.holder and facts.holder.usage):
        return None
    summary = f"{VISIBLE}={shlex.quote(environment[VISIBLE])} hides every GPU from this process."
    show = Remedy("command", "Show every GPU", command=shell.unset_variable(VISIBLE))
    if facts.code_chose_gpus:
        show = Remedy("advice", "Change or remove the line that sets it, and restart the kernel.")
    moves = [
        Remedy("use_gpu", f"Use GPU {gpu.index}", facts.holder_id, gpu.uuid)
        for gpu in sorted(facts.allowed_gpus, key=lambda gpu: -(gpu.free_bytes or 0))[:1]
    ]
    evidence = f"It takes GPU numbers from 0 to {len(gpus) - 1}, or UUIDs, with commas between."
    return Finding("hidden_gpu", summary, evidence=(evidence,), remedies=(*moves, show))


def blocked_cache(path: str) -> Finding:
    """Return the finding for a compute cache that the driver cannot write to."""
    summary = f"The driver cannot save compiled GPU code, because {path} is not writable."
    command = 'export CUDA_CACHE_PATH="$(mktemp -d)"'
    if shell.ON_WINDOWS:
        command = '$env:CUDA_CACHE_PATH = "$env:TEMP\\ComputeCache"'
    fix = Remedy("command", "Use another directory", command=command)
    return Finding("cache_permissions", summary, remedies=(fix,))


JUDGES: dict[str, Callable[[Case], Finding | None]] = {
    "text": _by_text,
    "build": _by_build,
    "not_memory": _by_all_but_memory,
    "driver": _by_driver,
    "compat": _by_libcuda,
    "has_gpu": _if_there_is_a_gpu,
    "before_ampere": _if_before_ampere,
    "hint": _by_hint,
    "visibility": _by_visibility,
    "ordinal": _by_ordinal,
    "allocation": _by_allocation,
    "pool": _by_allocation,
    "filled_gpu": _if_it_filled_the_gpu,
    "small_shm": _if_shared_memory_is_small,
    "share": _by_share,
    "disguise": _by_disguise,
    "workspace": _by_disguise,
    "image": _by_disguise,
}
