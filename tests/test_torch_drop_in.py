"""A converted model does what the stock one does, and says what it leaves to PyTorch."""

import copy
import functools
import gc
import inspect
import io
import logging
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import convengine as ce
import convengine.torch as cet
from tests.support import ROOT, engine
from tests.torch_models import Centred, close, mixed_model, reloaded, step

pytestmark = pytest.mark.usefixtures("quick_torch")

LAYERS = {
    "conv": lambda: nn.Conv2d(2, 2, 3),
    "deconv": lambda: nn.ConvTranspose2d(2, 2, 3),
    "subclass": lambda: Centred(2, 2, 3),
    "released conv": lambda: released()[0],
    "released deconv": lambda: released()[3],
}


def released():
    return torch.load(ROOT / "tests/released/models-1.pt", weights_only=False)["converted"]


def stats():
    return ce.default_engine().stats()


def replica_of(layer):
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = layer.weight.detach(), layer.bias.detach()
    return replica


@pytest.mark.parametrize("duplicate", [replica_of, copy.copy, copy.deepcopy, reloaded])
@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.sampled(3)
def test_a_copy_of_a_copy_computes_with_its_own_weights_and_settings(name, duplicate):
    layer = LAYERS[name]() if "released" in name else cet.convert(LAYERS[name]())
    twin, x = duplicate(duplicate(layer)), torch.randn(1, layer.in_channels, 7, 7)
    twin._parameters, twin.stride = {}, (3, 1)
    vars(twin).update(weight=torch.randn_like(layer.weight), bias=None)
    stock = type(layer)(
        layer.in_channels, layer.out_channels, layer.kernel_size, (3, 1), layer.padding, bias=False
    )
    stock.weight.data = twin.weight
    close(twin(x), stock(x))
    del layer
    gc.collect()
    close(twin(x), stock(x))
    assert stats().rankings == 1


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
def test_a_forward_that_another_library_has_wrapped_is_copied_with_its_wrapper(duplicate):
    stock, x = nn.ConvTranspose1d(2, 2, 3), torch.randn(1, 2, 5)
    layer = cet.convert(copy.deepcopy(stock))
    layer.old_forward, layer.forward = layer.forward, functools.partial(doubled, layer)
    twin = duplicate(layer)
    layer.weight.data.zero_()
    close(twin(x), 2 * stock(x))
    assert stats().rankings == 1


def test_a_forward_that_another_library_wrapped_first_is_left_in_place():
    layer, x = nn.ConvTranspose1d(2, 2, 3), torch.randn(1, 2, 5)
    layer.old_forward, layer.forward = layer.forward, functools.partial(doubled, layer)
    expected, lines = layer(x), []
    close(cet.convert(layer, report=lines.append)(x), expected)
    assert lines == ["ConvTranspose1d stays with PyTorch: something else has replaced its forward method"]


def doubled(layer, x):
    return 2 * layer.old_forward(x)


def test_a_deep_copy_of_a_parametrized_layer_is_its_own():
    layer, x = nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(2, 2, 3)), torch.randn(1, 2, 5)
    expected, twin = layer(x), copy.deepcopy(cet.convert(layer))
    layer.bias.data += 1
    close(twin(x), expected)
    assert stats().rankings == 1


@pytest.mark.gpu
def test_data_parallel_replicas_get_their_gradients_back_to_the_original():
    stock, x = mixed_model().eval().cuda(), torch.randn(4, 3, 7, 6, device="cuda")
    model = cet.convert(copy.deepcopy(stock))
    close(step(nn.DataParallel(model, [0, 0]), x), step(stock, x))
    assert stats().rankings == 8
    replica = nn.parallel.replicate(model, [0, 0])[1]
    model[4].weight = nn.Parameter(torch.zeros_like(model[4].weight))
    close(replica(x), stock(x))


