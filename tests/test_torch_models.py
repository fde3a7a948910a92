"""`convert` and `freeze`."""

import copy
import gc
import io
import json
import subprocess
import sys
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convengine as ce
import convengine.torch as cet
from benchmarks.checks import calibrated, dependence, require_same_output
from benchmarks.networks import NETWORKS, images
from convengine.torch.frozen import FrozenConv
from examples import train_digits
from tests.support import ROOT, engine, run_python


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setenv("CONVENGINE_SELECTION", "heuristic")
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    torch.manual_seed(0)


class Centred(nn.Conv2d):
    def forward(self, x):
        return F.conv2d(x, self.weight - self.weight.mean(), self.bias, padding=1)


def mixed_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, padding_mode="reflect"),
        nn.BatchNorm2d(8),
        nn.ReLU(inplace=True),
        Centred(8, 8, 3),
        nn.ConvTranspose2d(8, 4, 3, stride=2, output_padding=1, groups=2),
        nn.BatchNorm2d(4),
        nn.LeakyReLU(0.3),
    )


def step(model, x):
    y = model(x)
    return y, *torch.autograd.grad(y.square().mean(), list(model.parameters()))


def close(found, expected):
    assert_close(found, expected, rtol=1e-3, atol=1e-4)


def assert_same_network(ours, stock, x):
    """By a measure that an output which ignores its input would fail."""
    with torch.no_grad():
        found, expected, other = ours(x.clone()), stock(x.clone()), stock(-x)
    assert found.shape == expected.shape
    require_same_output("the network", found, expected, expected, other)
    assert_close(found, expected, rtol=0, atol=1e-3 * float(expected.abs().max()))


def reloaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def test_a_converted_model_is_the_same_model(device):
    stock, x, own = (
        mixed_model().to(device),
        torch.randn(2, 3, 7, 6, device=device),
        engine(selection="heuristic"),
    )
    model, seen = copy.deepcopy(stock), []
    model[0].register_forward_hook(lambda *arguments: seen.append(arguments[2].shape))
    parameters = list(model.parameters())
    assert cet.convert(model, own) is model
    assert [id(p) for p in model.parameters()] == [id(p) for p in parameters]
    assert [type(m) for m in model.modules()] == [type(m) for m in stock.modules()]
    assert_close(model.state_dict(), stock.state_dict())
    close(step(model, x), step(stock, x))
    assert (own.stats().rankings, seen) == (8, [(2, 8, 7, 6)])
    dependence(model(x), model(-x))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, reloaded])
@pytest.mark.parametrize("has_engine", [False, True])
def test_a_copy_has_its_own_weights_and_outlives_the_original(duplicate, has_engine):
    stock, x = mixed_model(), torch.randn(2, 3, 7, 6)
    model = cet.convert(copy.deepcopy(stock), engine(selection="heuristic") if has_engine else None)
    twin, gone = duplicate(model), weakref.ref(model[4].weight)
    gc.disable()
    try:
        del model
        assert gone() is None
    finally:
        gc.enable()
    close(step(twin, x), step(stock, x))
    assert (twin[0]._conv_forward.engine or ce.default_engine()).stats().rankings == 8


def test_parametrizations_and_output_size_still_work():
    deconv, x = (
        nn.utils.parametrizations.weight_norm(nn.ConvTranspose1d(4, 4, 3, stride=2)),
        torch.randn(1, 4, 5),
    )
    expected = deconv(x, output_size=[12])
    close(cet.convert(deconv)(x, output_size=[12]), expected)
    close(nn.utils.parametrize.remove_parametrizations(deconv, "weight")(x, output_size=[12]), expected)
    assert ce.default_engine().stats().rankings == 1


def test_convert_reports_what_stays_with_pytorch():
    lines = []
    model = nn.Sequential(
        nn.Conv1d(1, 1, 1, dtype=torch.complex64), nn.Conv1d(1, 1, 1, device="meta"), nn.Conv1d(1, 1, 1)
    )
    cet.convert(model, report=lines.append)
    assert lines == [
        "0 stays with PyTorch: its weights are torch.complex64",
        "1 stays with PyTorch: its weights are on meta",
    ]


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing(use_reentrant, device):
    stock, x = mixed_model().to(device), torch.randn(2, 3, 7, 6, device=device, requires_grad=True)
    model = cet.convert(copy.deepcopy(stock))
    checkpoint(model, x, use_reentrant=use_reentrant).square().mean().backward()
    close([p.grad for p in model.parameters()], list(step(stock, x)[1:]))


@pytest.mark.parametrize(("backend", "has_engine"), [("aot_eager", True), ("inductor", False)])
def test_compiling_has_no_graph_break_and_runs_our_kernels(backend, has_engine, device):
    torch._dynamo.reset()
    stock, own = mixed_model().to(device), engine(selection="heuristic") if has_engine else None
    if backend == "inductor":  # Nothing but convolutions, so that it compiles little.
        stock = nn.Sequential(nn.Conv2d(3, 8, 3, bias=False), nn.ConvTranspose2d(8, 4, 2, bias=False)).to(
            device
        )
    model = torch.compile(cet.convert(copy.deepcopy(stock), own), backend=backend, fullgraph=True)
    for extent in (7, 9):  # The second makes the shapes dynamic.
        x = torch.randn(2, 3, extent, 6, device=device)
        close(step(model, x), step(stock, x))
    assert (own or ce.default_engine()).stats().rankings >= 10


