"""Tells how far an import has gone in using a GPU, without going any further."""

from __future__ import annotations

import ctypes
import os
import sys

# The driver reads these once, when it is initialised.
READ_BY_DRIVER = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER", "CUDA_MODULE_LOADING")
NVIDIA_DEVICES = "/dev/nvidia"
OTHER_DEVICES = ("/dev/kfd", "/dev/dri")
# The driver keeps these open to talk to its own threads.
DRIVER_FILES = (NVIDIA_DEVICES, "anon_inode:", "pipe:", "socket:")


def contexts() -> int | None:
    """On how many GPUs this process has a CUDA context, or None if it has not initialised the driver."""
    count, flags, is_active = ctypes.c_int(), ctypes.c_uint(), ctypes.c_int()
    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(count)) != 0:
            return None
        state = driver.cuDevicePrimaryCtxGetState
    except (OSError, AttributeError):
        return None
    # A GPU that cannot be asked is taken to have one.
    return sum(
        state(device, ctypes.byref(flags), ctypes.byref(is_active)) != 0 or is_active.value != 0
        for device in range(count.value)
    )


def is_used_by_torch() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and bool(cuda.is_initialized())
