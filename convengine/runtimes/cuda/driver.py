"""The CUDA driver's statuses, as exceptions."""

from typing import Any

from cuda.bindings import driver as cu

from convengine.errors import DeviceError, OutOfMemoryError, UnavailableError
from convengine.runtimes.cuda import INSTALL_HINT

__all__ = ["attribute", "check", "cu", "device_of", "initialize"]


def check(outcome: tuple[Any, ...]) -> Any:
    """Unpacks what cuda-bindings returns, a status and then at most one value."""
    status = outcome[0]
    if not status:
        return outcome[-1]
    if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError("the GPU is out of memory")
    if status == cu.CUresult.CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError("CUDA is not initialized. After a fork it cannot be: use the 'spawn' method")
    raise DeviceError(f"the CUDA driver reports {status.name}")


def initialize(index: int) -> Any:
    """The driver's handle of device `index`."""
    try:
        check(cu.cuInit(0))
        count = check(cu.cuDeviceGetCount())
    except RuntimeError as error:  # Also what the bindings raise when they find no driver.
        raise UnavailableError(
            f"no NVIDIA driver with a GPU was found ({str(error).splitlines()[0]}). It takes a GPU and "
            f"a driver for CUDA 13 (580 or newer); then {INSTALL_HINT}"
        ) from error
    if index >= count:
        raise UnavailableError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
    return check(cu.cuDeviceGet(index))


def attribute(handle: Any, name: str) -> int:
    code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(code, handle)))


def device_of(address: int) -> int:
    """The index of the GPU that holds `address`. An empty array's, 0, counts as on the first."""
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(ordinal, address))) if address else 0
