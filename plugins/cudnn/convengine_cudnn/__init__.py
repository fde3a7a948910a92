"""The GPU backend on cuDNN 9's graph API."""

from convengine.backend import Backend, hookimpl
from convengine_cudnn.backend import CudnnBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    """The plugin hook, which registers the `cudnn` backend."""
    return [CudnnBackend()]
