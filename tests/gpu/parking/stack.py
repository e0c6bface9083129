"""The libraries that notebooks usually load, for tests and benchmarks."""

#: By default Transformers would download kernels.
IMPORTS = """
import os; os.environ.update(HF_HUB_OFFLINE="1", USE_HUB_KERNELS="0")
import torch, torchaudio, torchvision, triton, xformers.ops
import accelerate, bitsandbytes as bnb, diffusers, lightning, peft, safetensors.torch, transformers
import diffusers.hooks
import cupy, jax, numba.cuda, onnxruntime.datasets"""

#: The real CuPy's runtime does not start on the simulator, so the agent cannot ask for its pool.
WITHOUT_CUPYS_POOL = "import sys; del sys.modules['_gpu_guard_agent.imports'].MODULES['cupy']"

#: By the name in the reviewed list, the distribution whose pinned version is the one that was read.
READ = {
    "PyTorch": "torch",
    "ONNX Runtime": "onnxruntime",
    "CuPy": "cupy-cuda13x",
    **{name: name.lower() for name in ("Transformers", "Accelerate", "PEFT", "Diffusers", "JAX")},
    **{name: name.lower() for name in ("Lightning", "Triton", "xFormers", "Numba", "TensorFlow")},
    **{name: name for name in ("torchvision", "torchaudio", "bitsandbytes", "safetensors")},
    "huggingface_hub": "huggingface-hub",
}
