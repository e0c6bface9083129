"""Chooses a GPU and a framework, and runs the checks one after another."""

from __future__ import annotations

import asyncio
import os
import platform
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from pathlib import Path
from subprocess import TimeoutExpired

from ..._version import __version__
from ...concurrency import in_thread
from ...diagnosis.doctor import Environment
from ...diagnosis.doctor.report import without_home_names
from ...driver.visible_devices import GROW_ON_DEMAND, allowed_gpus, freest, selection_environment
from ...guard import Guard
from ...model import GoneError, Gpu, RefusedError, State
from ...server.headless.host import LOG
from ...server.headless.kernels import OwnKernels
from ...settings import GpuGuardSettings
from ...units import format_bytes
from . import copy_speed
from .checks import BUDGET_BYTES, Checks
from .frameworks import FRAMEWORKS, Framework
from .kernel import started_kernel
from .report import Check, FailedError, SkippedError, summary
from .script import ScriptChecks

_CHECKS: dict[str, Callable[[Checks], Awaitable[str]]] = {
    "Sizes": Checks.sizes,
    "Release": Checks.release,
    "Park and resume": Checks.park_by_tensors,
    "Training with parks": Checks.training,
    "An allocation waits": Checks.waiting_allocation,
}
_SCRIPT_CHECKS: dict[str, Callable[[ScriptChecks], Awaitable[str]]] = {
    "A script takes turns": ScriptChecks.takes_turns,
    "The profiler in a script": ScriptChecks.profiler,
}
_BY_DRIVER = "Park with the driver"
_KERNEL_VARIABLES = {
    **GROW_ON_DEMAND,
    # With expandable segments, an allocation that is too large fills the card before it fails.
    "PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False",
    "PYTORCH_ALLOC_CONF": "expandable_segments:False",
    # Loading all of a framework's GPU code at once can take more than the whole budget.
    "CUDA_MODULE_LOADING": "LAZY",
    # cuBLAS then takes little memory, and gives the same bits each time.
    "CUBLAS_WORKSPACE_CONFIG": ":16:8",
}


