"""The CUDA driver's statuses, as exceptions."""

from typing import Any

from cuda.bindings import driver as cu

from convengine.errors import DeviceError, OutOfMemoryError, UnavailableError
from convengine.runtimes.cuda.libraries import BINDINGS_HINT

__all__ = ["attribute", "check", "count_devices", "cu", "device_of", "initialize"]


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


def count_devices() -> int:
    """Initializes the driver and counts its GPUs. Raises UnavailableError if that fails."""
    try:
        check(cu.cuInit(0))
        return int(check(cu.cuDeviceGetCount()))
    except RuntimeError as error:  # Also what the bindings raise when they find no driver.
        raise UnavailableError(
            f"no NVIDIA driver with a GPU was found ({str(error).splitlines()[0]}). It takes a GPU and a "
            f"driver for CUDA 12 (525 or newer) or 13 (580 or newer); then {BINDINGS_HINT}"
        ) from error


def initialize(index: int) -> Any:
    """Initializes the driver, and returns its handle of device `index`."""
    if index >= (count := count_devices()):
        raise UnavailableError(f"there is no cuda:{index}; this machine has {count} GPU(s)")
    return check(cu.cuDeviceGet(index))


def attribute(handle: Any, name: str) -> int:
    """The value of a device's `CU_DEVICE_ATTRIBUTE_<name>`."""
    code = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(cu.cuDeviceGetAttribute(code, handle)))


def device_of(address: int) -> int:
    """The index of the GPU that holds `address`. An empty array's, 0, counts as on the current one."""
    count_devices()  # The driver may not be initialized yet.
    if not address:
        status, handle = cu.cuCtxGetDevice()
        return 0 if status else int(handle)
    ordinal = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL
    return int(check(cu.cuPointerGetAttribute(ordinal, address)))
