"""Runs our CUDA source on the host, so that machines without a GPU check its indexing and arithmetic.

A misaligned vector or an index outside an array kills the process. Only a GPU shows timing and races.
"""

import atexit
import ctypes
import functools
import subprocess
import tempfile
from importlib import resources
from pathlib import Path

import convengine.runtimes
from convengine.planning.profiler import DeviceContext, Profiler
from convengine.plugin_api.gpu import Function, Launcher
from convengine.runtimes import Copy, Fourier, SpectralProduct
from convengine.runtimes.cpu.runtime import CpuRuntime
from convengine.runtimes.cuda import group_norm, own_steps

HERE = Path(__file__).parent
FLAGS = "-std=c++17 -O0 -w -shared -fPIC -fno-gnu-unique"
FLAGS += " -fsanitize=alignment,bounds -fsanitize-undefined-trap-on-error"


@functools.cache
def _precompiled():
    """A folder with cuda.h compiled, which takes longer than most kernels do."""
    folder = tempfile.TemporaryDirectory()
    atexit.register(folder.cleanup)
    command = ["g++", *FLAGS.split(), "-x", "c++-header", HERE / "cuda.h", "-o", f"{folder.name}/cuda.h.gch"]
    subprocess.run(command, check=True)
    return folder.name


@functools.cache
def _library(source):
    folders = (
        _precompiled(),
        HERE,
        resources.files("convengine.runtimes.cuda"),
        resources.files(source.package),
    )
    text = f"#include <cuda.h>\n#include <{source.file}>\nDEFINE_LAUNCH\n"
    with tempfile.TemporaryDirectory() as folder:
        options = [*(f"-I{each}" for each in folders), *(f"-D{define}" for define in source.defines)]
        command = ["g++", *FLAGS.split(), *options, "-x", "c++", "-", "-o", f"{folder}/kernel.so"]
        subprocess.run(command, input=text, text=True, check=True)
        return ctypes.CDLL(f"{folder}/kernel.so")


class EmulatedGpu:
    """A Gpu that compiles kernels with g++, and runs them on the host."""

    compiler = "g++"
    capability = 90
    shared_bytes = 227 * 2**10

    def __init__(self, processors=3):
        self.processors = processors

    def load(self, source, name, threads, shared_bytes=0, rivals=()):
        library = _library(source)
        return Function(self.processors, functools.partial(_Launcher, library, name, threads, shared_bytes))


class _Launcher(Launcher):
    """Runs one emulated kernel over its grid."""

    def __init__(self, library, name, threads, shared_bytes, blocks, cluster=1):
        self._launch = functools.partial(
            library.launch, getattr(library, name), blocks, threads, shared_bytes, cluster
        )

    def __call__(self, parameter, stream):
        assert self._launch(parameter, len(parameter)) & 1


class EmulatedRuntime(CpuRuntime):
    """A runtime on host memory that uses the GPU's own kernels for its steps."""

    def __init__(self):
        super().__init__(1)
        self.gpu = EmulatedGpu(processors=24)

    def allocate(self, nbytes, stream, private=False):
        owner, address = super().allocate(nbytes + 256, stream)
        return owner, -(-address // 256) * 256

    def build(self, step):
        is_foreign = isinstance(step, Copy | Fourier | SpectralProduct)
        return super().build(step) if is_foreign else own_steps.build(self, self.gpu, step)

    def fuses(self, norm):
        return group_norm.prepare(self.gpu, norm) is not None

    def workspace_bytes(self, step):
        return own_steps.workspace_bytes(self.gpu, step)


@functools.cache
def _card():
    runtime = EmulatedRuntime()
    runtime.device, runtime.model = "cuda:0", "the emulator"
    return runtime


def install(monkeypatch):
    """Has the emulator stand for the device cuda:0, on our own arrays."""
    monkeypatch.setattr(convengine.runtimes, "cuda_runtime", lambda index: _card())
    monkeypatch.setattr(convengine.runtimes, "cuda_card", lambda index: _card())


def verify(kernel, problem, precision):
    """Checks every element of a kernel's result, between guard bands, and returns the error.

    `problem` must be on a GPU device, so that the GPU's alignments apply.
    """
    runtime = EmulatedRuntime()
    context = DeviceContext(runtime, lambda nbytes: runtime.allocate(nbytes, 0), 0)
    return Profiler(problem, context, precision, exhaustive=True).verify(kernel).error
