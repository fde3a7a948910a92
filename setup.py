"""The parts in C. Each is optional: without a compiler the install still works, and `doctor` says so."""

import os
import platform
from pathlib import Path
from typing import Any

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WARM_PATH = {
    "convengine._warm": "convengine/_warm.c",
    "convengine.runtimes.cuda._calls": "convengine/runtimes/cuda/_calls.c",
    "convengine_cudnn._execute": "plugins/cudnn/convengine_cudnn/_execute.c",
}
KERNELS = Path("plugins/simd/kernels")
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
        define_macros=[("PRECISION", str(precision)), ("MODULE_INIT", f"PyInit_{name}")],
        extra_compile_args=FLAGS + INSTRUCTION_SETS[instruction_set],
        extra_link_args=["-fopenmp"],
        libraries=["m"],
        optional=True,
        py_limited_api=True,
    )


class BuildSideBySide(build_ext):
    """The same sources make several modules at once, so each needs its own folder for objects."""

    def build_extensions(self) -> None:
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
            Extension(name, [source], optional=True, py_limited_api=True)
            for name, source in WARM_PATH.items()
        ),
        *(kernels(name, precision) for name in INSTRUCTION_SETS for precision in (32, 64)),
    ],
    cmdclass={"build_ext": BuildSideBySide},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