@pytest.mark.parametrize("make", [mixed_model, released])
def test_a_converted_model_can_be_scripted_and_saved_and_stays_converted(make):
    model, x, file = make().eval(), torch.randn(2, 3, 7, 6), io.BytesIO()
    model = model if make is released else cet.convert(model)
    torch.jit.save(torch.jit.script(model), file)
    scripted = torch.jit.load(io.BytesIO(file.getvalue()))(x)
    assert not stats().rankings
    close(scripted, model(x))
    assert stats().rankings == sum(isinstance(each, nn.modules.conv._ConvNd) for each in model)


def test_forward_keeps_its_signature():
    stock = nn.ConvTranspose2d(2, 2, 3)
    assert inspect.signature(cet.convert(copy.deepcopy(stock)).forward) == inspect.signature(stock.forward)


@pytest.mark.parametrize("x_shape", [(2, 3, 2, 2), (2, 3, 2, 5), (0, 3, 5, 5)])
def test_an_empty_result_is_compiled_with_zero_gradients(x_shape):
    torch._dynamo.reset()
    layer, x = cet.convert(nn.ConvTranspose2d(3, 2, 3, padding=2)), torch.randn(x_shape, requires_grad=True)
    y = torch.compile(layer, backend="aot_eager", fullgraph=True)(x)
    assert y.shape == (x_shape[0], 2, x_shape[2] - 2, x_shape[3] - 2)
    operands = [x, *layer.parameters()]
    assert_close(torch.autograd.grad(y.sum(), operands), list(map(torch.zeros_like, operands)))


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv1d", [(1, 2, 5), (2, 3, 3)], {}),
        ("conv1d", [(1, 2, 2), (2, 2, 3)], {}),
        ("conv1d", [(1, 2, 5), (3, 1, 3)], {"groups": 2}),
        ("conv1d", [(1, 2, 5), (2, 2, 3), (3,)], {}),
        ("conv_transpose1d", [(1, 2, 5), (2, 2, 3)], {"output_padding": 1}),
        ("conv_transpose1d", [(1, 2, 2), (2, 2, 3)], {"padding": 3}),
    ],
)
def test_bad_arguments_get_pytorchs_own_error_when_compiled_too(name, shapes, options):
    torch._dynamo.reset()
    tensors = [torch.ones(shape) for shape in shapes]
    for wrap in (lambda function: function, torch.compile(backend="eager")):
        causes = []
        for library in (cet, F):
            with pytest.raises(RuntimeError) as caught:
                wrap(lambda library=library: getattr(library, name)(*tensors, **options))()
            # Dynamo turns any error into a RuntimeError, whose first line ends with the original.
            causes.append((caught.type, str(caught.value).splitlines()[0].rpartition("): got ")[2]))
        assert causes[0] == causes[1]


def test_the_flop_counter_counts_what_it_does_for_the_stock_model(device):
    stock = nn.Sequential(
        mixed_model(), nn.Conv2d(4, 8, (2, 3), padding="same", groups=2), nn.Conv2d(8, 8, 3, 2)
    )
    x, counts = torch.randn(2, 3, 7, 6, device=device), []
    for model in (stock.to(device), cet.convert(copy.deepcopy(stock))):
        with FlopCounterMode(display=False) as counter:
            model(x).sum().backward()
        counts.append({name: sum(by_operator.values()) for name, by_operator in counter.flop_counts.items()})
    assert counts[1] == counts[0]
    assert (counts[0]["Global"] > 0, stats().rankings) == (True, 14)


