"""The GPU backend on cuDNN 9's graph API."""

from convengine.backend import Backend, hookimpl
from convengine_cudnn.backend import CudnnBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    return [CudnnBackend()]
