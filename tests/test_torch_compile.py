"""`torch.compile(model, backend="convengine")`."""

import copy
import gc
import weakref
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import convengine as ce
import convengine.torch as cet
from benchmarks.checks import calibrated
from benchmarks.networks import images
from tests.support import engine, run_python
from tests.torch_models import (
    Block,
    assert_same_network,
    close,
    left_to_pytorch,
    mixed_model,
    reloaded,
    step,
    steps_of,
    visits_of,
)

pytestmark = pytest.mark.usefixtures("quick_torch")


def compiled(model, **options):
    return torch.compile(model, backend="convengine", **options)


@pytest.mark.long
def test_the_backend_is_found_by_name_and_importing_us_does_not_import_dynamo():
    code = """
        import sys, torch, convengine.torch
        print("torch._dynamo" in sys.modules, "convengine" in torch.compiler.list_backends())
    """
    assert run_python(code) == "False True\n"


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_a_network_is_one_graph_at_any_size_with_pytorchs_strides(layout, is_converted):
    stock, own = calibrated(mixed_model(), images(4, 7)), engine(selection="heuristic")
    stock[0].padding_mode = "zeros"  # PyTorch 2.11 traces a reflection with other strides than it computes.
    model = (
        compiled(cet.convert(copy.deepcopy(stock), own))
        if is_converted
        else compiled(stock, options={"engine": own})
    )
    with torch.no_grad():
        for extent in (7, 9, 12):
            x = torch.randn(2, 3, extent, 6).contiguous(memory_format=layout)
            close(model(x), stock(x), check_stride=True)
        visits = visits_of(model, x)
    assert (left_to_pytorch(visits), len(steps_of(visits))) == (set(), 3)
    assert (own.stats().rankings >= 3, ce.default_engine().stats().rankings) == (True, 0)


def test_gradients_are_pytorchs_and_come_from_our_kernels(device):
    stock, x = mixed_model().to(device), torch.randn(2, 3, 7, 6, device=device)
    twin = copy.deepcopy(stock)
    model = compiled(twin, fullgraph=True)
    for _ in range(2):
        close(step(model, x), step(stock, x))
    close(twin.state_dict(), stock.state_dict())
    assert ce.default_engine().stats().rankings == 8


def test_a_fixed_backbone_is_fused_under_a_head_that_trains_in_a_checkpoint():
    stock = Block(lambda m, x: checkpoint(m.head, m.norm(m.conv(x)).relu(), use_reentrant=False))
    stock.head, x = nn.Conv2d(4, 2, 1), torch.randn(2, 4, 5, 5)
    close(
        *(torch.autograd.grad(each(x).square().sum(), stock.head.weight) for each in (compiled(stock), stock))
    )
    assert "activation=relu" in steps_of(visits_of(compiled(stock), x))[0]
    assert ce.default_engine().stats().rankings == 3


def test_a_block_without_gradients_is_fused_in_a_model_that_trains():
    def body(m, x):
        y = m.conv(x)
        with torch.no_grad():
            target = m.norm(m.conv(y))
        return y - target

    stock, x = Block(body), torch.randn(2, 4, 5, 5, requires_grad=True)
    close(*(torch.autograd.grad(each(x).square().sum(), x) for each in (compiled(stock), stock)))
    assert len(steps_of(visits_of(compiled(stock), x))) == 1


def test_a_write_to_an_argument_that_aliases_a_weight_is_seen_in_the_same_call():
    def body(block, x, target):
        target.add_(1)
        return block.conv(x)

    block, x, run = Block(), torch.randn(2, 4, 5, 5), compiled(body)
    for target in (torch.zeros(2), block.conv.bias.data[:2], torch.zeros(2)):
        close(run(block, x, target), block.conv(x))


def through_numpy(weight):
    array = weight.numpy()
    return lambda: np.negative(array, out=array)


