"""The same few cells in each framework."""

from dataclasses import dataclass

from jupyter_gpu_guard.units import MIB

WEIGHTS_BYTES = 64 * MIB

_ON_HOST = "import numpy; host = numpy.random.default_rng(0).random((4096, 4096), 'float32')"
# Without a GPU there are no device files, and JAX would not try the driver.
_FIND_THE_SIMULATOR = """
import os
if "GPU_GUARD_SIMULATOR" in os.environ:
    os.environ["JAX_SKIP_CUDA_CONSTRAINTS_CHECK"] = "1"
    import jax._src.hardware_utils as hardware
    hardware.has_visible_nvidia_gpu = lambda: True"""


@dataclass(frozen=True)
class Framework:
    module: str
    imports: str
    #: An expression for ``host`` on the GPU.
    upload: str
    #: An expression for a new array of ``{size}`` bytes.
    allocate: str
    #: Its out-of-memory error.
    error: str
    #: An expression for ``{array}`` as a NumPy array.
    download: str = "numpy.asarray({array})"
    gives_memory_back: bool = True
    can_be_simulated: bool = True

    @property
    def load(self):
        return f"{_ON_HOST}\n{self.imports}\nweights = {self.upload}"

    def print_digest(self, *, computes):
        """The simulator keeps data and computes nothing, so there the weights are all to check."""
        array = "(weights @ weights[:, :64])" if computes else "weights"
        content = f"{self.download.format(array=array)}.tobytes()"
        intact = f"assert ({self.download.format(array='weights')} == host).all()"
        return f"{intact}\nimport hashlib; print(hashlib.sha256({content}).hexdigest())"


PYTORCH = Framework(
    "torch",
    "import torch",
    "torch.from_numpy(host).cuda()",
    "torch.empty({size}, dtype=torch.uint8, device='cuda')",
    "OutOfMemoryError: CUDA out of memory",
    "{array}.cpu().numpy()",
)
TENSORFLOW = Framework(
    "tensorflow",
    "import tensorflow as tf",
    "tf.identity(host)",
    "tf.zeros([{size} // 4])",
    "ResourceExhaustedError",
    gives_memory_back=False,
)
FRAMEWORKS = [
    PYTORCH,
    TENSORFLOW,
    Framework(
        "jax",
        f"{_FIND_THE_SIMULATOR}\nimport jax",
        "jax.device_put(host).block_until_ready()",
        "jax.device_put(numpy.zeros({size}, 'uint8')).block_until_ready()",
        "RESOURCE_EXHAUSTED",
        gives_memory_back=False,
    ),
    Framework(
        "cupy",
        "import cupy",
        "cupy.asarray(host)",
        "cupy.empty({size}, dtype='uint8')",
        "OutOfMemoryError",
        "{array}.get()",
        can_be_simulated=False,
    ),
]
