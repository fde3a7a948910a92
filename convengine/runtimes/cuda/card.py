"""What a GPU is, and whether it can be used. Nothing here opens a context on it."""

from __future__ import annotations

from cuda import bindings

from convengine.errors import UnavailableError
from convengine.runtimes.cuda import compiler
from convengine.runtimes.cuda.driver import attribute, check, cu, initialize
from convengine.runtimes.cuda.libraries import FIRST_DRIVERS, cudnn_wheels
from convengine.runtimes.cuda.programs import Programs

_MIN_CAPABILITY = 75


class Card:
    """The identity of one GPU: its model, its UUID and its `Gpu`.

    Making it raises UnavailableError, saying what is needed, if the engine cannot use the GPU.
    """

    def __init__(self, index: int) -> None:
        self.index = index
        self.handle = initialize(index)
        self.gpu = gpu = Programs(self.handle)
        name = check(cu.cuDeviceGetName(256, self.handle)).partition(b"\0")[0].decode()
        self.model = f"{name}, sm_{gpu.capability}, {gpu.processors} SMs"
        if lack := self._lack():
            raise UnavailableError(f"cuda:{index} ({self.model}) cannot be used: {lack}")
        self.unit = "gpu-" + bytes(check(cu.cuDeviceGetUuid(self.handle)).bytes).hex()

    def _lack(self) -> str:
        gpu = self.gpu
        if gpu.capability < _MIN_CAPABILITY:
            return f"it takes compute capability {_MIN_CAPABILITY / 10} (Turing) or later"
        needed = max(compiler.version()[0], int(bindings.__version__.partition(".")[0]))
        if gpu.driver[0] < needed:
            # The libraries of CUDA 12 would overwrite a framework's cuDNN for CUDA 13.
            may_step_back = gpu.driver[0] == 12 and 13 not in cudnn_wheels()
            return (
                f"its driver is for CUDA {gpu.driver[0]}.{gpu.driver[1]}, and {gpu.compiler} with "
                f"cuda-bindings {bindings.__version__} takes one for CUDA {needed} "
                f"({FIRST_DRIVERS.get(needed)} or newer). Update the driver"
                + (', or pip install ".[cuda12]" in a clone of convengine' if may_step_back else "")
            )
        if gpu.capability not in compiler.capabilities():
            return f"{gpu.compiler} does not compile for it; it takes a newer NVRTC"
        if not attribute(self.handle, "MEMORY_POOLS_SUPPORTED"):
            return "it has no memory pools, as some virtual GPUs do not; it takes stream-ordered allocation"
        return ""
