import collections
import gc
import json
import os
import sys
import time

import pytest
import torch

import convengine.api
from convengine.cli import main
from convengine.ir.tensor import DType
from convengine.runtimes.cpu.graph import native_steps
from convengine.runtimes.cpu.runtime import CpuRuntime
from convengine.runtimes.cuda.runtime import CudaRuntime
from convengine.torch import casting
from convengine.torch.training import kernels, norms, pooling
from convengine_simd import builds
from tests.emulator import EmulatedRuntime


def pytest_addoption(parser):
    parser.addoption("--seeds", type=int, default=1, help="how many seeds each property test gets")
    parser.addoption("--long", action="store_true", help="run the slowest tests too")
    parser.addoption("--huge", action="store_true", help="run the tests that need 20 GiB of memory")
    parser.addoption("--avx2", action="store_true", help="hold both CPU backends to AVX2")


def pytest_configure(config):
    if config.getoption("avx2"):
        os.environ["ONEDNN_MAX_CPU_ISA"] = "AVX2"
        usable = [name for name in builds.usable_instruction_sets() if name != "avx512"]
        builds.usable_instruction_sets = lambda: usable


def pytest_generate_tests(metafunc):
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.config.getoption("seeds")))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    counts = collections.Counter()
    for item in items:
        sampled = item.get_closest_marker("sampled")
        if sampled and not (item.get_closest_marker("gpu") or item.get_closest_marker("long")):
            if counts[item.function] % sampled.args[0]:
                item.add_marker(pytest.mark.long)
            counts[item.function] += 1
    skips = {
        "gpu": not torch.cuda.is_available() and "needs a CUDA device",
        "long": not config.getoption("long") and "takes long: run `make test-long`",
        "huge": not config.getoption("huge") and "needs 20 GiB of memory: run `make test-huge`",
    }
    for item in items:
        for marker, reason in skips.items():
            if reason and item.get_closest_marker(marker):
                item.add_marker(pytest.mark.skip(reason=reason))


def pytest_collection_finish(session):
    gc.freeze()  # Or every full collection walks all that the tests have imported, for most of a second.


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A fresh default engine and selection file, whatever the user has set."""
    for name in [name for name in os.environ if name.startswith("CONVENGINE_")]:
        monkeypatch.delenv(name)
    # Model downloads stay in the user's own cache.
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.join(cache, "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    # Tests run side by side, and must not depend on which of them were timed beside another.
    monkeypatch.setattr(CpuRuntime, "waited_s", lambda self, stream: 0.0)
    monkeypatch.setattr(CudaRuntime, "waited_s", lambda self, stream: 0.0)
    convengine.api._default.clear()
    if shortcuts := sys.modules.get("convengine.torch.shortcuts"):
        shortcuts.forget_shortcuts()  # They lead to the earlier default engine.


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    """The path of the default selection file."""
    return tmp_path / "cache" / "convengine" / "selections.db"


@pytest.fixture
def run(capsys):
    """Runs the command, and gives its output, or with the status 2 its complaint."""

    def run(*arguments, status=0):
        assert main(list(map(str, arguments))) == status
        out, err = capsys.readouterr()
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a fake kernel says so."""
    fake = Clock()
    monkeypatch.setattr(time, "perf_counter", fake)
    return fake


@pytest.fixture
def quick_torch(monkeypatch):
    """Nothing is timed, rounded to TF32 or left from another test's compiling."""
    monkeypatch.setenv("CONVENGINE_SELECTION", "heuristic")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.compiler.reset()
    torch.manual_seed(0)


@pytest.fixture
def emulated_training(monkeypatch):
    """Tensors on the CPU train as those on a GPU do, with its kernels in the emulator."""
    runtime = EmulatedRuntime()
    runtime.gpu.processors = 2
    monkeypatch.setattr(kernels, "on_gpu", lambda tensor: True)
    monkeypatch.setattr(kernels, "runtime_for", lambda device: runtime)


@pytest.fixture(autouse=True)
def new_training_kernels():
    """Those of the emulator and of the CPU's builds have the same keys."""
    for cache in (norms.kernels_for, pooling.kernels_for, kernels.reducer, casting._caster):
        cache.cache_clear()


GPUS = pytest.param("emulator", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)


@pytest.fixture(params=[*native_steps.builds(DType.FLOAT32), *GPUS])
def training_device(request, monkeypatch):
    """The device, for each build of the CPU's kernels and for a GPU's."""
    builds = native_steps.builds
    if request.param == "emulator":
        request.getfixturevalue("emulated_training")
    elif request.param != "cuda":
        monkeypatch.setattr(native_steps, "builds", lambda dtype: {"": builds(dtype)[request.param]})
    return "cuda" if request.param == "cuda" else "cpu"


@pytest.fixture(params=GPUS)
def training_gpu(request):
    """The device of tensors that train with a GPU's kernels."""
    if request.param == "emulator":
        request.getfixturevalue("emulated_training")
    return request.param.replace("emulator", "cpu")
