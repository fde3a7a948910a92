"""The CPU backend on oneDNN's convolution and deconvolution primitives."""

from convengine.backend import Backend, hookimpl
from convengine_onednn.backend import OneDnnBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    return [OneDnnBackend()]
