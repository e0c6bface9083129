"""Asks the CUDA driver what a kernel already uses. It never loads or initialises the driver."""

from __future__ import annotations

import ctypes
import os
import sys
import uuid
from contextlib import suppress

NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"

_loaded: ctypes.CDLL | None = None


def _library() -> ctypes.CDLL | None:
    global _loaded  # Each ``CDLL`` makes classes, which are garbage for the collector.
    _loaded = _loaded or _find_library()
    return _loaded


def _find_library() -> ctypes.CDLL | None:
    if sys.platform == "win32":
        find_loaded = ctypes.WinDLL("kernel32").GetModuleHandleW
        find_loaded.restype = ctypes.c_void_p
        return ctypes.WinDLL(NAME) if find_loaded(NAME) else None
    with suppress(OSError):
        return ctypes.CDLL(NAME, mode=os.RTLD_NOLOAD)
    return None


def is_loaded() -> bool:
    return _library() is not None


def device_count() -> int:
    """Zero until the user's code has initialised the driver."""
    library = _library()
    count = ctypes.c_int()
    return 0 if library is None or library.cuDeviceGetCount(ctypes.byref(count)) else count.value


def active_devices() -> dict[int, str | None]:
    """The UUID of each device on which this process has a context, by CUDA's ordinal."""
    if (library := _library()) is None:
        return {}
    devices = {}
    for ordinal in range(device_count()):
        device, flags, active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
        library.cuDeviceGet(ctypes.byref(device), ordinal)
        library.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active))
        if active.value:
            devices[ordinal] = _uuid(library, device)
    return devices


def synchronize() -> None:
    """Wait for all that is queued on the GPUs that this process uses."""
    if (library := _library()) is None:
        return
    for ordinal in active_devices():
        device, context = ctypes.c_int(), ctypes.c_void_p()
        library.cuDeviceGet(ctypes.byref(device), ordinal)
        if not library.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
            library.cuCtxSetCurrent(context)
            library.cuCtxSynchronize()
            library.cuCtxSetCurrent(None)
            library.cuDevicePrimaryCtxRelease_v2(device)


def _uuid(library: ctypes.CDLL, device: ctypes.c_int) -> str | None:
    raw = ctypes.create_string_buffer(16)
    # Drivers older than CUDA 11.4 lack the call.
    if not hasattr(library, "cuDeviceGetUuid_v2") or library.cuDeviceGetUuid_v2(raw, device):
        return None
    return f"GPU-{uuid.UUID(bytes=raw.raw)}"
