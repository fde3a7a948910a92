"""The CPU backend of our own kernels, which are in C, in the folder `kernels`."""

from convengine.backend import Backend, hookimpl
from convengine_simd.backend import SimdBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    """The plugin hook, which registers the `simd` backend."""
    return [SimdBackend()]
