"""The parts in C, and our copy of oneDNN. Without either the install still works, and `doctor` says so."""

import importlib.metadata
import os
import platform
import shutil
import sysconfig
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

WARM_PATH = {
    "convengine.dispatch._fast_path": "convengine/dispatch/_fast_path.c",
    "convengine.runtimes.cuda._calls": "convengine/runtimes/cuda/_calls.c",
    "convengine_cudnn._execute": "plugins/cudnn/convengine_cudnn/_execute.c",
}
KERNELS = Path("plugins/simd/convengine_simd/kernels")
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


def kernels(instruction_set: str, precision: int) -> Extension:
    name = f"_{instruction_set}_{precision}"
    return Extension(
        f"convengine_simd.{name}",
        sorted(map(str, KERNELS.glob("*.c"))),
        depends=sorted(map(str, KERNELS.glob("*.h"))),
        define_macros=[("PRECISION", str(precision)), ("MODULE_INIT", f"PyInit_{name}"), *ABI_MACROS],
        extra_compile_args=FLAGS + INSTRUCTION_SETS[instruction_set],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,
        py_limited_api=STABLE_ABI,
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
        """The same sources make several modules at once, so each needs its own folder for objects."""
        self.parallel = os.cpu_count()
        compile_sources = self.compiler.compile

        def compile_apart(sources: list[str], output_dir: str, macros: Any, **options: Any) -> list[str]:
            folder = os.path.join(output_dir, dict(macros).get("MODULE_INIT", ""))
            return compile_sources(sources, output_dir=folder, macros=macros, **options)

        self.compiler.compile = compile_apart
        super().build_extensions()


setup(
    ext_modules=[
        *(
            Extension(name, [source], define_macros=ABI_MACROS, optional=True, py_limited_api=STABLE_ABI)
            for name, source in WARM_PATH.items()
        ),
        *(kernels(name, precision) for name in INSTRUCTION_SETS for precision in (32, 64)),
    ],
    cmdclass={"build_ext": BuildNative},
    setup_requires=[f"{ONEDNN}==2023.2.0"] if ONEDNN_RUNS_HERE else [],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
