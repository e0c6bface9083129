"""Finds every tensor, and counts the references to each that PyTorch's native code holds.

A tensor with more references than were found is held by something that may have its address.
"""

from __future__ import annotations

import gc
from collections import Counter
from contextlib import suppress
from itertools import compress
from typing import Any, Iterable

from ..frameworks.pytorch import PyTorch
from ..introspection import attributes_of, is_a
from ..protocol import RefusedError
from .exclusion import alone


def on_the_heap(pytorch: PyTorch) -> tuple[list[Any], list[type]]:
    """The tensors and graph nodes that Python knows, and the types of all of its objects."""
    # A thread that is building a tuple fails if anything else refers to that.
    with alone():
        objects = gc.get_objects()
        types = list(map(type, objects))
        keys = list(map(id, types))
        kinds = dict(zip(keys, types))
        wanted = {
            key
            for key, kind in kinds.items()
            if type.__subclasscheck__(pytorch.module.Tensor, kind) or pytorch.is_graph_node(kind)
        }
        found = list(compress(objects, map(wanted.__contains__, keys)))
        objects.clear()
        found = [value for value in found if _secure(pytorch.module.Tensor, value)]
    return found, list(kinds.values())


def _secure(tensor: Any, value: Any) -> bool:
    """In older versions native code may own a tensor's Python object, and free it under us."""
    if is_a(value, tensor):
        # Another thread is freeing it, and waits for the GIL. It would then be freed twice.
        if not tensor._use_count(value):
            return False
        tensor._fix_weakref(value)
    return True


def refuse_if_addresses_are_kept(torch: Any, kinds: Iterable[type]) -> None:
    of_model = torch.Tensor, torch.nn.Module, torch.optim.Optimizer
    for kind in kinds:
        if type.__subclasscheck__(torch.cuda.CUDAGraph, kind):
            raise RefusedError(
                "unsafe",
                "It has a CUDA graph, perhaps from torch.compile, which replays old addresses.",
            )
        is_theirs = str(attributes_of(kind).get("__module__")).startswith("bitsandbytes.")
        if is_theirs and any(type.__subclasscheck__(base, kind) for base in of_model):
            raise RefusedError("unsafe", "It uses bitsandbytes, which works with raw addresses.")


class Census:
    """Tensors are known by ``_cdata``, the address of their native half."""

    def __init__(self, pytorch: PyTorch, roots: list[Any]) -> None:
        """It empties ``roots``."""
        self.tensors: dict[int, Any] = {}
        #: The device for which each leaf's live ``AccumulateGrad`` node was made.
        self.accumulates_on: dict[int, Any] = {}
        #: Per-channel scales and zero points, which must be where their tensor is.
        self.quantizers: dict[int, list[int]] = {}
        self._pytorch = pytorch
        self._tensor = pytorch.module.Tensor
        self._references: Counter[int] = Counter()
        # A node's Python object is the same only for as long as it is kept.
        self._nodes: dict[int, Any] = {}
        self._pending = roots
        while roots:
            if is_a(value := roots.pop(), self._tensor):
                self._visit_tensor(value)
            elif value is not None and id(value) not in self._nodes:
                self._visit_node(value)
        for key in {key for keys in self.quantizers.values() for key in keys}:
            self._references[key] += 1

    def is_accounted_for(self, key: int) -> bool:
        """Its own Python object is one reference."""
        return bool(self._tensor._use_count(self.tensors[key]) == self._references[key] + 1)

    def _visit_tensor(self, value: Any) -> None:
        tensor = self._tensor
        if (key := tensor._cdata.__get__(value)) in self.tensors:
            return
        self.tensors[key] = value
        if (base := tensor._base.__get__(value)) is not None:
            self._refer_to(base)
            # A view such as ``conj`` or ``real`` holds its source again, to be able to undo itself.
            if self._reading(value) != self._reading(base):
                self._refer_to(base)
        with suppress(RuntimeError):  # Some views have no graph once their base has been changed.
            self._pending.append(node := tensor.grad_fn.__get__(value))
            if node is None or tensor.retains_grad.__get__(value):
                self._refer_to(tensor.grad.__get__(value))
        if tensor.is_quantized.__get__(value) and "channel" in str(tensor.qscheme(value)):
            parts = [tensor.q_per_channel_scales(value), tensor.q_per_channel_zero_points(value)]
            self.quantizers[key] = [part._cdata for part in parts]
            self._pending += parts

    def _reading(self, value: Any) -> object:
        tensor = self._tensor
        return tensor.is_complex(value), tensor.is_conj(value), tensor.is_neg(value)

    def _visit_node(self, node: Any) -> None:
        self._nodes[id(node)] = node
        if type(node) is self._pytorch.module._C._functions.AccumulateGrad:
            self.accumulates_on[self._refer_to(node.variable)] = node._input_metadata[0].device
            return
        with suppress(RuntimeError):  # A failed ``forward`` leaves one with no native half.
            self._pending += self._pytorch.next_nodes(node)
        for slot in self._pytorch.saved_slots(node):
            # What a hook has packed is held as a Python object, and is on the heap.
            if getattr(slot, "unpack_hook", True) is None:
                self._refer_to(slot.data)

    def _refer_to(self, value: Any) -> int:
        if value is None:
            return 0
        key: int = self._tensor._cdata.__get__(value)
        self._references[key] += 1
        self._pending.append(value)
        return key
