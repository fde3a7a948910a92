"""What is said of GPUs, drivers and libraries that will not do, and that looking at them opens no context."""

import tomllib
from types import SimpleNamespace

import pytest
from cuda import bindings, pathfinder
from packaging.requirements import Requirement

import convengine as ce
from convengine.backend import nvidia_library
from convengine.runtimes import cuda
from convengine.runtimes.cuda import compiler, libraries
from convengine.runtimes.cuda.driver import cu
from tests.support import ROOT, engine, run_python

GOOD = {"COMPUTE_CAPABILITY_MAJOR": 9, "COMPUTE_CAPABILITY_MINOR": 0, "MEMORY_POOLS_SUPPORTED": 1}
VOLTA = GOOD | {"COMPUTE_CAPABILITY_MAJOR": 7}


@pytest.fixture
def wheels(monkeypatch):
    """The names of the installed packages."""
    names = set()
    monkeypatch.setattr(libraries, "installed_version", lambda name: "9.19" if name in names else None)
    return names


@pytest.fixture
def machine(monkeypatch, wheels):
    """A driver with the GPUs that a test lists, and libraries for one release of CUDA. It has no contexts."""
    made = SimpleNamespace(gpus=[GOOD], driver=13000, nvrtc=(13, 0), cudnn=13)

    def attribute(code, handle):
        return made.gpus[handle].get(code.name.removeprefix("CU_DEVICE_ATTRIBUTE_"), 100)

    answers = {
        "cuInit": lambda flags: None,
        "cuDeviceGetCount": lambda: len(made.gpus),
        "cuDriverGetVersion": lambda: made.driver,
        "cuDeviceGet": lambda index: index,
        "cuDeviceGetAttribute": attribute,
        "cuDeviceGetName": lambda length, handle: b"A card\0",
        "cuDeviceGetUuid": lambda handle: SimpleNamespace(bytes=bytes([handle])),
        "cuDevicePrimaryCtxRetain": lambda handle: pytest.fail(f"a context was opened on GPU {handle}"),
    }
    for name, answer in answers.items():
        monkeypatch.setattr(cu, name, lambda *arguments, answer=answer: (0, answer(*arguments)))
    for name, value in {"_cards": {}, "_runtimes": {}, "_owner_pid": None}.items():
        monkeypatch.setattr(cuda, name, value)
    monkeypatch.setattr(compiler, "version", lambda: made.nvrtc)
    monkeypatch.setattr(bindings, "__version__", "12.9.4")
    monkeypatch.setattr(
        "convengine_cudnn.backend.library", lambda: SimpleNamespace(release="9.19.0", cuda=made.cudnn)
    )
    return made


def rows(report):
    return {row["name"]: row for part in ("devices", "backends", "modules") for row in report[part]}


@pytest.mark.parametrize(
    ("facts", "need"),
    [
        ({"gpus": [VOLTA]}, "compute capability 7.5"),
        ({"gpus": [GOOD | {"MEMORY_POOLS_SUPPORTED": 0}]}, "no memory pools"),
        ({"gpus": [GOOD | {"COMPUTE_CAPABILITY_MAJOR": 19}]}, "a newer NVRTC"),
        ({"driver": 12080}, 'CUDA 13 (580 or newer). Update the driver, or pip install ".[cuda12]"'),
        ({"driver": 11080, "nvrtc": (12, 8)}, "its driver is for CUDA 11.8"),
    ],
)
def test_a_gpu_that_cannot_be_used_is_not_called_usable(facts, need, machine, run):
    vars(machine).update(facts)
    report = rows(run("doctor", "--json"))
    for name in ("cuda:0", "cudnn", "nvrtc"):
        assert (report[name]["usable"], need in report[name]["detail"]) == (False, True), report[name]
    with pytest.raises(ce.UnavailableError, match="cannot be used"):
        engine(backends=["nvrtc"])


