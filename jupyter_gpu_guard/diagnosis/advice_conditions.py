"""What the rules of advice may ask about the machine, and the values that they may quote."""

from __future__ import annotations

import re
from collections.abc import Callable

from ..driver.visible_devices import visible_gpus
from ..model import Gpu, Variable
from ..scheduler.thresholds import HEADROOM_BYTES
from ..units import GIB, MIB, format_bytes
from . import shell
from .builds_in_logs import first_cuda_for
from .case import Case
from .own_usage import has_limited_itself, memory_by_use, room_at_start

#: More than any GPU has.
_ABSURD_BYTES = 300 * GIB
#: Under WSL2, expandable segments fail with older drivers (pytorch#192330).
_FIRST_WSL_DRIVER_WITH_SEGMENTS = 615
_TURING, _BLACKWELL = 7.5, 10.0
#: The size that the general advice gives /dev/shm.
_LARGE_SHM_BYTES = 8 * GIB
_JAX_SHARE = "XLA_PYTHON_CLIENT_MEM_FRACTION"
_ENGINES = ("LLM", "LLMEngine", "AsyncLLM", "AsyncLLMEngine", "Engine", "VLLM")
_ENGINE_START = re.compile(r"Initializing an? (?:V\d )?LLM engine")
_NOTEBOOK = re.compile(r"Cell In ?\[|<ipython-input|ipykernel_\d")
#: PyTorch reads an unknown size as 2**64 bytes where Windows manages the GPU.
_WSL = re.compile(r"\bWSL2?\b|/usr/lib/wsl/|/mnt/[c-f]/|17179869184\.00 GiB")
_WINDOWS = re.compile(r"\b[C-H]:\\\w|\.\.\\\w{1,40}\\\w|64_\d{1,3}(?:_\d)?\.dll")


def _requested(case: Case) -> int:
    return case.figures.requested or 0


def _total(case: Case) -> int:
    return case.pressure.total if case.pressure else 0


def _own(case: Case) -> int:
    return (case.pressure and case.pressure.own) or _total(case)


def _visible(case: Case) -> tuple[Gpu, ...]:
    return visible_gpus(case.facts.state.gpus, case.facts.environment) or ()


def _on_wsl(case: Case) -> bool:
    shows_wsl = not case.facts.witnessed and _WSL.search(case.match.printed)
    return not _on_windows(case) and bool(case.facts.wddm or shows_wsl)


def _on_windows(case: Case) -> bool:
    return shell.ON_WINDOWS or bool(_WINDOWS.search(case.match.printed))


def _lacks_expandable_segments(case: Case) -> bool:
    is_older = (case.facts.state.driver_major or 0) < _FIRST_WSL_DRIVER_WITH_SEGMENTS
    return _on_windows(case) or (_on_wsl(case) and is_older)


def _is_fragmented(case: Case) -> bool:
    """Return whether the pool had room for the request, though not in one piece."""
    settings = (case.facts.environment.get(f"PYTORCH{x}_ALLOC_CONF", "") for x in ("", "_CUDA"))
    is_cured = any("expandable_segments:True" in setting for setting in settings)
    return not is_cured and (case.figures.unused or 0) >= max(_requested(case), _total(case) / 10)


def _was_refused_with_room(case: Case) -> bool:
    pressure = case.pressure
    return bool(pressure and pressure.free > _requested(case) + HEADROOM_BYTES) and (
        case.figures.requested is None or case.figures.free is not None
    )


def _has_spare_gpu(case: Case) -> bool:
    others = (gpu for gpu in _visible(case) if case.gpu and gpu is not case.gpu)
    return any(gpu.total_bytes and (gpu.free_bytes or 0) > 0.9 * gpu.total_bytes for gpu in others)


def _started_engine_before(case: Case) -> bool:
    """Return whether the log shows two engines, or the kernel held much before it began one."""
    facts = case.facts
    held_before = _own(case) - max(facts.taken_by_cell, facts.traceback_bytes)
    was_refused_at_once = facts.holder and "on startup" in case.match.context
    return len(_ENGINE_START.findall(case.match.printed)) > 1 or bool(
        was_refused_at_once and held_before > _total(case) / 4
    )


def _is_mostly_in_no_variable(case: Case) -> bool:
    unreached = (part.bytes for part in case.facts.parts if part.reference == "unreached")
    return 2 * sum(unreached) > _own(case) >= _total(case) / 4


def _is_mostly_in_children(case: Case) -> bool:
    holder, gpu = case.facts.holder, case.gpu
    held = sum(job.bytes_on(gpu.uuid) for job in holder.jobs) if holder and gpu else 0
    return 2 * held >= _own(case) >= _total(case) / 4


def _kernel_size(case: Case) -> str | None:
    """Return what the kernel holds, if the message is from another process and lists it."""
    size = case.figures.processes.get(case.facts.pid or 0, 0)
    return _size(size) if case.facts.source and size >= _total(case) / 4 else None


def _holders_are_unseen(case: Case) -> bool:
    """Return whether much of the GPU is in use now, by nobody who can be named."""
    pressure, gpu = case.pressure, case.gpu
    if pressure is None or gpu is None or case.facts.wddm or shell.ON_WINDOWS:
        return False
    is_explained = gpu.suspects or pressure.has_unsized_desktop
    return not is_explained and (gpu.unattributed_bytes or 0) > pressure.total / 2


def _lacks_driver(case: Case) -> bool:
    problem = case.facts.state.problem
    return problem is not None and problem.cause == "no_driver"


