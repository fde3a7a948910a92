"""Large results and scratch on the host reuse memory, and never any that something still refers to."""

import resource

import numpy as np
import pytest
import torch

from convengine.arrays import adapters, recycling
from convengine.dispatch.workspace import scratch_factory
from tests.support import engine

LIBRARIES = {"numpy": np.asarray, "torch": torch.from_numpy}


def plan_and_inputs(library, columns=2**17):
    x, w = (LIBRARIES[library](np.ones(shape, np.float32)) for shape in ((1, 2, columns), (2, 2, 1)))
    own = engine(selection="heuristic")
    for _ in range(3):
        own.conv(x, w)
    return own, x, w


@pytest.mark.parametrize("library", LIBRARIES)
def test_warm_calls_touch_no_fresh_pages(library):
    own, x, w = plan_and_inputs(library, 2**23)

    def page_faults():
        before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
        for _ in range(10):
            own.conv(x, w)
        return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before

    # One result has 32 huge pages. The system adds faults to some rounds, as when it moves pages.
    assert any(page_faults() < 32 for _ in range(3))


def saved_for_backward(y):
    weight = torch.ones_like(y, requires_grad=True)
    loss = (weight * y).sum()
    return lambda: torch.autograd.grad(loss, weight)[0]


@pytest.mark.parametrize(
    ("library", "keep", "read"),
    [
        ("numpy", lambda y: y, np.asarray),
        ("numpy", lambda y: y[0, 1, 5:], np.asarray),
        ("numpy", memoryview, np.asarray),
        ("numpy", torch.from_dlpack, np.asarray),
        ("torch", lambda y: y, np.asarray),
        ("torch", lambda y: y[0, 1, 5:], np.asarray),
        ("torch", torch.Tensor.numpy, np.asarray),
        ("torch", torch.Tensor.untyped_storage, lambda storage: torch.empty(0).set_(storage)),
        ("torch", torch.utils.dlpack.to_dlpack, torch.from_dlpack),
        ("torch", saved_for_backward, lambda gradient: gradient()),
    ],
)
def test_memory_that_anything_refers_to_is_left_alone(library, keep, read):
    own, x, w = plan_and_inputs(library)
    kept = keep(own.conv(x, w))
    for _ in range(3):
        own.conv(x, 5 * w)
    assert (read(kept) == 2).all()


@pytest.mark.parametrize(
    "change", [torch.Tensor.share_memory_, torch.Tensor.numpy, lambda y: y.untyped_storage().resize_(16)]
)
def test_storage_that_a_user_has_changed_is_not_reused(change):
    own, x, w = plan_and_inputs("torch")
    change(own.conv(x, w))
    y = own.conv(x, w)
    storage = y.untyped_storage()
    assert (y.is_shared(), storage.resizable(), storage.nbytes()) == (False, True, y.nbytes)
    assert (y == 2).all()


def test_what_is_kept_is_bounded_and_closing_frees_it(monkeypatch):
    monkeypatch.setattr(recycling, "_CAPACITY_BYTES", 5 * 2**20)
    own, x, w = plan_and_inputs("numpy")
    results = [own.conv(x, w) for _ in range(20)]
    assert len({result.ctypes.data for result in results}) == 20
    assert 0 < sum(size * len(each) for (_, size), each in recycling._pool.items()) <= 5 * 2**20
    own.close()
    assert not recycling._pool


def test_scratch_of_nearby_sizes_shares_one_buffer():
    recycling.forget_buffers()
    factories = [
        scratch_factory(n, adapters[torch.Tensor], None, "cpu") for n in (600_000, 700_000, 1_000_000)
    ]
    addresses = [make(0)[1] for make in factories * 2]
    assert len(set(addresses[3:])) == 1
    assert [size for _, size in recycling._pool] == [2**20]
