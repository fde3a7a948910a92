"""Compiles run_plan.c against convengine.h, and hands it a plan: `python -m examples.native_call`."""

import ctypes
import subprocess
import tempfile
from pathlib import Path

import numpy as np

import convengine as ce

# An extension module would call this function of Python's itself.
capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def compile_library(folder: Path) -> str:
    """Builds run_plan.c in that folder, and returns the library's path."""
    source, library = Path(__file__).with_name("run_plan.c"), folder / "run_plan.so"
    options = "-std=c99", "-Wall", "-Wpedantic", "-Werror", "-shared", "-fPIC", "-pthread"
    subprocess.run(["cc", *options, "-I", ce.get_include(), source, "-o", library], check=True)
    return str(library)


def main() -> None:
    """Runs one layer from C, and compares the result with a call from Python."""
    with tempfile.TemporaryDirectory() as folder:
        run_on_new_thread = ctypes.CDLL(compile_library(Path(folder))).run_on_new_thread
    run_on_new_thread.argtypes = [ctypes.c_void_p] * 4

    random = np.random.default_rng(0)
    x, w, bias = (
        random.standard_normal(shape, np.float32) for shape in ((1, 32, 28, 28), (64, 32, 3, 3), 64)
    )
    y = np.empty((1, 64, 28, 28), np.float32)
    engine = ce.Engine()
    weights = engine.prepack(w)
    plan = engine.plan("conv", x, weights, bias, padding=1, activation="relu", out=y)

    kernel = capsule_pointer(plan.native, b"convengine.kernel")
    if status := run_on_new_thread(kernel, x.ctypes.data, bias.ctypes.data, y.ctypes.data):
        raise SystemExit(status)
    np.testing.assert_allclose(y, plan(x, weights, bias=bias), atol=1e-3)
    print(f"{plan.name} ran on a thread of C's own, and agrees with a call from Python")


if __name__ == "__main__":
    main()