def test_the_profiler_shows_each_pass_with_its_shapes_and_time(device):
    model = cet.convert(nn.Sequential(nn.Conv2d(3, 8, 3), nn.ConvTranspose2d(8, 4, 2)).to(device))
    x = torch.randn(2, 3, 16, 16, device=device)
    frozen = cet.freeze(model[:1], x)
    step(model, x)
    with torch.profiler.profile(record_shapes=True) as profile:
        step(model, x)
        frozen(x)
    events = [event for event in profile.events() if event.name.startswith("convengine::")]
    events = [event for event in events if event.device_type == torch.autograd.DeviceType.CPU]
    assert [(event.name.removeprefix("convengine::"), event.input_shapes[0]) for event in events] == [
        ("conv", [2, 3, 16, 16]),
        ("deconv", [2, 8, 14, 14]),
        ("deconv_backward_data", [2, 4, 15, 15]),
        ("deconv_backward_filter", [2, 8, 14, 14]),
        ("conv_backward_filter", [2, 3, 16, 16]),
        ("graph", [2, 3, 16, 16]),
    ]
    assert all(event.cpu_time_total if device == "cpu" else event.device_time_total for event in events)


@pytest.mark.parametrize("way", ["function", "engine", "frozen"])
def test_a_new_thread_follows_set_num_threads(way):
    own, layer, x = engine(tuning_budget=0), nn.Conv2d(8, 8, 3).requires_grad_(False), torch.randn(1, 8, 9, 9)
    work = {
        "function": lambda: lambda: cet.conv2d(x, layer.weight, engine=own),
        "engine": lambda: lambda: own.conv(x, layer.weight),
        "frozen": lambda: functools.partial(cet.freeze(layer, x, own), x),
    }[way]
    before, default = torch.get_num_threads(), ThreadPoolExecutor().submit(ce.runtimes.thread_count).result()
    try:
        torch.set_num_threads(default + 1)
        call = work()
        call()
        ThreadPoolExecutor().submit(call).result()
    finally:
        torch.set_num_threads(before)
    assert own.stats().tunings == 1


class Subclass(torch.Tensor):
    pass


def operands(make):
    return make((1, 2, 5, 5)), make((3, 2, 3, 3))


HANDED_BACK = {
    "torch.complex64": lambda: operands(lambda shape: torch.randn(shape, dtype=torch.complex64)),
    "torch.int64": lambda: operands(lambda shape: torch.randint(5, shape)),
    "is a Subclass": lambda: operands(lambda shape: torch.randn(shape).as_subclass(Subclass)),
    "no strides": lambda: (torch.randn(1, 2, 5, 5).to_mkldnn(), torch.randn(3, 2, 3, 3)),
    "empty in another axis": lambda: (torch.randn(1, 0, 5, 5), torch.randn(3, 0, 3, 3)),
    "Python's integers": lambda: (*operands(torch.randn), None, torch.tensor(2)),
}


@pytest.mark.parametrize("reason", HANDED_BACK)
@pytest.mark.parametrize("has_engine", [False, True])
def test_each_call_that_stays_with_pytorch_is_counted_and_its_reason_logged_once(reason, has_engine, caplog):
    arguments, own = HANDED_BACK[reason](), engine() if has_engine else None
    with caplog.at_level(logging.INFO, "convengine"):
        for _ in range(3):
            assert_close(cet.conv2d(*arguments, engine=own).to_dense(), F.conv2d(*arguments).to_dense())
    assert (own or ce.default_engine()).stats() == type(stats())(handbacks=3)
    (record,) = caplog.records
    assert reason in record.getMessage()


def test_meta_tensors_give_a_meta_result_of_the_right_shape(caplog):
    y = cet.conv2d(*operands(lambda shape: torch.empty(shape, device="meta")), padding=1)
    assert (y.shape, y.is_meta, stats().handbacks) == ((1, 3, 5, 5), True, 1)
    assert "its input is on meta" in caplog.text


def test_a_call_that_pytorch_refuses_too_is_not_counted():
    with pytest.raises(RuntimeError, match="channels"):
        cet.conv2d(torch.ones(1, 2, 5, 5), torch.ones(3, 4, 3, 3))
    assert not stats().handbacks


