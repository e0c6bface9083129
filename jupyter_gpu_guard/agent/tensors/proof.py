"""A round trip of a scratch tensor, before anything of the user's is moved."""

from __future__ import annotations

import ctypes
import os
from typing import Any

from ..frameworks.pytorch import PyTorch
from ..protocol import RefusedError
from .mover import Mover

_BYTES = 4096


def prove(pytorch: PyTorch, ordinal: int) -> None:
    torch, content = pytorch.module, os.urandom(_BYTES)
    mover = Mover(pytorch)
    try:
        with mover.unobserved(), torch.inference_mode(False):
            on_host = torch.frombuffer(bytearray(content), dtype=torch.float32)
            leaf = on_host.to(f"cuda:{ordinal}").requires_grad_()
            with torch.enable_grad():
                view = leaf[1:]
            before = _facts(torch, leaf, view)
            mover.move_out(lambda: [leaf, view])
            works = leaf.device.type == "cpu" and _bytes_of(leaf) == content
            mover.move_back(lambda: [leaf, view])
            works = (
                works and _facts(torch, leaf, view) == before and _bytes_of(leaf.cpu()) == content
            )
    except RefusedError:
        raise
    except Exception as error:
        raise RefusedError("unsafe", f"A test tensor could not be moved: {error}") from None
    if not works:
        raise RefusedError("unsafe", f"A test tensor did not survive PyTorch {torch.__version__}.")


def _facts(torch: Any, leaf: Any, view: Any) -> object:
    shared = view.untyped_storage()._cdata == leaf.untyped_storage()._cdata
    place = str(leaf.device), str(view.device), view.storage_offset(), view.size()
    # A graph that was made before must still lead to the leaf.
    with torch.enable_grad():
        earlier, later = (t.grad_fn and t.grad_fn.next_functions[0][0] for t in (view, leaf[1:]))
    return shared, place, leaf.requires_grad, leaf._version, earlier is later


def _bytes_of(tensor: Any) -> bytes:
    return ctypes.string_at(tensor.untyped_storage().data_ptr(), _BYTES)