def test_compiled_autograd_takes_an_eager_forward_pass():
    torch._dynamo.reset()
    stock, x = nn.Conv2d(3, 8, 3), torch.randn(2, 3, 7, 6)
    model = cet.convert(copy.deepcopy(stock))
    loss = model(x).square().mean()
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="eager")):
        loss.backward()
    close([p.grad for p in model.parameters()], list(step(stock, x)[1:]))


def test_what_is_exported_runs_without_convengine():
    stock, x = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6)
    exported = torch.export.export(cet.convert(copy.deepcopy(stock)), (x,))
    assert_same_network(exported.module(), stock, x)
    assert "convengine" not in exported.graph_module.code


def test_dataloader_workers_convolve_after_the_parent_has():
    code = """
        import torch, convengine.torch as cet
        model = cet.convert(torch.nn.Conv2d(16, 16, 3)).requires_grad_(False)
        images, collate = torch.randn(4, 16, 40, 40), lambda batch: model(torch.stack(batch))
        expected = model(images)
        loader = torch.utils.data.DataLoader(images, 2, num_workers=2, timeout=100, collate_fn=collate)
        print(torch.allclose(torch.cat(list(loader)), expected, atol=1e-4))
    """
    assert run_python(code) == "True\n"


def test_training_on_digits_follows_pytorchs_loss_curve():
    ours, theirs = (train_digits.train(epochs=3, converted=converted) for converted in (True, False))
    assert ours[-1] < ours[0] / 3
    assert ours == pytest.approx(theirs, rel=0.02)
    assert ce.default_engine().stats().rankings >= 5


