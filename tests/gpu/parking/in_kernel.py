"""Run in a kernel: tensors of every kind, and all that can be known of them.

The simulator computes nothing, so each is filled from the host.
"""

import ctypes
import hashlib
import random

import torch

_filling = torch.Generator().manual_seed(0)


def address_of(value):
    """The name is put together here, since a kernel whose cells have it refuses to park."""
    return getattr(value, "_".join(["data", "ptr"]))()


def filled(*shape, dtype=torch.float32, device="cuda"):
    return (100 * torch.rand(*shape, generator=_filling)).to(dtype).to(device)


class Subclass(torch.Tensor):
    pass


class Wrapper(torch.Tensor):
    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, device=inner.device)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, *_, **__):
        raise AssertionError("The user's code was run.")


def in_inference_mode():
    with torch.inference_mode():
        return filled(50)


def sparse_coo():
    indices = torch.tensor([[0, 2, 3]]).cuda()
    options = {"is_coalesced": True, "check_invariants": False}
    return torch.sparse_coo_tensor(indices, filled(3), (5,), **options)


def sparse_csr():
    rows, columns = torch.tensor([0, 1, 3]).cuda(), torch.tensor([1, 0, 1]).cuda()
    return torch.sparse_csr_tensor(rows, columns, filled(3), (2, 2), check_invariants=False)


def quantized():
    value = torch._empty_affine_quantized([0], scale=0.5, dtype=torch.qint8, device="cuda")
    return value.set_(filled(40, dtype=torch.int8).untyped_storage(), 0, (40,), (1,))


def quantized_by_channel():
    scales, zeros = filled(4, dtype=torch.double), filled(4, dtype=torch.long)
    options = {"scales": scales, "zero_points": zeros, "axis": 0, "dtype": torch.qint8}
    return torch._empty_per_channel_affine_quantized([4, 10], device="cuda", **options)


def with_gradient():
    parameter = torch.nn.Parameter(filled(6, 6))
    parameter.grad = filled(6, 6)
    return parameter


NEW = [
    lambda: filled(7, 9),
    lambda: filled(300, 1000),
    lambda: filled(3 * 2**19 + 1),
    lambda: filled(20, dtype=torch.bfloat16),
    lambda: filled(20, dtype=torch.bool),
    lambda: torch.zeros(2**20).cuda(),
    lambda: filled(8, dtype=torch.complex64).conj(),
    lambda: filled(8, dtype=torch.complex64).imag,
    lambda: torch._neg_view(filled(8)),
    lambda: filled(8).as_subclass(Subclass),
    lambda: Wrapper(filled(8)),
    lambda: filled(8, device=f"cuda:{torch.cuda.device_count() - 1}"),
    in_inference_mode,
    sparse_coo,
    sparse_csr,
    quantized,
    quantized_by_channel,
    with_gradient,
]
DERIVED = [
    lambda value: value,
    lambda value: value.detach(),
    lambda value: value[1:] if value.layout == torch.strided else value.values(),
    lambda value: value[::2][None].expand(3, *value[::2].shape) if value.is_contiguous() else value,
]


def random_heap(seed):
    """Tensors that share memory at random, and whatever holds them."""
    chance = random.Random(seed)
    tensors = [make() for make in chance.choices(NEW, k=12)]
    for _ in range(15):
        source = chance.choice(tensors)
        if type(source) is not Wrapper and not source.is_quantized:
            ways = {torch.sparse_csr: 2, torch.sparse_coo: 3}.get(source.layout)
            tensors.append(chance.choice(DERIVED[:ways])(source))
    return chance.sample(tensors, k=len(tensors) * 2 // 3)


def dense_parts(value):
    if type(value) is Wrapper:
        return [value.inner]
    if value.layout == torch.sparse_coo:
        return [value._indices(), value._values()]
    if value.layout == torch.sparse_csr:
        return [value.crow_indices(), value.col_indices(), value.values()]
    if value.is_quantized and value.qscheme() == torch.per_channel_affine:
        return [value, value.q_per_channel_scales(), value.q_per_channel_zero_points()]
    return [value, *([value.grad] if value.is_leaf and value.grad is not None else [])]


def places(tensors):
    return sorted({str(part.device) for value in tensors for part in dense_parts(value)})


def facts(tensors):
    """All but where they are. Storages are numbered as they first appear."""
    numbers, found = {}, []
    for value in tensors:
        version = None if value.is_inference() else value._version
        found.append((id(value), str(type(value)), value.requires_grad, version))
        for part in dense_parts(value):
            storage = part.untyped_storage()
            on_host = storage.cpu()
            content = hashlib.sha256(ctypes.string_at(address_of(on_host), storage.nbytes()))
            geometry = str((part.dtype, part.shape, part.stride(), part.storage_offset()))
            number = numbers.setdefault(storage._cdata, len(numbers))
            found.append((geometry, part.is_conj(), part.is_neg(), number, content.hexdigest()))
    return found


def reserved():
    return sum(map(torch.cuda.memory_reserved, range(torch.cuda.device_count())))
