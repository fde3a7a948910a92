"""A call that PyTorch makes again runs in C, and gives what the first one did in Python."""

import contextlib
import copy
import gc
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.autograd import forward_ad
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convengine as ce
import convengine.torch as cet
from convengine.torch import shortcuts
from tests.support import engine, run_python
from tests.torch_models import close, step

pytestmark = [
    pytest.mark.skipif(shortcuts.extension is None, reason="it was installed without a C compiler"),
    pytest.mark.usefixtures("quick_torch"),
]

PACKAGE = str(Path(ce.__file__).parent)
OPENMP = {"thread_count", "_has_its_threads"}  # On a CPU, these read the thread count.


@contextlib.contextmanager
def our_functions():
    """The names of the package's Python functions that run, on this thread."""
    names = set()

    def note(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(PACKAGE):
            names.add(frame.f_code.co_name)

    with torch.autograd.set_multithreading_enabled(False):
        sys.setprofile(note)
        try:
            yield names
        finally:
            sys.setprofile(None)


def network(device):
    layers = nn.Conv2d(3, 8, 3, padding=1), nn.Tanh(), nn.Conv2d(8, 4, 2, stride=2, groups=2, bias=False)
    return nn.Sequential(*layers).to(device)


def operands(device="cpu"):
    shapes = (2, 4, 6, 5), (4, 4, 3, 3), (4,)
    return [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]


def derivatives(function, *tensors, **options):
    y = function(*tensors, **options)
    needed = [each for each in tensors if each is not None and each.requires_grad and y.requires_grad]
    return y, *(torch.autograd.grad(y.square().sum(), needed) if needed else ())


@pytest.mark.parametrize("way", ["convert", "autocast", "override", "compiled"])
def test_a_warm_step_runs_no_python_below_the_modules_own_method(way, device):
    stock = network(device)
    model = copy.deepcopy(stock) if way == "override" else cet.convert(copy.deepcopy(stock))
    model = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    bounds = {"rtol": 0.05, "atol": 0.02} if way == "autocast" else {}
    with cet.override(way == "override"), torch.autocast(device[:4], torch.bfloat16, way == "autocast"):
        for _ in range(4):  # Under autocast, one shortcut leads to the next.
            with our_functions() as names:
                found = step(model, x := torch.randn(2, 3, 6, 6, device=device))
    close(found, step(stock.double(), x.double()), check_dtype=False, **bounds)
    assert names - OPENMP == (set() if way in ("override", "compiled") else {"__call__", "convolve"})
    assert ce.default_engine().stats().rankings == 5


def variations(x, w, bias):
    yield (x, w, bias), {}
    yield (x, w, None), {}
    yield (x[0], w, bias), {}
    yield (x[:1], w, bias), {}
    yield (x.detach(), w, bias.detach()), {}
    yield (x, w.detach(), bias), {}
    yield (x.detach(), w.detach(), bias.detach()), {}
    yield (x.contiguous(memory_format=torch.channels_last), w, bias), {}
    yield (x, w.contiguous(memory_format=torch.channels_last), bias), {}
    yield (x._neg_view(), w, bias), {}
    yield (x.double(), w.double(), bias.double()), {}
    yield (x.cfloat(), w.cfloat(), None), {}
    for options in ({"stride": 2}, {"stride": [1, 2]}, {"padding": 1}, {"dilation": np.int64(2)}):
        yield (x, w, bias), options


@pytest.mark.parametrize("way", ["functions", "override"])
@pytest.mark.parametrize("name", ["conv2d", "conv_transpose2d"])
def test_calls_that_differ_in_one_thing_do_not_share_a_shortcut(name, way, device):
    for _ in range(3):
        for tensors, options in variations(*operands(device)):
            function = getattr(cet if way == "functions" else F, name)
            with cet.override(way == "override"):
                found = derivatives(lambda *given, f=function, o=options: f(*given, **o).real, *tensors)
            expected = derivatives(lambda *given, o=options: getattr(F, name)(*given, **o).real, *tensors)
            close(found, expected, atol=1e-3)
            assert found[0].stride() == expected[0].stride()
            assert found[0].requires_grad == expected[0].requires_grad


@pytest.fixture
def warm():
    tensors = operands()
    for _ in range(2):
        derivatives(cet.conv2d, *tensors)
    return tensors


def test_a_shortcut_follows_the_modes_of_gradients_and_autocast(warm):
    for _ in range(2):
        for mode in (torch.no_grad, torch.inference_mode):
            with mode():
                assert not cet.conv2d(*warm).requires_grad
        for dtype in (torch.bfloat16, torch.float16):
            with torch.autocast("cpu", dtype):
                assert cet.conv2d(*warm).dtype is dtype
        assert cet.conv2d(*warm).dtype is torch.float32
        assert torch.is_grad_enabled()


def test_what_must_see_a_call_still_does(warm):
    x, w, bias = warm

    def observed(conv):
        with forward_ad.dual_level():
            tangent = forward_ad.unpack_dual(conv(forward_ad.make_dual(x, x), w, bias)).tangent
        with FlopCounterMode(display=False) as counter:
            derivatives(conv, *warm)
        (dx,) = torch.autograd.grad(conv(*warm).square().sum(), x, create_graph=True)
        y = conv(*warm)
        return (
            tangent,
            counter.get_total_flops(),
            torch.autograd.grad(dx.square().sum(), w),
            torch.autograd.grad(y, w, torch.stack([y, -y]).detach(), is_grads_batched=True),
            torch.func.grad(lambda v: conv(x, v, bias).square().sum())(w),
            derivatives(lambda *given: checkpoint(conv, *given, use_reentrant=False), *warm),
        )

    for _ in range(2):
        close(observed(cet.conv2d), observed(F.conv2d), atol=0.05)
    with torch.profiler.profile() as profile:
        derivatives(cet.conv2d, *warm)
    assert sum(event.name.startswith("convengine::") for event in profile.events()) == 3


def test_a_weight_that_is_written_before_the_backward_pass_is_refused(warm):
    y = cet.conv2d(*warm)
    warm[1].detach().zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_switch_that_is_turned_between_the_passes_is_followed(warm):
    y, before = cet.conv2d(*warm), ce.default_engine().stats().rankings
    torch.use_deterministic_algorithms(True)
    try:
        torch.autograd.grad(y.square().sum(), warm)
    finally:
        torch.use_deterministic_algorithms(False)
    assert ce.default_engine().stats().rankings == before + 2


@pytest.mark.gpu
def test_a_shortcut_follows_the_switch_for_tf32(monkeypatch):
    x, w = torch.randn(8, 64, 32, 32, device="cuda"), torch.randn(64, 64, 1, 1, device="cuda")
    for precision in ("tf32", "tf32", "ieee", "ieee"):
        monkeypatch.setattr(torch.backends.cudnn.conv, "fp32_precision", precision)
        y = cet.conv2d(x, w)
    close(y.double(), F.conv2d(x.double(), w.double()), rtol=0, atol=1e-4)
    assert ce.default_engine().stats().rankings == 2


def test_each_engine_has_its_own_shortcuts_which_neither_keep_nor_outlive_it(warm):
    for _ in range(2):
        own = engine(selection="heuristic")
        for _ in range(2):
            derivatives(cet.conv2d, *warm, engine=own)
        assert own.stats().rankings == 3
        y, dropped = cet.conv2d(*warm, engine=own), weakref.ref(own)
        del own
        gc.collect()
        close(torch.autograd.grad(y.sum(), warm), torch.autograd.grad(F.conv2d(*warm).sum(), warm))
        del y
        gc.collect()
        assert dropped() is None
    ce.default_engine().close()
    with pytest.raises(ce.ConvEngineError, match="closed"):
        cet.conv2d(*warm)


def test_the_operator_takes_named_arguments_and_shows_itself_to_a_function_mode():
    class Counting(TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is operator
            return func(*args, **(kwargs or {}))

    operator, (x, w, bias) = torch.ops.convengine.convolution.default, operands()
    arguments = x, w, bias, False, [1, 1], [0] * 4, [0, 0], [1, 1], 1, 0, False, "y"
    for _ in range(2):
        with torch.no_grad():
            close([operator(*arguments, []), operator(*arguments, shape=[])], [F.conv2d(x, w, bias)] * 2)
            with Counting() as mode:
                operator(*arguments, [])
        assert mode.calls == 1
        assert operator(*arguments, []).requires_grad


def test_warm_steps_leak_no_references(warm):
    def counts():
        for _ in range(300):
            derivatives(cet.conv2d, *warm)
            derivatives(cet.conv2d, warm[0]._neg_view(), *warm[1:])
        gc.collect()
        return [*map(sys.getrefcount, (*warm, ce.default_engine()))], sys.getallocatedblocks()

    references, blocks = zip(*(counts() for _ in range(4)), strict=True)
    assert references[1:] == references[:-1]
    assert min(np.diff(blocks)) < 100


def test_all_works_without_the_c_modules_and_the_doctor_says_so():
    code = """
        import sys
        sys.modules["convengine.dispatch._shortcuts"] = sys.modules["convengine.arrays._torch_label"] = None
        import torch, convengine.torch as cet
        from convengine.cli import main
        w = torch.ones(1, 2, 3, requires_grad=True)
        for _ in range(3):
            cet.conv1d(torch.ones(1, 2, 4), w).sum().backward()
        print(w.grad.unique().tolist())
        main(["doctor"])
    """
    lines = run_python(code).splitlines()
    assert lines[0] == "[6.0]"
    assert any("PyTorch's warm calls in C" in line and "not built" in line for line in lines)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_a_gpus_warm_call_casts_its_weights_itself_and_gives_the_same_bits(layout, training_gpu):
    x, w, bias = operands(training_gpu)
    w = w.detach().contiguous(memory_format=layout).requires_grad_()
    conv = torch.autocast(training_gpu, torch.bfloat16)(cet.conv2d)

    def all_derivatives(*tensors):
        y = conv(*tensors)
        (dx,) = torch.autograd.grad(y.square().sum(), x, create_graph=True)
        second = torch.autograd.grad(dx.square().sum(), [each for each in tensors[:2] if each.requires_grad])
        again = derivatives(lambda *given: checkpoint(conv, *given, use_reentrant=False), *tensors)
        return type(y.grad_fn).__name__, second, derivatives(conv, *tensors), again

    for tensors in (x, w, bias), (x, w, None), (x, w.detach(), bias), (x, w._neg_view(), bias):
        with torch.profiler.profile():  # No call that it sees has a shortcut.
            first, exact, *expected = all_derivatives(*tensors)
        for _ in range(3):
            name, second, *found = all_derivatives(*tensors)
            close(found, expected, rtol=0, atol=0)
            close(second, exact, rtol=0.02, atol=1)  # Its terms are added in float32.
        assert first == "EagerConvolutionBackward"
        assert name == ("CastingConvolutionBackward")