CHANGES = {
    "in place": lambda m: lambda: m.conv.weight.mul_(-2),
    "through data": lambda m: lambda: m.conv.weight.data.add_(0.1),
    "new data": lambda m: lambda: setattr(m.conv.weight, "data", m.conv.weight.flip(0)),
    "new parameter": lambda m: lambda: setattr(m.conv, "bias", nn.Parameter(m.conv.bias + 1, False)),
    "statistics": lambda m: (
        lambda: F.batch_norm(
            torch.randn(3, 4, 2), m.norm.running_mean, m.norm.running_var, training=True, momentum=0.9
        )
    ),
    "checkpoint": lambda m: lambda: m.load_state_dict(Block().state_dict()),
    "an earlier array": lambda m: through_numpy(m.conv.weight),
    "shared memory": lambda m: m.share_memory() and (lambda: m.conv.weight.data.neg_()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_weights_that_change_are_seen_by_each_graph_that_has_folded_them(change):
    stock, inputs = Block(), [torch.randn(1, 4, 5, 5), torch.randn(2, 4, 5, 5)]
    model, write = compiled(stock, dynamic=False), CHANGES[change](stock)
    for _ in range(3):
        for x in inputs * 2:
            close(model(x), stock(x))
        write()
    assert not left_to_pytorch(visits_of(model, x))


def test_a_weight_that_changes_in_every_call_is_not_folded_until_it_rests():
    stock, x = Block(), torch.randn(2, 4, 5, 5)
    model, folds = compiled(stock), set()
    for _ in range(12):
        stock.conv.weight.data.add_(0.01)
        close(model(x), stock(x))
        stock.conv.weight.data.add_(0.01)
        folds.add((visits := visits_of(model, x))[0].folded)
    assert (len(folds) <= 2, "convolution" in left_to_pytorch(visits)) == (True, True)
    assert ce.default_engine().stats().unfused == 1
    for _ in range(20):
        close(model(x), stock(x))
    assert not left_to_pytorch(visits_of(model, x))


def test_reading_weights_folds_nothing_again_and_unchanged_ones_are_not_read(monkeypatch):
    stock, x = Block(), torch.randn(2, 4, 5, 5)
    model = compiled(stock)
    model(x)
    folded, address = visits_of(model, x)[0].folded, stock.conv.weight.data_ptr()
    reloaded(stock.state_dict())
    assert (visits_of(model, x)[0].folded, stock.conv.weight.data_ptr()) == (folded, address)
    model(x)
    monkeypatch.setattr(zlib, "crc32", None)
    close(model(x), stock(x))


def test_modules_that_share_a_captured_graph_keep_their_own_weights_and_free_them():
    blocks, x = [Block(), Block()], torch.randn(2, 4, 5, 5)
    run = compiled(lambda block, x: block(x))
    for block in blocks * 2:
        close(run(block, x), block(x))
    folded = [weakref.ref(visits_of(run, each, x)[0].folded) for each in blocks]
    del block, blocks[1]
    gc.collect()
    assert [each() is None for each in folded] == [False, True]


def test_autocast_gives_pytorchs_types():
    def body(m, x):
        with torch.autocast("cpu", enabled=False):
            exact = m.conv(x)
        return exact, m.norm(m.conv(x))

    stock, x = Block(body), torch.randn(2, 4, 5, 5)
    with torch.autocast("cpu"):
        (exact, rough), expected = compiled(stock)(x), stock(x)
    close(exact, expected[0])
    close(rough, expected[1], atol=0.05)


def test_threads_share_a_compiled_model():
    stock, inputs = Block(), list(torch.randn(24, 2, 4, 9, 9))
    model = compiled(stock)
    model(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        close(list(pool.map(model, inputs)), [stock(x) for x in inputs])


def test_an_exported_program_is_fused_too():
    stock, x = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6)
    model = compiled(torch.export.export(cet.freeze(stock, x), (x,)).module())
    assert_same_network(model, stock, x)
    with torch.no_grad():
        assert not left_to_pytorch(visits_of(model, x))


def test_a_bad_option_is_named():
    with pytest.raises(Exception, match=r"'speed'.*expected only 'engine'"):
        compiled(Block(), options={"speed": 1})(torch.randn(2, 4, 5, 5))


def test_explain_takes_a_compiled_model_with_inputs():
    stock, x = Block(), torch.randn(2, 4, 5, 5)
    assert "activation=relu" in cet.explain(compiled(stock), x)
    assert "gradient is needed" in cet.explain(compiled(stock.conv.requires_grad_()), x)
    with pytest.raises(ce.ArgumentError, match="not frozen"):
        cet.explain(stock)