class SelfTest:
    """One run. ``say`` gets each line of the report as soon as it is known."""

    def __init__(self, environment: Environment, scratch: Path, say: Callable[[str], None]) -> None:
        self.checks: list[Check] = []
        self.copy_speeds: dict[str, float] | None = None
        self.peak_bytes = 0
        self.lines: list[str] = []
        self._environment, self._scratch, self._say = environment, scratch, say
        self._source = OwnKernels()
        # The defaults, so that it takes no turns and has no idle policy, and evicts nobody.
        self._guard = Guard(self._source, GpuGuardSettings(), LOG, lambda name, data: None)
        self._guard.outside.ignore_all()

    async def run(self, *, with_driver: bool) -> None:
        """Run all of the checks, and print the report as it grows."""
        self._print(f"jupyter-gpu-guard {__version__} on {platform.system()} {platform.release()}")
        self._print(f"Environment: {self._environment.python}")
        try:
            gpu, selection = await self.choose_gpu()
            await self._in_a_kernel(gpu, selection, _CHECKS)
            await self._in_a_script(selection)
            await self._try_driver(gpu, selection, is_wanted=with_driver)
            await self._measure_copies(selection)
        except (SkippedError, FailedError) as error:
            self._end_the_rest([*_CHECKS, *_SCRIPT_CHECKS, _BY_DRIVER], error)
        finally:
            self.close()
        if self.peak_bytes:
            self._print(f"Most GPU memory seen in a kernel: {format_bytes(self.peak_bytes)}")
        self._print(summary(self.checks))

    def close(self) -> None:
        self._guard.close()

    async def _first_state(self) -> State:
        state = (await self._guard.monitor.first()).state
        if state.problem:
            ending = SkippedError if state.problem.cause == "no_driver" else FailedError
            raise ending(state.problem.summary)
        return state

    async def choose_gpu(self) -> tuple[Gpu, dict[str, str]]:
        """Return the freest GPU, and the variables that show a process only that one."""
        state = await self._first_state()
        allowed = allowed_gpus(state.gpus, os.environ)
        gpu = freest(g for g in allowed if not (g.exclusive and state.rivals_on(g, None)))
        if gpu is None:
            raise SkippedError("No GPU can be used: each is hidden, lost or in exclusive use.")
        room, wanted = state.room_on(gpu, None), 2 * BUDGET_BYTES
        self._print(
            f"GPU {gpu.index}: {gpu.name}, {format_bytes(gpu.free_bytes)} of "
            f"{format_bytes(gpu.total_bytes)} free, driver {state.driver_version}"
        )
        if room < wanted:
            raise SkippedError(f"It needs {format_bytes(wanted)} free, so as not to fill the GPU.")
        return gpu, selection_environment([gpu], state.gpus, os.environ)

    def _choose_framework(self) -> Framework:
        find, elsewhere = self._environment.find, "Name a kernel's interpreter with --python."
        if not find("ipykernel"):
            raise SkippedError(f"This environment has no ipykernel. {elsewhere}")
        if framework := next((known for known in FRAMEWORKS if find(known.module)), None):
            return framework
        raise SkippedError(f"This environment has no PyTorch, CuPy, JAX or TensorFlow. {elsewhere}")

    @asynccontextmanager
    async def checks_on(self, gpu: Gpu, selection: Mapping[str, str]) -> AsyncIterator[Checks]:
        """Start a kernel with a context on that GPU, and shut it down afterwards."""
        framework, python = self._choose_framework(), str(self._environment.executable)
        variables = {**selection, **_KERNEL_VARIABLES, "IPYTHONDIR": str(self._scratch / "ipython")}
        starting = started_kernel(self._guard, self._source, python, self._scratch, variables)
        async with starting as kernel:
            try:
                checks = Checks(kernel, framework, gpu)
                version = await checks.start()
                if not self.checks:
                    self._print(f"Framework: {framework.name} {version}")
                yield checks
            finally:
                self.peak_bytes = max(self.peak_bytes, kernel.launch.peak_bytes)

    async def _in_a_kernel(
        self,
        gpu: Gpu,
        selection: Mapping[str, str],
        wanted: Mapping[str, Callable[[Checks], Awaitable[str]]],
    ) -> None:
        """Run these checks. One that fails may leave its kernel unfit, so the next gets another."""
        async with AsyncExitStack() as kernel:
            checks: Checks | None = None
            for name, check in wanted.items():
                try:
                    checks = checks or await kernel.enter_async_context(
                        self.checks_on(gpu, selection)
                    )
                except (SkippedError, FailedError) as error:
                    self._end_the_rest(list(wanted), error)
                    return
                try:
                    self._record(Check(name, "passed", await check(checks)))
                except SkippedError as error:
                    self._record(Check(name, "skipped", str(error)))
                except (FailedError, RefusedError, GoneError) as error:
                    self._record(Check(name, "failed", str(error)))
                    await kernel.aclose()
                    checks = None

    async def _in_a_script(self, selection: Mapping[str, str]) -> None:
        python, variables = str(self._environment.executable), {**selection, **_KERNEL_VARIABLES}
        checks: ScriptChecks | None = None
        for name, check in _SCRIPT_CHECKS.items():
            try:
                checks = checks or ScriptChecks(
                    python, self._choose_framework(), os.environ | variables, self._scratch
                )
                self._record(Check(name, "passed", await check(checks)))
            except SkippedError as error:
                self._record(Check(name, "skipped", str(error)))
            except FailedError as error:
                self._record(Check(name, "failed", str(error)))

    async def _try_driver(self, gpu: Gpu, selection: Mapping[str, str], *, is_wanted: bool) -> None:
        async def check(checks: Checks) -> str:
            # The kernel has left the GPU altogether, so another process can take its place.
            return await checks.park_and_resume("driver", partial(self._copy, selection))

        if not is_wanted:
            self._record(
                Check(_BY_DRIVER, "skipped", "It is experimental. Add --driver to try it.")
            )
            return
        # The driver's own test has a context too, and so goes before the kernel.
        await self._guard.change_preferences({"allow_park": True})
        while (await self._guard.effective_preferences()).park_proof == "testing":  # noqa: ASYNC110
            await asyncio.sleep(0.1)
        await self._in_a_kernel(gpu, selection, {_BY_DRIVER: check})

    async def _copy(self, selection: Mapping[str, str]) -> dict[str, float]:
        try:
            return await in_thread(partial(copy_speed.measure, {**os.environ, **selection}))
        except (RuntimeError, TimeoutExpired) as error:
            raise SkippedError(f"Another process could not copy to the GPU. {error}") from None

    async def _measure_copies(self, selection: Mapping[str, str]) -> None:
        try:
            speeds = self.copy_speeds = await self._copy(selection)
        except SkippedError as error:
            self._print(f"Copy speeds: unknown. {error}")
        else:
            ours = f"park {speeds['park']}, resume {speeds['resume']}"
            best = f"{speeds['pinned_to_host']} and {speeds['pinned_to_gpu']}"
            self._print(f"Copy speeds in GiB/s: {ours}. From pinned memory: {best}.")

    def _end_the_rest(self, names: list[str], error: Exception) -> None:
        """Record why these checks were not reached. A fault fails only the first of them."""
        rest = [name for name in names if all(check.name != name for check in self.checks)]
        for name in rest:
            is_fault = isinstance(error, FailedError) and name == rest[0]
            self._record(Check(name, "failed" if is_fault else "skipped", str(error)))

    def _record(self, check: Check) -> None:
        self.checks.append(check)
        self._print(check.line)

    def _print(self, line: str) -> None:
        self.lines.append(without_home_names(line))
        self._say(self.lines[-1])
