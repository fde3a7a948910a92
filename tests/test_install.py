"""A wheel, a git URL and a target folder each give a working engine and command, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support import ROOT

PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"
FOLDERS = "benchmarks", "configs", "convengine", "docs", "examples", "plugins", "tests"
COMPILED = "simd", "warm path in C", "CPU steps in C", "CUDA launches in C"
USE = """
import importlib.resources, json, sys
{before}
import numpy as np, convengine as ce
x, w = np.ones((2, 16, 20, 20), "f"), np.ones((16, 16, 3, 3), "f")
assert np.allclose(ce.conv(x, w), 144)
import torch, convengine.torch as cet
assert np.allclose(cet.conv2d(torch.from_numpy(x), torch.from_numpy(w)), 144)
for package, file in (("convengine", "py.typed"), ("convengine_nvrtc", "mma.cu")):
    assert importlib.resources.files(package).joinpath(file).is_file()
assert ce.__file__.startswith(sys.prefix)
assert "convengine_kernel" in open(f"{{ce.get_include()}}/convengine.h").read()
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The checkout as it is now, without what has been built in it."""
    copy, built = tmp_path / "source", shutil.ignore_patterns("*.so", "lib", "__pycache__", "*.egg-info")
    for name in FOLDERS:
        shutil.copytree(ROOT / name, copy / name, ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md", "Makefile", ".clang-format"):
        shutil.copy(ROOT / name, copy)
    return copy


def environment_with(requirement, folder, **options):
    """A new one, which borrows only the dependencies from this one. Returns which of its parts are usable."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "convengine" not in entry.name:
            (site / entry.name).symlink_to(entry)
    # The build takes oneDNN's library from its wheel, which the installed package must then not need.
    lent = [folder / "lib" / library.name for library in Path(sys.prefix, "lib").glob("libdnnl*")]
    for link in lent:
        link.symlink_to(Path(sys.prefix, "lib", link.name))
    python, clean = folder / "bin" / "python", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    run(python, *PIP[1:], "install", *OFFLINE, requirement, env=clean | options)
    for link in lent:
        link.unlink()
    for before in ("", "import torch"):
        run(python, "-c", USE.format(before=before), cwd=folder, env=clean)
    report = json.loads(run(folder / "bin" / "convengine", "doctor", "--json", cwd=folder, env=clean))
    return {row["name"]: row["usable"] for row in report["backends"] + report["modules"]}


@pytest.fixture
def sdist(source):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    return next(source.glob("dist/*.tar.gz"))


def test_the_source_distribution_has_every_file(source, sdist):
    with tarfile.open(sdist) as archive:
        packed = {name.partition("/")[2] for name in archive.getnames()}
    files = (
        path.relative_to(source) for name in FOLDERS for path in (source / name).rglob("*") if path.is_file()
    )
    assert {*map(str, files), "Makefile", ".clang-format"} - packed == set()


@pytest.mark.long
def test_a_wheel_built_from_the_source_distribution(sdist, tmp_path):
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, sdist)
    usable = environment_with(*tmp_path.glob("*.whl"), tmp_path / "env")
    assert all(usable[name] for name in ("onednn", *COMPILED))


@pytest.mark.long
def test_a_git_url_on_a_machine_without_a_compiler(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=source)
    usable = environment_with(f"git+{source.as_uri()}", tmp_path / "env", CC="false")
    assert usable["onednn"]
    assert not any(usable[name] for name in COMPILED)


@pytest.mark.long
def test_a_target_folder_keeps_onednn(source, tmp_path):
    run(*PIP, "install", *OFFLINE, "--target", tmp_path / "site", source, env=os.environ | {"CC": "false"})
    code = """
import convengine as ce
ce.Engine(ce.Config(backends=["onednn"]))
print(open("/proc/self/maps").read())
"""
    maps = run(
        sys.executable, "-c", code, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    )
    assert f"{tmp_path}/site/convengine_onednn/lib/libdnnl" in maps


def test_on_musl_and_free_threaded_python_a_wheel_builds_without_onednn_or_the_stable_abi(source):
    code = """
import platform, sysconfig
from setuptools import build_meta
platform.libc_ver = lambda: ("", "")
sysconfig.get_config_vars()["Py_GIL_DISABLED"] = 1
assert not build_meta.get_requires_for_build_wheel()
build_meta.build_wheel("dist")
"""
    run(sys.executable, "-c", code, cwd=source, env=os.environ | {"CC": "false"})
    (wheel,) = source.glob("dist/*.whl")
    with zipfile.ZipFile(wheel) as archive:
        (metadata,) = (
            archive.read(name).decode() for name in archive.namelist() if name.endswith("METADATA")
        )
        assert not any("libdnnl" in name for name in archive.namelist())
    assert "abi3" not in wheel.name
    assert all(
        "extra ==" in line for line in metadata.splitlines() if line.startswith("Requires-Dist: onednn")
    )


def test_the_c_modules_compile_against_all_of_pythons_names_as_they_must_without_the_stable_abi():
    sources = [path for name in ("convengine", "plugins") for path in (ROOT / name).rglob("*.c")]
    modules = [path for path in sources if "<Python.h>" in path.read_text()]
    options = (
        "-fsyntax-only",
        "-fopenmp",
        "-DPRECISION=32",
        *(f"-I{ROOT}/convengine/{folder}" for folder in ("include", "runtimes/cpu/vector")),
        "-DMODULE_INIT=init",
        f"-I{sysconfig.get_path('include')}",
    )
    assert len(modules) >= 7
    run("cc", *options, *modules)