@pytest.mark.parametrize("tool", ["export", "trace", "compile"])
def test_what_a_tracer_leaves_to_pytorch_is_counted_once_for_the_graph(tool, caplog):
    torch._dynamo.reset()
    dtype = torch.complex64 if tool == "compile" else torch.float32
    own, x = engine(), torch.randn(1, 2, 5, dtype=dtype)
    layer = cet.convert(nn.Conv1d(2, 2, 3, dtype=dtype), own)
    graph = {
        "export": lambda: torch.export.export(layer, (x,)).module(),
        "trace": lambda: torch.jit.trace(layer, x, check_trace=False),
        "compile": lambda: torch.compile(layer, backend="eager", fullgraph=True),
    }[tool]()
    for _ in range(2):
        assert_close(graph(x), F.conv1d(x, layer.weight, layer.bias))
    assert own.stats() == type(stats())(handbacks=1)
    assert ("complex64" if tool == "compile" else "exported or traced") in caplog.text


def test_equal_layers_compile_one_after_another():
    x = torch.randn(1, 2, 5, 5)
    for name in ("deconv", "deconv", "subclass", "subclass"):
        layer = LAYERS[name]()
        assert_close(torch.compile(cet.convert(copy.deepcopy(layer)), backend="eager")(x), layer(x))


@pytest.mark.parametrize("name", ["conv", "deconv"])
@pytest.mark.parametrize("way", ["convert", "freeze"])
def test_a_graph_traced_before_dispatch_depends_on_its_input(name, way):
    x, layer = torch.randn(1, 2, 5, 5), LAYERS[name]().requires_grad_(False)
    ours = cet.convert(copy.deepcopy(layer)) if way == "convert" else cet.freeze(layer, x)
    assert_close(make_fx(ours, pre_dispatch=True)(x)(2 * x), layer(2 * x))


def test_forward_mode_works_under_a_dispatch_mode():
    x, layer, own = torch.randn(1, 2, 5, 5), LAYERS["conv"](), engine()

    def tangents(model):
        y, pull_back = torch.func.vjp(model, x)
        return torch.func.linearize(model, x)[1](x), torch.func.linearize(pull_back, y.detach())[1](
            y.detach()
        )

    assert_close(tangents(cet.convert(copy.deepcopy(layer), own)), tangents(layer))
    assert own.stats().handbacks == 0


def test_a_deconv_works_inside_higher_order_operators():
    x, layer = torch.rand(1, 2, 5, 5, requires_grad=True), nn.ConvTranspose2d(2, 2, 3, stride=2)
    ours = cet.convert(copy.deepcopy(layer))
    assert_close(torch.cond(x.sum() > 0, lambda x: ours(x), lambda x: -ours(x), (x,)), layer(x))
    compiled = torch.compile(
        lambda x: checkpoint(ours, x, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    assert_close(compiled(x), layer(x))
    assert_close(ours(x[0], output_size=(12, 11)), layer(x[0], output_size=(12, 11)))


@pytest.mark.parametrize("transposed", [False, True])
def test_a_subclass_may_call_the_general_convolution(transposed):
    class General(nn.Conv2d):
        def forward(self, x):
            return torch.convolution(
                x, self.weight, None, [2, 1], [1, 0], [1, 2], transposed, [int(transposed), 0], 1
            )

    x, layer, own = torch.randn(1, 2, 5, 5), General(2, 2, 3), engine()
    expected = layer(x)
    assert_close(cet.convert(layer, own)(x), expected)
    assert own.stats().tunings + own.stats().rankings + own.stats().recalls == 1


def test_a_layer_that_convert_must_skip_is_counted(caplog):
    layer, own = LAYERS["conv"](), engine()
    layer.forward = functools.partial(layer.forward)
    cet.convert(layer, own)
    assert own.stats().handbacks == 1
    assert "replaced its forward method" in caplog.text


def test_a_forward_method_that_outlives_its_module_says_so():
    forward = cet.convert(LAYERS["deconv"]()).forward
    with pytest.raises(ce.ConvEngineError, match="keep the module"):
        forward(torch.ones(1, 2, 4, 4))
