"""A wheel and a git URL each give a working engine and command, away from the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from tests.support import ROOT

PIP = sys.executable, "-m", "pip", "--quiet"
OFFLINE = "--no-deps", "--no-index", "--no-build-isolation"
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
"""


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture
def source(tmp_path):
    """The checkout as it is now, without what has been built in it."""
    copy, built = tmp_path / "source", shutil.ignore_patterns("*.so", "__pycache__", "*.egg-info")
    for name in ("convengine", "plugins"):
        shutil.copytree(ROOT / name, copy / name, ignore=built)
    for name in ("pyproject.toml", "setup.py", "MANIFEST.in", "README.md"):
        shutil.copy(ROOT / name, copy)
    return copy


def environment_with(requirement, folder, **options):
    """A new one, which borrows only the dependencies from this one. Returns which of its parts are usable."""
    venv.create(folder)
    site = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "convengine" not in entry.name:
            (site / entry.name).symlink_to(entry)
    for library in Path(sys.prefix, "lib").glob("libdnnl*"):
        (folder / "lib" / library.name).symlink_to(library)
    python, clean = folder / "bin" / "python", {k: v for k, v in os.environ.items() if k != "PYTHONPATH"}
    run(python, *PIP[1:], "install", *OFFLINE, requirement, env=clean | options)
    for before in ("", "import torch"):
        run(python, "-c", USE.format(before=before), cwd=folder, env=clean)
    report = json.loads(run(folder / "bin" / "convengine", "doctor", "--json", cwd=folder, env=clean))
    return {row["name"]: row["usable"] for row in report["backends"] + report["modules"]}


def test_a_wheel_built_from_the_source_distribution(source, tmp_path):
    run(sys.executable, "-c", "from setuptools import build_meta; build_meta.build_sdist('dist')", cwd=source)
    run(*PIP, "wheel", *OFFLINE, "--wheel-dir", tmp_path, *source.glob("dist/*.tar.gz"))
    usable = environment_with(*tmp_path.glob("*.whl"), tmp_path / "env")
    assert (usable["onednn"], usable["simd"], usable["warm path in C"]) == (True, True, True)


def test_a_git_url_on_a_machine_without_a_compiler(source, tmp_path):
    git = "git", "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for command in (["init"], ["add", "."], ["commit", "--message", "All"]):
        run(*git, *command, cwd=source)
    usable = environment_with(f"git+{source.as_uri()}", tmp_path / "env", CC="false")
    assert (usable["onednn"], usable["simd"], usable["warm path in C"]) == (True, False, False)
