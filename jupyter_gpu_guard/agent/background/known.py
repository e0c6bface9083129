"""The background code that is known to leave tensors alone. A module stands for its parts too."""

from __future__ import annotations

from functools import partial
from types import BuiltinFunctionType, FrameType, FunctionType, MethodType
from typing import Iterable, NamedTuple

#: With what each does in the background.
_HARMLESS = {
    __name__.partition(".")[0]: "this agent",
    "ipykernel": "the kernel's sockets; the user's messages go through the gate",
    "IPython.core.history": "writes the history file",
    "zmq": "frees sent messages and polls sockets",
    "tornado.platform.asyncio": "polls sockets for a loop on Windows",
    "debugpy": "the debugger; its requests go through the gate",
    "pydevd": "the same",
    "_pydevd_bundle": "the same",
    "_pydev_bundle": "the same",
    "tqdm": "redraws bars from their counts",
    "wandb": "passes on what was turned into messages when it was logged",
    "sentry_sdk": "sends error reports, as for older versions of wandb",
    "opentelemetry.sdk": "exports wandb's telemetry",
    "tensorboard.summary.writer": "writes serialized events",
    "tensorboardX.event_file_writer": "writes serialized events",
    "huggingface_hub.utils._telemetry": "sends usage counts",
    "transformers.safetensors_conversion": "asks the Hub to convert a checkpoint",
    "torch.utils.data._utils.pin_memory": "pins the CPU batches of a DataLoader",
    "torch._inductor.compile_worker": "waits for the compiler's processes",
    "aiohttp.client_proto": "an HTTP client's idle connection, as fsspec keeps",
    "aiohttp.helpers": "closes those connections",
}
#: These are parts of the above, but run the user's functions.
_EXCEPT = ("wandb.agents", "wandb.wandb_agent", "tqdm.contrib", "tqdm.asyncio")
_LONGEST_NAME = 80


class Code(NamedTuple):
    """A function, or the class of an object that is called."""

    module: str
    name: str

    @classmethod
    def of_frame(cls, frame: FrameType) -> Code:
        return cls(str(frame.f_globals.get("__name__")), frame.f_code.co_name)

    @classmethod
    def of_callable(cls, function: object) -> Code:
        function = unwrapped(function)
        if type(function) is MethodType:
            function = function.__func__
        if type(function) is FunctionType:
            # Not its ``__module__``, which a decorator copies from the function that it wraps.
            return cls(str(function.__globals__.get("__name__")), function.__code__.co_name)
        if type(function) is BuiltinFunctionType:
            return cls(function.__module__ or "builtins", function.__qualname__)
        return cls(type(function).__module__, type(function).__name__)

    @property
    def is_harmless(self) -> bool:
        return self.is_in(_HARMLESS) and not self.is_in(_EXCEPT)

    def is_in(self, modules: Iterable[str]) -> bool:
        return any(f"{self.module}.".startswith(f"{module}.") for module in modules)

    def __str__(self) -> str:
        is_plain = self.module in ("__main__", "builtins")
        return (self.name if is_plain else f"{self.module}.{self.name}")[:_LONGEST_NAME]


def unwrapped(function: object) -> object:
    """Return the function inside any number of ``partial`` objects."""
    while type(function) is partial:
        function = function.func
    return function
