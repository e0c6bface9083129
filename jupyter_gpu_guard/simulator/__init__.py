"""A stand-in NVIDIA driver for the demo and the tests. Linux only."""

from .build import SimulatorError
from .control import CONTEXT_BYTES, FAULTS, KEPT_BACK_BYTES, KERNELS_BYTES, Simulator

__all__ = [
    "CONTEXT_BYTES",
    "FAULTS",
    "KEPT_BACK_BYTES",
    "KERNELS_BYTES",
    "Simulator",
    "SimulatorError",
]
