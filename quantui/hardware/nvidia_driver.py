"""A script that prints what NVIDIA's driver offers, as JSON. It needs the standard library only.

It runs in a process of its own because a process that has started CUDA cannot fork safely, and a broken driver
can hang. The driver applies CUDA_VISIBLE_DEVICES and CUDA_DEVICE_ORDER itself, so the order is torch's.
"""

import ctypes
import json
import os
import uuid
from typing import Any

_CUDA, _NVML = ("nvcuda.dll", "nvml.dll") if os.name == "nt" else ("libcuda.so.1", "libnvidia-ml.so.1")
_COMPUTE_CAPABILITY = (75, 76)  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR.


def describe_driver() -> dict[str, Any]:
    """`status` is what cuInit returned, or None with no driver. `version` is 12080 for CUDA 12.8."""
    try:
        cuda = ctypes.CDLL(_CUDA)
    except OSError:
        return {"status": None, "version": 0, "devices": []}
    status, version, count = cuda.cuInit(0), ctypes.c_int(), ctypes.c_int()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    cuda.cuDeviceGetCount(ctypes.byref(count))
    devices = [_describe_device(cuda, index) for index in range(count.value)]
    return {"status": status, "version": version.value, "devices": devices}


def _describe_device(cuda: ctypes.CDLL, index: int) -> dict[str, Any]:
    device, total = ctypes.c_int(), ctypes.c_size_t()
    name, identifier = ctypes.create_string_buffer(256), ctypes.create_string_buffer(16)
    cuda.cuDeviceGet(ctypes.byref(device), index)
    cuda.cuDeviceGetName(name, len(name), device)
    cuda.cuDeviceTotalMem_v2(ctypes.byref(total), device)
    cuda.cuDeviceGetUuid_v2(identifier, device)
    free = _free_by_nvml(uuid.UUID(bytes=identifier.raw))
    if free is None:
        free = _free_by_context(cuda, device)
    return {
        "index": index,
        "name": name.value.decode(),
        "total_bytes": total.value,
        "free_bytes": free,
        "capability": [_attribute(cuda, device, part) for part in _COMPUTE_CAPABILITY],
    }


def _attribute(cuda: ctypes.CDLL, device: ctypes.c_int, attribute: int) -> int:
    value = ctypes.c_int()
    cuda.cuDeviceGetAttribute(ctypes.byref(value), attribute, device)
    return value.value


def _free_by_nvml(identifier: uuid.UUID) -> int | None:
    """The first choice, since it takes no memory from a running job. MIG slices and unified memory lack it."""
    try:
        nvml = ctypes.CDLL(_NVML)
    except OSError:
        return None
    handle, memory = ctypes.c_void_p(), (ctypes.c_ulonglong * 3)()  # total, free, used
    failed = (
        nvml.nvmlInit_v2()
        or nvml.nvmlDeviceGetHandleByUUID(f"GPU-{identifier}".encode(), ctypes.byref(handle))
        or nvml.nvmlDeviceGetMemoryInfo(handle, memory)
    )
    return None if failed else memory[1]


def _free_by_context(cuda: ctypes.CDLL, device: ctypes.c_int) -> int:
    context, free, total = ctypes.c_void_p(), ctypes.c_size_t(), ctypes.c_size_t()
    if cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), device):
        return 0  # full, or held by another process in exclusive mode
    cuda.cuCtxSetCurrent(context)
    cuda.cuMemGetInfo_v2(ctypes.byref(free), ctypes.byref(total))
    cuda.cuDevicePrimaryCtxRelease_v2(device)
    return free.value


if __name__ == "__main__":
    print(json.dumps(describe_driver()))
