"""One Runtime for each device, made on first use."""

from convengine.plugin_api.gpu import Gpu
from convengine.runtimes.base import Runtime
from convengine.runtimes.cpu.runtime import cpu_runtime, thread_count
from convengine.runtimes.cuda import cuda_card, cuda_runtime, gpu_names
from convengine.runtimes.steps import Copy, Elementwise, Fourier, FrameSum, Limit, SpectralProduct, Step

__all__ = [
    "Copy",
    "Elementwise",
    "Fourier",
    "FrameSum",
    "Limit",
    "Runtime",
    "SpectralProduct",
    "Step",
    "device_model",
    "gpu_for",
    "gpu_names",
    "runtime_for",
    "thread_count",
]


def runtime_for(device: str) -> Runtime:
    """The device's runtime, or UnavailableError. A CPU's is the one for the calling thread's thread count."""
    if device == "cpu":
        return cpu_runtime(thread_count())
    return cuda_runtime(int(device.removeprefix("cuda:")))


def gpu_for(device: str) -> Gpu:
    """The Gpu of `device`. Raises UnavailableError, saying what is missing, if it cannot be used."""
    return cuda_card(int(device.removeprefix("cuda:"))).gpu


def device_model(device: str) -> str:
    """The name of the device's model, which selections are stored under.

    Raises UnavailableError, saying what is missing, if it cannot be used.
    """
    return (
        runtime_for(device).model if device == "cpu" else cuda_card(int(device.removeprefix("cuda:"))).model
    )
