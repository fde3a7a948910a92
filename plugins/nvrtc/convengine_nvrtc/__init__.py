"""The GPU backend of our own kernels, which NVRTC compiles for one shape or for a family of them."""

from convengine.backend import Backend, hookimpl
from convengine_nvrtc.backend import NvrtcBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    """The plugin hook, which registers the `nvrtc` backend."""
    return [NvrtcBackend()]
