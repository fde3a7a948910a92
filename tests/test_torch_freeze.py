"""`freeze` gives the same model."""

import copy
import dataclasses
import gc
import inspect

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, prune
from torch.testing import assert_close

import convengine as ce
import convengine.torch as cet
from benchmarks.checks import calibrated
from benchmarks.networks import images
from convengine.torch import agreement
from convengine.torch.capture.snapshot import Snapshot
from tests.support import engine
from tests.torch_models import (
    Block,
    assert_same_network,
    close,
    left_to_pytorch,
    mixed_model,
    reloaded,
    steps_of,
    visits_of,
)

pytestmark = pytest.mark.usefixtures("quick_torch")


def test_a_frozen_model_has_the_originals_class_and_state_and_leaves_it_alone(device):
    model, x = calibrated(mixed_model(), images(4, 7)).to(device), torch.randn(2, 3, 7, 6, device=device)
    before = copy.deepcopy(model.state_dict())
    frozen = cet.freeze(model.train(), (x,))
    assert (model.training, frozen.training) == (True, False)
    assert [type(each) for each in frozen.modules()] == [type(each) for each in model.modules()]
    assert list(dict(frozen.named_parameters())) == list(dict(model.named_parameters()))
    assert inspect.signature(frozen.forward) == inspect.signature(model.forward)
    for each in (model, frozen):
        assert_close(each.state_dict(), before, rtol=0, atol=0)
    assert_same_network(frozen, model.eval(), torch.randn(3, 3, 9, 9, device=device))
    assert left_to_pytorch(visits_of(frozen)) == set()
    assert len(visits_of(frozen)) == 1
    assert frozen(x[:0]).shape == model(x[:0]).shape


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, reloaded, lambda model: model.double()])
@pytest.mark.sampled(3)
def test_a_copy_is_as_fused_and_has_its_own_weights(duplicate):
    model, x = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6)
    twin = duplicate(cet.freeze(model, x))
    x = x.to(twin[0].weight.dtype)
    gc.collect()
    assert_same_network(twin, model.to(x.dtype), x)
    twin.load_state_dict((model := calibrated(mixed_model(), images(4, 7)).to(x.dtype)).state_dict())
    assert_same_network(twin, model, x)
    assert (left_to_pytorch(visits_of(twin)), ce.default_engine().stats().unfused) == (set(), 0)


def test_no_new_size_or_mode_compiles_again(device):
    model = nn.Sequential(
        nn.Conv2d(3, 16, 3, 2), nn.MaxPool2d(3, 2, 1), nn.Conv2d(16, 16, 1), nn.AdaptiveAvgPool2d(1)
    ).to(device)
    with torch.inference_mode():
        frozen = cet.freeze(model, torch.randn(1, 3, 100, 100, device=device))
    with torch.compiler.set_stance("fail_on_recompile"):
        for mode, extents in (
            (torch.no_grad, (9, 8)),
            (torch.inference_mode, (150, 90)),
            (torch.no_grad, (33, 33)),
        ):
            with mode():
                close(frozen(x := torch.randn(1, 3, *extents, device=device)), model(x))
            assert not visits_of(frozen)[0].has_prepared


class Doubling(nn.BatchNorm2d):
    def forward(self, x):
        return 2 * x


CHANGES = {
    "attribute": lambda m: setattr(m, "gain", 2.0),
    "list": lambda m: m.kept.append(3.0),
    "hook": lambda m: m.norm.register_forward_pre_hook(lambda _, inputs: inputs[0] + 1),
    "stride": lambda m: setattr(m.conv, "stride", (2, 2)),
    "values": lambda m: m.conv.weight.data.neg_(),
    "view": lambda m: setattr(m.conv.weight, "data", m.conv.weight.transpose(2, 3)),
    "no bias": lambda m: setattr(m.conv, "bias", None),
    "module": lambda m: setattr(m, "norm", nn.Tanh()),
    "class": lambda m: setattr(m.norm, "__class__", Doubling),
    "type": lambda m: m.conv.double(),
    "mode": lambda m: m.train(),
}


@torch.no_grad()
@pytest.mark.parametrize(
    "names", [*([name] for name in CHANGES), ["attribute", "hook", "stride", "no bias", "mode"]], ids="+".join
)
@pytest.mark.sampled(2)
def test_what_changes_later_counts(names):
    model = Block(lambda m, x: m.norm(m.conv(x.to(m.conv.weight.dtype)).float()) * m.gain + sum(m.kept))
    x, seen = torch.randn(2, 4, 5, 5), []
    model.conv.register_forward_hook(lambda *arguments: seen.append(arguments[2]))
    frozen = cet.freeze(model, x)
    for name in names:
        seen.clear()
        CHANGES[name](model), CHANGES[name](frozen)
        close(frozen(x), model(x))
        close(*seen)
    close(frozen.state_dict(), model.state_dict())


