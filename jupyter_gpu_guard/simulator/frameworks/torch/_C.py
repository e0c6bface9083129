"""Stand-in: these tensors have no modes to turn off, no graphs, and no borrowers."""

from contextlib import nullcontext
from types import SimpleNamespace

from ._storage import Memory, device

DisableTorchFunction = _DisableTorchDispatch = nullcontext
_nn = SimpleNamespace(_parse_to=lambda place: [device(place)])


def _storage_Use_Count(number: int) -> int:
    return len(Memory.living[number].tensors) + 1


def _has_Standard_Deleter(number: int) -> bool:
    return True


def _cuda_clearCublasWorkspaces() -> None:
    """There are none."""
