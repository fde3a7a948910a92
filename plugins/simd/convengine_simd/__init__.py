"""The CPU backend of our own kernels, which are in C, in ../kernels."""

from convengine.backend import Backend, hookimpl
from convengine_simd.backend import SimdBackend


@hookimpl
def convengine_backends() -> list[Backend]:
    return [SimdBackend()]