@torch.no_grad()
def test_no_guard_is_kept_for_a_layer_and_a_layers_new_engine_still_counts(monkeypatch):
    kept, needed, x = [], Snapshot.needed_guards, torch.randn(2, 4, 5, 5)

    def noting(snapshot, root, guards):
        flags = needed(snapshot, root, guards)
        kept.extend(guard.name for guard, flag in zip(guards, flags, strict=True) if flag)
        return flags

    monkeypatch.setattr(Snapshot, "needed_guards", noting)
    stock, own = nn.Sequential(nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 3)), engine(selection="heuristic")
    frozen = cet.freeze(stock, x, engine(selection="heuristic"))
    assert kept
    assert not [name for name in kept if "_conv_forward" in name]
    cet.convert(frozen[1], own)
    close(frozen(x), stock(x))
    assert own.stats().rankings == 1


@pytest.mark.parametrize("trains", ["input", "weights", "attribute"])
def test_gradients_are_the_originals(trains):
    model, x = Block(lambda m, x: m.conv(x * m.gain)), torch.randn(2, 4, 5, 5)
    frozen = cet.freeze(model, x)
    model.gain = frozen.gain = torch.ones(4, 1, 1)
    pick = lambda m: {"input": x, "weights": m.conv.weight, "attribute": m.gain}[trains].requires_grad_()  # noqa: E731
    close(
        *(torch.autograd.grad(inputs=pick(each), outputs=each(x).square().sum()) for each in (frozen, model))
    )
    assert "gradient" in cet.explain(frozen)
    assert ce.default_engine().stats().unfused == 1


def test_inference_mode_keeps_writes_to_containers_and_state():
    class Streaming(Block):
        def forward(self, x, same, cache):
            self.state += self.conv(x).mean() * (x is same)
            cache["y"] = self.conv(x) + self.state + cache.get("y", 0)
            return cache["y"]

    model, x = Streaming(), torch.randn(2, 4, 5, 5)
    sides = [(model, {}), (cet.freeze(model, (x, x, {})), {})]
    with torch.inference_mode():
        for each, cache in sides:
            each.state, y = torch.zeros(1, 4, 1, 1), x.clone()
            for _ in range(3):
                each(y, y, cache)
    close(*((each.state, cache) for each, cache in sides))


def test_numpys_noise_is_numpys_and_odd_buffers_and_outputs_pass_the_check():
    def body(m, x):
        y = m.conv(x) * m.scale + torch.from_numpy(np.random.randn(5)).float()
        return (y + m.mask).softmax(-1).numpy()[:, ::-1]

    model, x, results = Block(body), torch.randn(2, 4, 5, 5), []
    model.register_buffer("scale", torch.tensor(0.3).expand(4, 1, 1))
    model.register_buffer("mask", torch.full((5, 5), -torch.inf).triu(1))
    for each in (model, cet.freeze(model, x)):
        np.random.seed(0)
        with torch.no_grad():
            results.append(each(x).copy())
    close(*results)
    agreement.disturb(model, has_tf32=False)
    assert (model.mask.isnan().any(), bool((model.scale != 0.3).all())) == (False, True)


class FixedNorm(nn.Module):
    """A batch norm as detectors write it."""

    def __init__(self):
        super().__init__()
        for name in ("weight", "bias", "running_mean", "running_var"):
            self.register_buffer(name, torch.rand(4) + 0.5)

    def forward(self, x):
        scale = (self.weight * (self.running_var + 1e-5).rsqrt()).reshape(1, -1, 1, 1)
        return x * scale + (self.bias.reshape(1, -1, 1, 1) - self.running_mean.reshape(1, -1, 1, 1) * scale)


