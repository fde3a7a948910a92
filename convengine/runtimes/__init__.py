"""One Runtime for each device, made on first use."""

from convengine.plugin_api.gpu import Gpu
from convengine.runtimes.base import Elementwise, Fourier, FrameSum, Limit, Runtime, SpectralProduct
from convengine.runtimes.cpu.runtime import cpu_runtime, thread_count
from convengine.runtimes.cuda import cuda_card, cuda_runtime, gpu_names

__all__ = [
    "Elementwise",
    "Fourier",
    "FrameSum",
    "Limit",
    "Runtime",
    "SpectralProduct",
    "device_model",
    "gpu_for",
    "gpu_names",
    "runtime_for",
    "thread_count",
]


def runtime_for(device: str) -> Runtime:
    """Raises UnavailableError if there is no such device. A CPU's runtime holds today's thread count."""
    if device == "cpu":
        return cpu_runtime(thread_count())
    return cuda_runtime(int(device.removeprefix("cuda:")))


def gpu_for(device: str) -> Gpu:
    """Raises UnavailableError, saying what is missing, if `device` cannot be used."""
    return cuda_card(int(device.removeprefix("cuda:"))).gpu


def device_model(device: str) -> str:
    """What `device` is. Raises UnavailableError, saying what is missing, if it cannot be used."""
    return (
        runtime_for(device).model if device == "cpu" else cuda_card(int(device.removeprefix("cuda:"))).model
    )
