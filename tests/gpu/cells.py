"""The same few cells in each framework."""

from dataclasses import dataclass

from jupyter_gpu_guard.units import GIB

LIVE_BYTES = GIB // 4
SCRATCH_BYTES = GIB


@dataclass(frozen=True)
class Framework:
    module: str
    #: Puts ``LIVE_BYTES`` of random numbers on the GPU, as ``weights``.
    load: str
    #: An expression for a new array of ``{size}`` bytes.
    allocate: str
    #: An expression that computes on the GPU from all of ``weights``, and gives host bytes.
    compute: str
    gives_memory_back: bool = True

    @property
    def print_digest(self):
        return f"import hashlib; print(hashlib.sha256({self.compute}).hexdigest())"


FRAMEWORKS = [
    Framework(
        "torch",
        "import torch; weights = torch.rand(8192, 8192, device='cuda')",
        "torch.zeros({size}, dtype=torch.uint8, device='cuda')",
        "(weights @ weights[:, :64]).cpu().numpy().tobytes()",
    ),
    Framework(
        "cupy",
        "import cupy; weights = cupy.random.rand(8192, 8192, dtype='float32')",
        "cupy.zeros({size}, dtype='uint8')",
        "(weights @ weights[:, :64]).get().tobytes()",
    ),
    Framework(
        "jax",
        "import jax; weights = jax.random.uniform(jax.random.key(0), (8192, 8192))",
        "jax.numpy.zeros({size}, dtype='uint8').block_until_ready()",
        "jax.device_get(weights @ weights[:, :64]).tobytes()",
        gives_memory_back=False,
    ),
]
