"""The warm path in C gives what the one in Python does, and leaves to it all that is not plain."""

import gc
import sys
import weakref

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

import convengine as ce
from convengine.dispatch import call_key
from convengine.ir.problem import Kind
from tests.support import assert_conv, engine, normal, run_python

pytestmark = pytest.mark.skipif(call_key.extension is None, reason="it was installed without a C compiler")


@pytest.fixture
def in_python(monkeypatch):
    """The calls that reach Launch.run."""
    calls, run = [], ce.dispatch.launch.Launch.run
    monkeypatch.setattr(
        ce.dispatch.launch.Launch, "run", lambda *arguments: calls.append(1) or run(*arguments)
    )
    return calls


def tensors(device):
    return (torch.from_numpy(normal(*shape)).to(device) for shape in ((2, 4, 6, 6), (4, 4, 3, 3)))


def test_calls_have_one_key_in_c_only_if_they_have_one_in_python():
    x, t = normal(4, 4, 4), torch.zeros(4, 4, 4)
    frozen = x.copy()
    frozen.flags.writeable = False
    arrays = [x, frozen, x.T, x[::-1], x[:2], x.astype(np.float16), x.astype(">f4"), x.view(np.int32)]
    arrays += [t, t.mT, t.half(), t.bfloat16(), t._neg_view(), torch.zeros(65)[1:].view(4, 4, 4), t[:0]]
    arrays += [t.clone().requires_grad_(), engine().prepack(t), engine().prepack(t.mT)]
    options = [1, 1.0, True, "1", None, (1,), (1, 1), ((1,), 1), ((1, 1),), 2**64, -1, 0.0, -0.0, np.int64(1)]
    calls = [(Kind.CONV, (x, array, None, None, None), None, ()) for array in arrays]
    calls += [(Kind.DECONV, (x, x, None, None, None), None, (option,)) for option in options]
    calls += [(Kind.CONV, (t, t, *extra), None, ()) for extra in ((t, None, None), (None, t, None))]
    assert len({call_key.identify_in_python(*call)[0] for call in calls}) == len(calls)
    assert len({call_key.identify(*call)[0] for call in calls}) == len(calls)
    assert sum(isinstance(call_key.identify(*call)[0], bytes) for call in calls) > len(calls) / 2


@pytest.mark.parametrize("how", ["plain", "prepacked", "out", "plan", "unfused"])
def test_a_warm_call_takes_the_fast_path(how, device, in_python):
    (x, w), own = tensors(device), engine(pin={"conv x=2x4x6x6 w=4x4x3x3 side_input": "unfuse"})
    extra = {"out": {"out": x.new_empty(2, 4, 4, 4)}, "unfused": {"side_input": x.new_zeros(2, 4, 4, 4)}}
    weights = own.prepack(w) if how == "prepacked" else w
    call = own.plan("conv", x, w) if how == "plan" else own.conv
    for number in range(3):
        in_python.clear()
        assert_conv(call(x.normal_(), weights, **extra.get(how, {})), x, w)
        assert bool(in_python) == (number == 0)


def test_the_fast_path_serves_other_weights_alike_and_keeps_none_alive(device):
    (x, w), own = tensors(device), engine()
    for _ in range(3):
        packed = own.prepack(w.normal_())
        for _ in range(2):
            assert_conv(own.conv(x, packed), x, w)
    dropped = weakref.ref(packed)
    del packed
    gc.collect()
    assert dropped() is None


def test_the_fast_path_keeps_every_refusal(device):
    (x, w), own = tensors(device), engine()
    out = torch.empty_like(x)
    w.requires_grad_()
    with torch.no_grad():
        for _ in range(2):
            version = out._version
            own.conv(x, w, padding=1, out=out)
            assert out._version > version
        with pytest.raises(ValueError, match="out overlaps x"):
            own.conv(x, w, padding=1, out=x)
        with pytest.raises(TypeError, match="padding"):
            own.conv(x, w, padding=1.0, out=out)
        assert_conv(own.conv(x._neg_view(), w, padding=1, out=out), -x, w, padding=1)
    with pytest.raises(ce.ConvEngineError, match="grad"):
        own.conv(x, w, padding=1, out=out)
    with forward_ad.dual_level(), pytest.raises(ce.ConvEngineError, match="grad"):
        own.conv(forward_ad.make_dual(x, x), w.detach(), padding=1, out=out)
    own.close()
    with torch.no_grad(), pytest.raises(ce.ConvEngineError, match="closed"):
        own.conv(x, w, padding=1, out=out)


def test_warm_calls_leak_no_references():
    x, w, own = normal(1, 4, 6, 6), normal(4, 4, 3, 3), engine()
    packed, out = own.prepack(w), own.conv(x, w)

    def counts():
        for _ in range(500):
            (
                own.conv(x, packed),
                own.conv(x, w, out=out),
                own.conv(x, w, stream=0),
                own.conv(x, w, stride=np.int8(1)),
            )
        gc.collect()
        return [sys.getrefcount(each) for each in (x, w, packed, out)], sys.getallocatedblocks()

    references, blocks = zip(*(counts() for _ in range(5)), strict=True)
    assert references[1:] == references[:-1]
    # Python's own caches fill in some rounds. A leak would add 500 blocks to each.
    assert min(np.diff(blocks)) < 100


def test_all_works_without_the_c_module():
    code = """
        import sys
        sys.modules["convengine.dispatch._fast_path"] = None
        import numpy as np, convengine as ce
        print([ce.conv(np.ones((1, 2, 3), "f4"), np.ones((1, 2, 3), "f4")).item() for _ in range(3)])
    """
    assert run_python(code) == "[6.0, 6.0, 6.0]\n"
