"""The CPU backend on oneDNN's convolution and deconvolution primitives."""

from convengine.backend import Backend, hookimpl
from convengine_onednn.backend import OneDnnBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    """The plugin hook, which registers the `onednn` backend."""
    return [OneDnnBackend()]
