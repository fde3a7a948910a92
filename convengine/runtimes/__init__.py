"""One Runtime for each device, made on first use."""

from convengine.runtimes.base import Elementwise, Runtime
from convengine.runtimes.cpu import cpu_runtime, thread_count

__all__ = ["Elementwise", "Runtime", "device_model", "runtime_for", "thread_count"]


def runtime_for(device: str) -> Runtime:
    """Raises UnavailableError if there is no such device. A CPU's runtime holds today's thread count."""
    if device == "cpu":
        return cpu_runtime(thread_count())
    from convengine.runtimes.cuda import cuda_runtime

    return cuda_runtime(int(device.removeprefix("cuda:")))


def device_model(device: str) -> str:
    """What `device` is. Raises UnavailableError, saying what is missing, if it cannot be used."""
    return runtime_for(device).model
