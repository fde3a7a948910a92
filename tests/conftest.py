import os
import time

import pytest
import torch

import convengine.api


def pytest_collection_modifyitems(items):
    if not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """A fresh default engine and selection file, whatever the user has set."""
    for name in [name for name in os.environ if name.startswith("CONVENGINE_")]:
        monkeypatch.delenv(name)
    # Model downloads stay in the user's own cache.
    cache = os.environ.get("XDG_CACHE_HOME", os.path.expanduser("~/.cache"))
    monkeypatch.setenv("HF_HOME", os.environ.get("HF_HOME", os.path.join(cache, "huggingface")))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    convengine.api._default.clear()


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def store(tmp_path):
    """The path of the default selection file."""
    return tmp_path / "cache" / "convengine" / "selections.db"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture
def clock(monkeypatch):
    """Time that passes only when a fake kernel says so."""
    fake = Clock()
    monkeypatch.setattr(time, "perf_counter", fake)
    return fake
