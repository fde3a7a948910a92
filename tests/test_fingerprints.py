"""A change to one of our backends makes its stored timings stale, and breaks no deployment."""

import numpy as np
import pytest

import convengine as ce
from convengine.backend import source_digest
from convengine_onednn.backend import OneDnnBackend
from convengine_simd.backend import SimdBackend
from tests.fakes import FakeBackend
from tests.support import stored_engine

OLD, NEW = "avx2, sources 0123456789ab", "avx2, sources ba9876543210"


def test_a_digest_follows_every_source_file_and_nothing_else(tmp_path, monkeypatch):
    (tmp_path / "own_plugin" / "kernels").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)

    def digest_after_writing(name, text):
        (tmp_path / "own_plugin" / name).write_text(text)
        return source_digest.__wrapped__("own_plugin")

    names = "__init__.py", "kernels/a.c", "kernels/a.h", "b.cu", "b.cuh"
    digests = [digest_after_writing(name, text) for name in names for text in ("", "#")]
    assert len(set(digests)) == len(digests)
    assert digest_after_writing("built.so", "#") == digests[-1]


def test_our_backends_have_their_digests():
    assert source_digest("convengine_onednn") in OneDnnBackend().fingerprint("cpu")
    assert source_digest("convengine_simd", "convengine.runtimes.cpu") in SimdBackend().fingerprint("cpu")


@pytest.mark.parametrize(
    ("stored", "selection", "recalls"),
    [
        (NEW, "tune", 1),
        (OLD, "tune", 0),
        (OLD, "cached_only", 1),
        ("avx2, revision 1", "tune", 1),
        ("avx2, revision 1", "cached_only", 1),
        ("avx512, revision 1", "tune", 0),
        (NEW.replace("avx2", "avx512"), "cached_only", None),
    ],
)
def test_which_stored_selections_serve(stored, selection, recalls):
    x = np.ones((1, 1, 3, 3), "f")
    stored_engine([FakeBackend(version=stored)], backends=["fake"]).conv(x, x)
    later = stored_engine([FakeBackend(version=NEW)], backends=["fake"], selection=selection)
    if recalls is None:
        with pytest.raises(ce.CacheMissError):
            later.conv(x, x)
    else:
        assert (later.conv(x, x).item(), later.stats().recalls) == (9, recalls)


def test_a_single_module_has_no_digest():
    with pytest.raises(ce.ArgumentError, match="reference' is a single module"):
        source_digest("convengine.reference")