class Standardised(nn.Conv2d):
    def forward(self, x, scale=None):
        weight = F.batch_norm(self.weight.reshape(1, 4, -1), None, None, training=True).reshape_as(
            self.weight
        )
        pads = [max(2 - (extent - 1) % 2, 0) for extent in x.shape[2:]]
        x = F.pad(x, (pads[1] // 2, pads[1] - pads[1] // 2, pads[0] // 2, pads[0] - pads[0] // 2))
        return F.conv2d(x, weight, None, 2)


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_weights_that_are_computed_are_folded():
    wrappers = (
        nn.utils.weight_norm,
        nn.utils.spectral_norm,
        parametrizations.weight_norm,
        parametrizations.spectral_norm,
        lambda conv: prune.l1_unstructured(conv, "weight", 0.5),
    )
    convs = [*(wrap(nn.Conv2d(4, 4, 3, padding=1)) for wrap in wrappers), Standardised(4, 4, 3)]
    model = nn.Sequential(*(each for conv in convs for each in (conv, FixedNorm(), nn.ReLU())))
    model(x := 9 * torch.randn(2, 4, 8, 9).contiguous(memory_format=torch.channels_last))
    frozen = cet.freeze(model, x)
    close(frozen(x), model.eval()(x))
    assert not left_to_pytorch(visits_of(frozen))
    assert [each.split()[0] for each in steps_of(visits_of(frozen)) if "copy" not in each] == ["conv"] * 6
    close(frozen[0].weight, model[0].weight)


class Coder(Block):
    def decode(self, z, gain=2):
        return {"sample": self.conv(z) * gain}


def test_other_methods_freeze_one_after_another():
    model, x = Coder(lambda m, x: m.decode(x)["sample"].relu()), torch.randn(2, 4, 5, 5)
    close(cet.freeze(model, {"z": x}, method="decode").decode(x, gain=3), model.decode(x, 3))
    both = copy.deepcopy(cet.freeze(cet.freeze(model, x, method="decode"), x))
    close((both(x), both.decode(x)), (model(x), model.decode(x)))
    assert [line.split()[0] for line in cet.explain(both).splitlines() if " took " in line] == [
        "decode",
        "forward",
    ]
    assert "activation=relu" in steps_of(visits_of(both))[0]
    for name in ("encode", "conv", 3):
        with pytest.raises(ce.ArgumentError, match="expected the name of a method of Coder"):
            cet.freeze(model, x, method=name)


@pytest.mark.parametrize("fullgraph", [False, True])
def test_compiling_a_frozen_model_keeps_its_graphs_unless_it_must_be_one_graph(fullgraph):
    model, x = Block(), torch.randn(2, 4, 5, 5)
    frozen = cet.freeze(model, x)
    frozen(x)
    frozen.forward.__self__.trip = None
    close(torch.compile(lambda x: frozen(x) + 1, backend="aot_eager", fullgraph=fullgraph)(x), model(x) + 1)
    assert ce.default_engine().stats().unfused == fullgraph
    assert fullgraph or not visits_of(frozen)[0].has_prepared


@pytest.mark.gpu
@pytest.mark.parametrize("is_moved", [False, True])
def test_a_frozen_model_can_be_captured_in_a_cuda_graph(is_moved):
    model, x = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6)
    expected, graph = model(-x), torch.cuda.CUDAGraph()
    if is_moved:
        frozen = cet.freeze(model, x).cuda()
        frozen(x := x.cuda())
    else:
        frozen = cet.freeze(model.cuda(), x := x.cuda())
    with torch.cuda.graph(graph):
        y = frozen(x)
    x.neg_()
    graph.replay()
    close(y.cpu(), expected)
    assert len(visits_of(frozen)[0].folded.runs) == 1
    frozen[0].weight.data.neg_()
    close(frozen(-x).cpu(), expected)


def test_bad_input_gets_the_originals_error():
    frozen = cet.freeze(Block(), torch.randn(2, 4, 5, 5))
    with pytest.raises(RuntimeError, match="to have 4 channels, but got 3"):
        frozen(torch.randn(2, 3, 5, 5))


@dataclasses.dataclass
class Result:
    value: object


@pytest.mark.parametrize(
    ("dtype", "finish", "error"),
    [
        (torch.float32, lambda y: y, 1e-3),
        (torch.bfloat16, lambda y: y, 0.08),
        (torch.float32, lambda y: {"boxes": [Result(y)]}, 0.01),
        (torch.float32, lambda y: Result((20 * y).long()), 0.01),
    ],
)
def test_a_capture_that_disagrees_with_the_original_is_given_up(dtype, finish, error):
    model = Block(lambda m, x: finish(m.conv(x) * (1 + error * torch.compiler.is_compiling()))).to(dtype)
    with pytest.warns(ce.ConvEngineWarning, match="nothing is folded or fused.*differs from the original's"):
        frozen = cet.freeze(model, x := torch.randn(2, 4, 9, 9, dtype=dtype))
    close(*(agreement.outputs_of(each(x)) for each in (frozen, model)), rtol=error / 4, atol=error / 8)
    assert "ran as Python, with converted convolutions, because" in cet.explain(frozen)


def test_explain_names_what_is_fused_what_is_left_and_where_python_takes_over():
    def body(m, x):
        y = m.norm(m.conv(x)).relu().cumsum(1)
        return m.conv(y) if y.sum() > 0 else y

    frozen = cet.freeze(Block(body), x := torch.randn(2, 4, 5, 5))
    assert "activation=relu" in cet.explain(frozen)
    text = cet.explain(frozen, x)
    for part in (
        "in graphs",
        "1 x cumsum: a graph has no such node",
        "Python takes over",
        "part 2 of 2",
        "  conv  ",
    ):
        assert part in text


@pytest.mark.parametrize("is_terminal", [False, True])
def test_tuning_shows_a_progress_bar_only_on_a_terminal(is_terminal, monkeypatch, capsys):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    cet.freeze(Block(), torch.randn(2, 4, 5, 5), engine(tuning_budget=0))
    out, err = capsys.readouterr()
    assert (out, "freezing: 1 tuned" in err, bool(err)) == ("", is_terminal, is_terminal)


@pytest.mark.long
def test_a_transformers_model_saves_and_loads(tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(depths=[1, 1], hidden_sizes=[16, 32], embedding_size=8)
    model, x = calibrated(transformers.ResNetModel(config), images(8, 32)), torch.randn(2, 3, 32, 32)
    frozen = cet.freeze(model, {"pixel_values": x})
    assert not left_to_pytorch(visits_of(frozen))
    frozen.save_pretrained(tmp_path)
    for each in (frozen, transformers.ResNetModel.from_pretrained(tmp_path)):
        assert_same_network(lambda x, each=each: each(x)[0], lambda x: model(x)[0], x)