@pytest.mark.parametrize(
    ("driver", "cudnn", "usable"), [(12000, 12, True), (13000, 12, True), (12080, 13, False)]
)
def test_the_libraries_of_cuda_12_run_on_either_driver(driver, cudnn, usable, machine, run):
    vars(machine).update(driver=driver, nvrtc=(12, 8), cudnn=cudnn)
    report = rows(run("doctor", "--json"))
    assert [report[name]["usable"] for name in ("cuda:0", "nvrtc", "cudnn")] == [True, True, usable]
    assert usable or "is built for CUDA 13" in report["cudnn"]["detail"]


def test_a_config_opens_no_context_and_needs_only_some_gpu_that_will_do(machine, run):
    machine.gpus = [VOLTA, GOOD, GOOD]
    assert engine(backends=["cudnn", "nvrtc", "reference"]).device == "cuda:1"
    assert [row["usable"] for row in run("doctor", "--json")["devices"]] == [True, False, True, True]


@pytest.mark.gpu
def test_a_real_context_opens_at_the_first_array():
    code = """
        import contextlib, io, numpy as np, convengine as ce
        from convengine.cli import main
        from cuda.bindings import driver
        own = ce.Engine(ce.Config(backends=["cudnn", "nvrtc"]))
        with contextlib.redirect_stdout(io.StringIO()):
            main(["doctor"])
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
        ce.to_device(np.ones(1, "f"), own.device)
        print(driver.cuDevicePrimaryCtxGetState(0)[2])
    """
    assert run_python(code).split() == ["0", "1"]


@pytest.mark.parametrize(
    ("version", "installed", "hint", "wrong"),
    [
        ("1.6.1", "nvidia-cudnn-cu13", 'pip install "cuda-pathfinder>=1.7"', "[cuda"),
        ("1.10.2", "nvidia-cudnn-cu12", 'pip install ".[cuda12]"', "cuda13"),
        ("1.10.2", "nvidia-cudnn-cu13", 'pip install ".[cuda13]"', "cuda12"),
        ("1.10.2", "", 'pip install ".[cuda13]"', "pathfinder"),
    ],
)
def test_the_hint_for_a_missing_library_names_what_helps(
    version, installed, hint, wrong, wheels, monkeypatch
):
    wheels.add(installed)
    monkeypatch.setattr(pathfinder, "__version__", version)
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", lambda name: int(name))
    with pytest.raises(ce.UnavailableError) as caught:
        nvidia_library("cudnn")
    assert (hint in str(caught.value), wrong in str(caught.value)) == (True, False)


def test_doctor_notices_that_one_cudnn_has_overwritten_another(wheels, run):
    wheels.add("nvidia-cudnn-cu12")
    assert "cuDNN's wheels" not in rows(run("doctor", "--json"))
    wheels.add("nvidia-cudnn-cu13")
    assert "overwritten" in rows(run("doctor", "--json"))["cuDNN's wheels"]["detail"]


def requirements(extra):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for each in map(Requirement, project["optional-dependencies"][extra]):
        yield from (inner for name in each.extras for inner in requirements(name)) if each.extras else [each]


@pytest.mark.parametrize(
    ("extras", "pins"),
    [
        (
            ["cuda", "cuda12"],
            "nvidia-cudnn-cu12=9.10.2 nvidia-cuda-nvrtc-cu12=12.6.85 "
            "nvidia-cufft-cu12=11.3.0.4 cuda-bindings=12.9.4",
        ),
        (
            ["cuda", "cuda13"],
            "nvidia-cudnn-cu13=9.19.0 nvidia-cuda-nvrtc=13.0.88 nvidia-cufft=12.0.0.61 cuda-bindings=13.0.3",
        ),
    ],
)
def test_the_extras_accept_what_pytorch_has_brought_and_add_no_library_to_it(extras, pins):
    pinned = dict(pin.split("=") for pin in pins.split())
    for each in (each for extra in extras for each in requirements(extra)):
        assert each.name in ("cuda-pathfinder", "nvtx") or pinned[each.name] in each.specifier
        assert each.name != "cuda-pathfinder" or "1.6.1" not in each.specifier
