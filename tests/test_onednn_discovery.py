"""Which copy of oneDNN is loaded."""

import sys
from pathlib import Path

import pytest

from convengine_onednn import discovery
from tests.support import run_python

BUNDLED = str(Path(discovery.__file__).parent / "lib" / "libdnnl.so.3.2")
LOADED = """
    import re, numpy as np, convengine as ce
    try:
        x = np.ones((1, 8, 4, 4), "f")
        assert ce.Engine(ce.Config(backends=["onednn"], selection="heuristic")).conv(x, x) == 128
        print(*set(re.findall(r"\\S*libdnnl\\S*", open("/proc/self/maps").read())), end="")
    except ce.UnavailableError as error:
        print(error)
"""


@pytest.fixture
def conda(tmp_path, monkeypatch):
    """The lib folder of an active conda environment."""
    monkeypatch.setenv("CONDA_PREFIX", str(tmp_path))
    (tmp_path / "lib").mkdir()
    return tmp_path / "lib"


@pytest.mark.parametrize("is_active", [False, True])
def test_an_environments_copy_comes_first_only_if_it_is_newer(is_active, conda, monkeypatch):
    monkeypatch.setattr(sys, "prefix", str(conda.parent))
    if not is_active:
        monkeypatch.delenv("CONDA_PREFIX")
    for version in ("3", "3.1", "3.2", "3.9", "3.13", "3.bak", "2.7"):
        (conda / f"libdnnl.so.{version}").touch()
    newer, older = ([f"{conda}/libdnnl.so.3.{minor}" for minor in minors] for minors in ((13, 9), (2, 1)))
    assert discovery.paths() == [*newer, BUNDLED, *older, "libdnnl.so.3"]


@pytest.mark.long
def test_the_newest_that_loads_is_used_unless_the_user_names_one(conda):
    (conda / "libdnnl.so.3.14").write_text("damaged")
    (newer := conda / "libdnnl.so.3.13").write_bytes(Path(BUNDLED).read_bytes())
    assert run_python(LOADED) == str(newer)
    for chosen in ("bundled", BUNDLED):
        assert run_python(LOADED, env={discovery.VARIABLE: chosen}) == BUNDLED
    message = run_python(LOADED, env={discovery.VARIABLE: str(conda / "libdnnl.so.3.14")})
    assert "oneDNN cannot be loaded" in message
    assert "libdnnl.so.3.14" in message
