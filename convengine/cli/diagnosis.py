"""The commands `doctor` and `check`."""

from __future__ import annotations

import argparse
import platform
from typing import Any

import convengine
from convengine._support.extensions import optional_extension
from convengine.cli.output import Output
from convengine.config import Config
from convengine.errors import ConvEngineError, StoreError
from convengine.ir.tensor import device_name
from convengine.planning.registry import Registry, home_device
from convengine.planning.store import SelectionStore
from convengine.runtimes import device_model, gpu_names
from convengine.runtimes.cuda.libraries import cudnn_wheels, installed_version
from convengine.testing import conformance

_PACKAGES = (
    "numpy",
    "pydantic",
    "pluggy",
    "cuda-bindings",
    "cuda-pathfinder",
    "nvidia-cudnn-cu12",
    "nvidia-cudnn-cu13",
    "nvidia-cuda-nvrtc-cu12",
    "nvidia-cuda-nvrtc",
    "torch",
    "jax",
    "onnx",
)
_C_MODULES = {
    "warm path in C": ("convengine.dispatch._fast_path", "convengine.executor._executor"),
    "PyTorch's warm calls in C": ("convengine.dispatch._shortcuts", "convengine.arrays._torch_label"),
    "CPU steps in C": tuple(
        f"convengine.runtimes.cpu{part}._portable_{bits}" for part in ("", ".graph") for bits in (32, 64)
    ),
    "CUDA launches in C": ("convengine.runtimes.cuda._calls",),
}


def _devices() -> list[dict[str, Any]]:
    devices: list[dict[str, Any]] = []
    for device in ("cpu", *gpu_names()):
        try:
            devices.append({"name": device, "usable": True, "detail": device_model(device)})
        except ConvEngineError as error:
            devices.append({"name": device, "usable": False, "detail": str(error)})
    return devices


def _backends() -> list[dict[str, Any]]:
    registry = Registry()
    backends: list[dict[str, Any]] = []
    for backend in registry.allowed:
        available = registry.available(home_device(backend))
        detail = (available.fingerprints | available.absent)[backend.name]
        backends.append(
            {"name": backend.name, "usable": backend.name in available.fingerprints, "detail": detail}
        )
    failures = registry.failures.items()
    return backends + [
        {"name": name, "usable": False, "detail": f"failed to load: {why}"} for name, why in failures
    ]


def _store(config: Config) -> dict[str, Any]:
    store = SelectionStore.for_reading(config)
    try:
        state = {
            "usable": True,
            "detail": f"{len(store.selections())} selections, mode {config.cache.mode}",
        }
    except StoreError as error:
        state = {"usable": False, "detail": str(error)}
    return {"name": str(store.file.path)} | state


def _c_modules() -> list[dict[str, object]]:
    rows: list[dict[str, object]] = []
    for name, modules in _C_MODULES.items():
        usable = all(map(optional_extension, modules))
        detail = "built" if usable else "not built, so calls cost more; install again with a C compiler"
        rows.append({"name": name, "usable": usable, "detail": detail})
    return rows


def _clashes() -> list[dict[str, object]]:
    detail = (
        "nvidia-cudnn-cu12 and nvidia-cudnn-cu13 own the same files, so one has overwritten the other. "
        "Uninstall both, and install again the one that your framework requires"
    )
    return [{"name": "cuDNN's wheels", "usable": False, "detail": detail}] if len(cudnn_wheels()) > 1 else []


def doctor(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Lists the devices, backends, store, C modules and packages, and says why any is unusable."""
    versions = {"convengine": convengine.__version__, "python": platform.python_version()}
    packages = versions | {package: installed_version(package) for package in _PACKAGES}
    parts = {
        "devices": _devices(),
        "backends": _backends(),
        "stores": [_store(config)],
        "modules": [*_c_modules(), *_clashes()],
    }
    output.data(parts | {"packages": packages})
    for title, rows in parts.items():
        cells = ((row["name"], "yes" if row["usable"] else "no", row["detail"]) for row in rows)
        output.table((title.removesuffix("s"), "usable", "detail"), cells)
        output.line()
    output.table(
        ("package", "version"), ((name, version or "not installed") for name, version in packages.items())
    )
    return 0


def check(arguments: argparse.Namespace, config: Config, output: Output) -> int:
    """Runs the conformance suite on one backend. The status is 1 if it does not conform."""
    backend = conformance.resolve(arguments.backend)
    suite = conformance.suite_for(backend, device_name(arguments.device or home_device(backend)))
    tally = conformance.tally(backend, output.track(suite, "checking"), config.precision)
    faults = [
        {"problem": str(problem), "candidate": t.name, "reason": t.reason} for problem, t in tally.faults
    ]
    counts = {"problems": len(suite), "declined": tally.declined, "passed": tally.passed}
    output.data({"backend": backend.name, "conforms": tally.conforms, "faults": faults} | counts)
    if faults:
        output.table(("problem", "candidate", "reason"), (tuple(fault.values()) for fault in faults))
        output.line()
    verdict = "conforms" if tally.conforms else "does not conform"
    output.line(
        f"{backend.name} {verdict}: {tally.passed} candidates passed "
        f"and {len(faults)} failed, on {len(suite)} problems of which it declined {tally.declined}"
    )
    return 0 if tally.conforms else 1
