"""Peak memory, and the time of loading an ONNX file and running it once, in a process without PyTorch.

The process runs this module as a script, since one that `multiprocessing` spawns imports its parent's main
module, and PyTorch with it.
"""

from __future__ import annotations

import importlib
import json
import statistics
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.sessions import onnx_runtime_session

_ROUNDS = 3


class Footprint(NamedTuple):
    import_s: float
    start_s: float  # Making the engine, loading and the first run.
    peak_bytes: float


def peak_bytes() -> int:
    """Linux's `ru_maxrss` outlives `exec`, so it would give the parent's peak. `VmHWM` starts afresh."""
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(fields["VmHWM"].split()[0]) * 1024


def _load(file: str, threads: int, store: str | None) -> Any:
    if store is None:
        return onnx_runtime_session(Path(file), threads)
    import convengine as ce
    import convengine.onnx as ceo

    return ceo.load(file, ce.Engine(ce.Config(cache={"path": store})))


def _measure(file: str, shape: Sequence[int], threads: int, store: str | None) -> Footprint:
    """Without a store, it is ONNX Runtime's."""
    x = np.random.default_rng(0).standard_normal(shape, np.float32)
    start = time.perf_counter()
    importlib.import_module("convengine.onnx" if store else "onnxruntime")
    imported = time.perf_counter()
    model = _load(file, threads, store)
    model.run(None, {"x": x})
    finished = time.perf_counter()
    model.run(None, {"x": x})  # ONNX Runtime plans its memory in the first run, and allocates it in this one.
    if "torch" in sys.modules:
        raise AssertionError("PyTorch was imported, and its memory would be counted")
    return Footprint(imported - start, finished - imported, peak_bytes())


def _in_new_process(*arguments: object) -> Footprint:
    command = sys.executable, "-m", "benchmarks.footprint", json.dumps(arguments)
    process = subprocess.run(command, cwd=Path(__file__).parent.parent, stdout=subprocess.PIPE, check=True)
    return Footprint(*json.loads(process.stdout))


def compare(file: Path, shape: Sequence[int], threads: int, store: Path) -> tuple[Footprint, Footprint]:
    """The medians of ours and of ONNX Runtime's, which take turns."""
    sides = str(store.resolve()), None
    # The first round does not count. It fills the store, and reads the libraries from disk.
    _, *rounds = (
        [_in_new_process(str(file.resolve()), shape, threads, side) for side in sides]
        for _ in range(1 + _ROUNDS)
    )
    ours, theirs = (
        Footprint(*map(statistics.median, zip(*side, strict=True))) for side in zip(*rounds, strict=True)
    )
    return ours, theirs


if __name__ == "__main__":
    print(json.dumps(_measure(*json.loads(sys.argv[1]))))