def test_two_ranks_share_one_store_and_tune_each_problem_once(monkeypatch):
    monkeypatch.delenv("CONVENGINE_SELECTION")
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [*launcher, "--nproc-per-node=2", "-m", "examples.train_digits", "--epochs=2", "--device=cpu"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    ranks = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    assert [rank["tunings"] + rank["recalls"] for rank in ranks] == [8, 8]
    assert sum(rank["tunings"] for rank in ranks) == 8
    assert all(rank["losses"][1] < rank["losses"][0] for rank in ranks)


def frozen_convs(model):
    return [module for module in model.modules() if isinstance(module, FrozenConv)]


def test_freezing_folds_and_fuses_and_leaves_the_original_alone(device):
    model, x = calibrated(mixed_model(), images(4, 7)).to(device), torch.randn(2, 3, 7, 6, device=device)
    before = copy.deepcopy(model.state_dict())
    frozen = cet.freeze(model.train(), (x,))
    assert model.training
    assert_close(model.state_dict(), before)
    assert [(conv.activation, conv.alpha) for conv in frozen_convs(frozen)] == [
        ("relu", None),
        ("leaky_relu", 0.3),
    ]
    assert not any(isinstance(module, nn.BatchNorm2d) for module in frozen.modules())
    other = torch.randn(3, 3, 9, 9, device=device)
    for each in (frozen, copy.deepcopy(frozen), reloaded(frozen)):
        close(each(other), model.eval()(other))
    dependence(model(other), model(-other))
    close(frozen.double()(other.double()), model.double()(other.double()))


@pytest.mark.parametrize(
    ("after", "fused"),
    [
        (nn.Hardswish(), "hardswish"),
        (nn.Hardsigmoid(), "hardsigmoid"),
        (nn.Mish(), "mish"),
        (nn.GELU("tanh"), "gelu_tanh"),
        (nn.Hardtanh(-0.1, 0.3), "clip"),
        (lambda y: F.hardtanh(y, max_val=0.2), "clip"),
        (lambda y: y.clip(max=0.2), None),
    ],
)
def test_freezing_fuses_the_activations_of_mobile_networks(after, fused):
    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.after = nn.Conv2d(3, 4, 3), after

        def forward(self, x):
            return self.after(self.conv(x))

    model, x = Layer(), 4 * torch.randn(2, 3, 7, 6)
    frozen = cet.freeze(model, x)
    assert [conv.activation for conv in frozen_convs(frozen)] == [fused]
    close(frozen(x), model(x))
    close(frozen(x[0]), model(x[0]))  # Without a batch axis, it is computed in steps.


@pytest.mark.parametrize("name", NETWORKS)
def test_the_benchmarks_networks_freeze(name, device):
    model, x = calibrated(NETWORKS[name](), images(8, 32)).to(device), images(1, 32, device)
    frozen = cet.freeze(
        model, x, engine(selection="heuristic", backends=["simd"]) if device == "cpu" else None
    )
    assert not any(isinstance(module, nn.BatchNorm2d | nn.Conv2d) for module in frozen.modules())
    assert_same_network(frozen, model, -x)


@pytest.mark.parametrize("family", ["ResNet", "ConvNext", "MobileNetV2"])
def test_stock_transformers_models_freeze(family):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_sizes": [16, 32], "depths": [1, 2], "num_stages": 2, "depth_multiplier": 0.25}
    model = getattr(transformers, f"{family}Model")(getattr(transformers, f"{family}Config")(**sizes))
    for name, parameter in model.named_parameters():
        if "layer_scale" in name:  # At its first value of 1e-6, a ConvNeXt's blocks would not show.
            parameter.detach().fill_(5)
    model, x = calibrated(model, images(8, 32)), torch.randn(2, 3, 32, 32)
    frozen = cet.freeze(model, {"pixel_values": x[:1]})
    # MobileNetV2's layers work out their padding from the input's size, which no graph can follow.
    gone = nn.Conv2d if family == "MobileNetV2" else nn.BatchNorm2d | nn.Conv2d | nn.Linear
    assert not any(isinstance(module, gone) for module in frozen.modules())
    close(frozen(x).last_hidden_state, model(x).last_hidden_state)
    assert_same_network(lambda x: frozen(x)[0], lambda x: model(x)[0], x)
    assert frozen.config.model_type == model.config.model_type


class Awkward(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.conv, self.norm, self.kept = (
            body,
            nn.Conv2d(4, 4, 3, padding=1),
            nn.BatchNorm2d(4, eps=0.1),
            [],
        )
        self.batchwise = nn.BatchNorm2d(4, track_running_stats=False)

    def forward(self, x):
        return self.body(self, x)


def used_twice(m, x):
    y = m.conv(x)
    return m.norm(y).relu() + y


def changed_in_place_meanwhile(m, x):
    y = m.conv(x)
    x.mul_(2)
    return y + x


def summed_into_the_other(m, x):
    other = x * 2
    other.add_(m.conv(x))
    return other


def keeps_state(m, x):
    m.kept.append(m.conv(x))
    return m.kept[-1]


@pytest.mark.parametrize(
    "body",
    [
        used_twice,
        changed_in_place_meanwhile,
        summed_into_the_other,
        keeps_state,
        lambda m, x: F.gelu(m.norm(m.conv(m.conv(x))), approximate="tanh"),
        lambda m, x: F.elu(x.mean((2, 3), keepdim=True) + m.norm(m.conv(x)), alpha=2),
        lambda m, x: F.leaky_relu(torch.add(x, m.conv(x), alpha=3), 0.5),
        lambda m, x: m.batchwise(m.conv(x)),
        lambda m, x: F.batch_norm(m.conv(x), m.norm.running_mean, m.norm.running_var, training=True),
        lambda m, x: m.conv(x).view(x.shape[0], -1),
        lambda m, x: m.conv(x).view(len(x), -1) if x.sum() > -1e9 else x,
    ],
)
def test_freezing_keeps_the_meaning_of_awkward_code(body):
    x = torch.randn(3, 4, 6, 6)
    model = calibrated(Awkward(body), 2 * x + 1).requires_grad_(False)
    model.kept.clear()
    frozen = cet.freeze(model, torch.randn(2, 4, 5, 5))
    assert frozen_convs(frozen)
    assert_close(frozen(x.clone()), model(x.clone()), rtol=1e-5, atol=1e-5)
    assert len(frozen.kept) == 2 * len(model.kept)
    dependence(model(x.clone()), model(-x))


def test_a_frozen_model_keeps_hooks_and_takes_autocast_gradients_and_new_weights():
    model, x, seen = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6), []
    model[1].register_forward_hook(lambda *arguments: seen.append(1))
    frozen = cet.freeze(model, x)
    seen.clear()
    close(*(torch.autograd.grad(m(x.requires_grad_()).sum(), x) for m in (frozen, model)))
    assert len(seen) == 2
    with torch.autocast("cpu"):
        assert frozen(x.detach()).dtype is torch.bfloat16
    for parameter in model.parameters():
        parameter.detach().normal_()
    frozen.load_state_dict(cet.freeze(model, x.detach()).state_dict())
    assert_same_network(frozen, model, x.detach())


def test_to_renews_a_frozen_layers_snapshot_of_its_weights():
    layer, x = nn.Conv2d(3, 4, 3, bias=False), torch.randn(2, 3, 7, 6)
    frozen = cet.freeze(layer, x)
    frozen.weight.neg_()
    close(frozen(x), layer(x))
    close(frozen.to("cpu")(x), -layer(x))


def test_a_graph_that_disagrees_with_the_original_is_given_up(monkeypatch):
    def fold_wrongly(conv, *terms, fold=FrozenConv.fold):
        fold(conv, *terms)
        conv.weight *= 1.005

    monkeypatch.setattr(FrozenConv, "fold", fold_wrongly)
    model, x = calibrated(mixed_model(), images(4, 7)), torch.randn(2, 3, 7, 6)
    with pytest.warns(ce.ConvEngineWarning, match="nothing is folded or fused.*differs from the original's"):
        frozen = cet.freeze(model, x)
    assert_same_network(frozen, model, x)