def _use(case: Case, name: str) -> int:
    return memory_by_use(case.facts).get(name, 0)


def _large_variable(case: Case, types: tuple[str, ...]) -> str | None:
    large = (v for v in case.facts.variables if v.bytes >= _own(case) / 4)
    return next((variable.name for variable in large if variable.type in types), None)


def _engine(case: Case) -> str | None:
    return next((v.name for v in case.facts.variables if v.type in _ENGINES), None)


def _graph_keeper(case: Case) -> Variable | None:
    keeper = max(case.facts.variables, key=lambda variable: variable.graph_bytes, default=None)
    return keeper if keeper and keeper.graph_bytes >= max(_own(case) / 4, 1) else None


def _fitting_percent(case: Case) -> int | None:
    start = case.pressure and room_at_start(case.facts, case.pressure)
    return (100 * start[0] // start[1] or None) if start else None


def _free_share(case: Case) -> str | None:
    percent = 100 * case.pressure.free // case.pressure.total - 2 if case.pressure else 0
    return f"{percent / 100:.2f}" if percent >= 10 else None


def _count_of_gpus(case: Case) -> str | None:
    count = len(_visible(case))
    return f"{count} GPU{'s' if count > 1 else ''}" if count else None


def _small_jax_share(case: Case) -> str | None:
    setting = case.facts.environment.get(_JAX_SHARE, "")
    return f"{float(setting):.0%}" if re.fullmatch(r"0?\.[0-8]\d*", setting) else None


def _large_shm(case: Case) -> str | None:
    host = case.facts.host if case.facts.witnessed else None
    size = (host and host.shm_total_bytes) or 0
    return _size(size) if size >= _LARGE_SHM_BYTES else None


def _size(size: int | None) -> str | None:
    return format_bytes(size) if size else None


CONDITIONS: dict[str, Callable[[Case], object]] = {
    "absurd_request": lambda case: _requested(case) > max(_ABSURD_BYTES, _total(case)),
    "never_fits": lambda case: _requested(case) > _total(case) > 0,
    "large_request": lambda case: _requested(case) > _total(case) / 5,
    "refused_with_room": _was_refused_with_room,
    "limited_itself": lambda case: has_limited_itself(case.figures),
    "fragmented": _is_fragmented,
    "weights_fill_gpu": lambda case: (
        _use(case, "weights") + _use(case, "optimizer") >= 0.7 * _total(case) > 0
    ),
    "has_optimizer": lambda case: _use(case, "optimizer"),
    "traceback_holds_memory": lambda case: case.facts.traceback_bytes >= 64 * MIB,
    "mostly_in_no_variable": _is_mostly_in_no_variable,
    "mostly_in_children": _is_mostly_in_children,
    "scanned": lambda case: case.facts.parts or case.facts.variables,
    "in_notebook": lambda case: case.facts.source or _NOTEBOOK.search(case.match.printed),
    "started_engine_before": _started_engine_before,
    "shared_by_own_processes": lambda case: case.pressure and case.pressure.has_own_processes,
    "others_have_left": lambda case: case.pressure and case.pressure.others_have_left,
    "holders_are_unseen": _holders_are_unseen,
    "lacks_driver": _lacks_driver,
    "several_gpus": lambda case: len(case.facts.state.gpus) > 1,
    "has_spare_gpu": _has_spare_gpu,
    "old_card": lambda case: case.capability and case.capability < _TURING,
    "before_ampere": lambda case: case.is_before_ampere,
    "new_card": lambda case: (case.capability or 0) >= _BLACKWELL,
    "lacks_ram": lambda case: case.facts.lacks_ram,
    "jax_share_is_set": lambda case: _JAX_SHARE in case.facts.environment,
    "on_wsl": _on_wsl,
    "on_windows": _on_windows,
    "wddm": lambda case: _on_wsl(case) or _on_windows(case),
    "lacks_expandable_segments": _lacks_expandable_segments,
}

#: Each gives ``None`` where it is unknown.
VALUES: dict[str, Callable[[Case], object]] = {
    "requested": lambda case: _size(case.figures.requested),
    "unused": lambda case: _size(case.figures.unused),
    "pieces": lambda case: _requested(case) // _total(case) + 1 if _total(case) else None,
    "fitting_percent": _fitting_percent,
    "free_share": _free_share,
    "half_of_weights": lambda case: _size(_use(case, "weights") // 2),
    "most_of_optimizer": lambda case: _size(_use(case, "optimizer") * 3 // 4),
    "graph_keeper": lambda case: (keeper := _graph_keeper(case)) and keeper.name,
    "graph_size": lambda case: (keeper := _graph_keeper(case)) and _size(keeper.graph_bytes),
    "checkpoint": lambda case: _large_variable(case, ("dict", "OrderedDict")),
    "engine": _engine,
    "small_jax_share": _small_jax_share,
    "large_shm": _large_shm,
    "kernel_size": _kernel_size,
    "ignored_variable": lambda case: case.facts.ignored_variable,
    "visible_gpus": _count_of_gpus,
    "capability": lambda case: case.capability,
    "architecture": lambda case: case.capability and round(10 * case.capability),
    "least_cuda": lambda case: first_cuda_for(case.capability),
    "half": lambda case: (
        "torch.float16" if case.is_before_ampere or not case.capability else "torch.bfloat16"
    ),
    "driver_cuda": lambda case: case.facts.state.cuda_version,
    "library_path": lambda case: "PATH" if _on_windows(case) else "LD_LIBRARY_PATH",
}
