"""The parts in C, and our copy of oneDNN. Without either the install still works, and `doctor` says so."""

import importlib.metadata
import itertools
import os
import platform
import shutil
import sysconfig
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

# oneDNN's wheel is needed only for the build, which copies its library into our package. Installed, it would
# put that in the environment's lib folder, over conda's own, and `pip install --target` would lose it.
# It needs glibc, which no marker of a requirement can say.
ONEDNN = "onednn-cpu-gomp"
ONEDNN_FILES = "libdnnl.so.3.2", "LICENSE", "THIRD-PARTY-PROGRAMS"
ONEDNN_RUNS_HERE = platform.machine() == "x86_64" and platform.libc_ver()[0] == "glibc"

STABLE_ABI = not sysconfig.get_config_var("Py_GIL_DISABLED")  # Free-threaded Python has none.
ABI_MACROS = [("Py_LIMITED_API", "0x030B0000")] if STABLE_ABI else []

HEADER = Path("convengine/include/convengine.h")
DISPATCH = Path("convengine/dispatch")
PLAIN_MODULES = {
    "convengine.executor._executor": "convengine/executor/_executor.c",
    "convengine.dispatch._fast_path": "convengine/dispatch/_fast_path.c",
    "convengine.arrays._torch_label": "convengine/arrays/_torch_label.c",
    "convengine.dispatch._shortcuts": "convengine/dispatch/_shortcuts.c",
    "convengine.runtimes.cuda._calls": "convengine/runtimes/cuda/_calls.c",
    "convengine_cudnn._execute": "plugins/cudnn/convengine_cudnn/_execute.c",
    "convengine_onednn._execute": "plugins/onednn/convengine_onednn/_execute.c",
}
# These are compiled for each instruction set and precision. The others all use the first.
VECTOR = Path("convengine/runtimes/cpu/vector")
STEPS = Path("convengine/runtimes/cpu/kernels")
GRAPH_STEPS = Path("convengine/runtimes/cpu/graph/kernels")
KERNELS = Path("plugins/simd/convengine_simd/kernels")
INTEGER_KERNELS = Path("plugins/simd/convengine_simd/integer/kernels")
FLAGS = [
    "-O2",
    "-g0",
    "-ffp-contract=fast",
    "-fno-tree-slp-vectorize",
    "-fopenmp",
    "-fvisibility=hidden",
    "-Wno-psabi",
]
INSTRUCTION_SETS = {"portable": []}
if platform.machine() == "x86_64":
    INSTRUCTION_SETS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    INSTRUCTION_SETS["avx512"] = [
        *INSTRUCTION_SETS["avx2"],
        *(f"-mavx512{s}" for s in ("f", "bw", "dq", "vl")),
    ]
# Only the integer kernels have builds for these.
DOT_PRODUCT_SETS = {}
if platform.machine() == "x86_64":
    DOT_PRODUCT_SETS["avx2_vnni"] = [*INSTRUCTION_SETS["avx2"], "-mavxvnni"]
    DOT_PRODUCT_SETS["avx512_vnni"] = [*INSTRUCTION_SETS["avx512"], "-mavx512vnni"]
    DOT_PRODUCT_SETS["amx"] = [*DOT_PRODUCT_SETS["avx512_vnni"], "-mamx-tile", "-mamx-int8"]


def module(
    name: str, sources: list[str], folders: Sequence[Path] = (), macros: Sequence[Any] = (), **options: Any
) -> Extension:
    return Extension(
        name,
        sources,
        include_dirs=[str(HEADER.parent), str(VECTOR)],
        depends=[str(HEADER), *(str(path) for folder in folders for path in folder.glob("*.h"))],
        define_macros=[*macros, *ABI_MACROS],
        optional=True,
        py_limited_api=STABLE_ABI,
        **options,
    )


def vector_modules(
    package: str,
    folder: Path,
    instruction_sets: Iterable[str],
    bits: Sequence[int] = (32, 64),
    shared: str = "*.c",
) -> Iterator[Extension]:
    sources = sorted(map(str, (*folder.glob("*.c"), *VECTOR.glob(shared))))
    for instruction_set, precision in itertools.product(instruction_sets, bits):
        name = f"_{instruction_set}_{precision}"
        yield module(
            f"{package}.{name}",
            sources,
            (folder, VECTOR),
            [("PRECISION", str(precision)), ("MODULE_INIT", f"PyInit_{name}")],
            extra_compile_args=FLAGS + (INSTRUCTION_SETS | DOT_PRODUCT_SETS)[instruction_set],
            extra_link_args=["-fopenmp"],
            libraries=["m"],
        )


def copy_onednn(folder: Path) -> None:
    """A build without isolation may lack the wheel."""
    for wheel in importlib.metadata.distributions(name=ONEDNN):
        for file in wheel.files or ():
            if file.name in ONEDNN_FILES and os.path.exists(file.locate()):
                folder.mkdir(parents=True, exist_ok=True)
                (folder / file.name).unlink(missing_ok=True)  # A running process may have it loaded.
                shutil.copy(file.locate(), folder)
        return


class BuildNative(build_ext):
    def run(self) -> None:
        super().run()
        if ONEDNN_RUNS_HERE:
            copy_onednn(
                Path("plugins/onednn" if self.inplace else self.build_lib, "convengine_onednn", "lib")
            )

    def build_extensions(self) -> None:
        """Compiles each source once for each set of flags, in a folder of that set's, and on all cores."""
        self.parallel = len(self.extensions)  # These threads only wait for the pool, and link.
        compile_sources, lock = self.compiler.compile, threading.Lock()
        objects: dict[tuple[str, str], Future[list[str]]] = {}

        def compile_once(sources: list[str], output_dir: str, macros: Any, **options: Any) -> list[str]:
            folder = os.path.join(output_dir, dict(macros).get("MODULE_INIT", ""))
            with lock:
                for source in sources:
                    if (folder, source) not in objects:
                        objects[folder, source] = pool.submit(
                            compile_sources, [source], folder, macros, **options
                        )
            return [objects[folder, source].result()[0] for source in sources]

        self.compiler.compile = compile_once
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            super().build_extensions()


setup(
    ext_modules=[
        *(module(name, [source], [DISPATCH]) for name, source in PLAIN_MODULES.items()),
        # Copies wait for memory, so they have no build for AVX-512.
        *vector_modules("convengine.runtimes.cpu", STEPS, [s for s in INSTRUCTION_SETS if s != "avx512"]),
        *vector_modules("convengine.runtimes.cpu.graph", GRAPH_STEPS, INSTRUCTION_SETS),
        *vector_modules("convengine_simd", KERNELS, INSTRUCTION_SETS),
        *vector_modules(
            "convengine_simd.integer",
            INTEGER_KERNELS,
            INSTRUCTION_SETS | DOT_PRODUCT_SETS,
            [32],
            "activations.c",
        ),
    ],
    cmdclass={"build_ext": BuildNative},
    setup_requires=[f"{ONEDNN}==2023.2.0"] if ONEDNN_RUNS_HERE else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
