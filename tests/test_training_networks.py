"""Whole networks train under the backend as they do in PyTorch, alone and on two ranks."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from torch import nn

from convengine.torch.capture.calls import tensors_in
from examples import train_digits
from tests.support import ROOT, engine
from tests.test_torch_architectures import BLOCKS, IMAGES, SHAPES, TIMM, TRANSFORMERS, library
from tests.torch_models import visits_of

pytestmark = pytest.mark.usefixtures("quick_torch")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def outcome(model, module, x, seeds=True):
    """The outputs, gradients and buffers of one step, by name."""
    if seeds:
        torch.manual_seed(1)
    module.zero_grad()
    outputs = {f"output {index}": y for index, y in enumerate(tensors_in(model(x)))}
    sum(y.sin().mean() for y in outputs.values()).backward()
    gradients = {name: each.grad for name, each in module.named_parameters() if each.grad is not None}
    return outputs | gradients | dict(module.named_buffers())


def assert_trains(stock, shapes=IMAGES, entry=lambda model: model):
    """In float64, where no rounding flips a ReLU, and on a GPU if there is one."""
    stock.to(DEVICE, torch.float64).train()
    with torch.no_grad():
        for parameter in stock.parameters():
            parameter.add_(0.2 * torch.rand_like(parameter) * (parameter.min() == parameter.max()))
    twin = copy.deepcopy(stock)
    model = torch.compile(entry(twin), backend="convengine")
    for shape in shapes:
        x = torch.randn(shape, dtype=torch.float64, device=DEVICE)
        torch.testing.assert_close(
            outcome(model, twin, x), outcome(entry(stock), stock, x), rtol=1e-6, atol=1e-8
        )
    folded = [visit.folded for visit in visits_of(model, x) if visit.folded]
    assert any(each.layers for each in folded)
    assert not [name for each in folded for name, _ in each.left if name in ("batch_norm", "group_norm")]


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    [
        "test_resnet",
        "test_efficientnet",
        "test_efficientnet_gn",
        "tf_mobilenetv3_small_minimal_100",
        "densenet121",
        "resnest14d",
    ],
)
def test_timm(name):
    noise = {"drop_path_rate": 0.3} if name.startswith("test") else {}
    assert_trains(
        library("timm").create_model(name, num_classes=10, drop_rate=0.2, **noise, **TIMM[name]), IMAGES[:1]
    )


@pytest.mark.long
@pytest.mark.parametrize("name", ["BitModel", "RegNetModel", "MobileNetV1Model"])
def test_transformers_at_two_sizes(name):
    kind = getattr(library("transformers"), name)
    assert_trains(kind(kind.config_class(**TRANSFORMERS[name])), SHAPES.get(name, IMAGES))


@pytest.mark.long
def test_a_detectors_backbone_with_frozen_norms():
    torchvision = library("torchvision")
    block, norm = torchvision.models.resnet.Bottleneck, torchvision.ops.FrozenBatchNorm2d
    assert_trains(torchvision.models.ResNet(block, [1] * 4, 10, norm_layer=norm), IMAGES[:1])


@pytest.mark.long
def test_a_decoder_from_diffusers():
    kinds = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    model = library("diffusers").AutoencoderKL(**BLOCKS, **kinds, latent_channels=3)
    assert_trains(model, [(2, 3, 8, 8), (3, 3, 6, 10)], lambda model: model.decode)


def small_network():
    norms = nn.BatchNorm2d(24), nn.SyncBatchNorm(24), nn.GroupNorm(4, 24)
    convs = nn.Conv2d(8, 24, 1, bias=False), nn.Conv2d(24, 24, 3, groups=24, bias=False), nn.Conv2d(24, 24, 3)
    return nn.Sequential(*(each for pair in zip(convs, norms, strict=True) for each in (*pair, nn.SiLU())))


@pytest.mark.parametrize("mean", [0, 1000])
def test_each_gradient_and_statistic_is_within_twice_pytorchs_error(mean):
    stock, x = small_network(), torch.randn(4, 8, 20, 20) + mean
    twin, wide, own = (
        copy.deepcopy(stock),
        copy.deepcopy(stock).double(),
        engine(selection="heuristic", precision="strict"),
    )
    found = outcome(torch.compile(twin, backend="convengine", options={"engine": own}), twin, x)
    theirs = outcome(stock, stock, x)
    for name, exact in outcome(wide, wide, x.double()).items():
        ours, pytorchs = ((each[name] - exact).double().norm() for each in (found, theirs))
        assert ours <= 2 * max(pytorchs, 2**-24 * exact.double().norm()), name


def test_deterministic_mode_gives_the_same_bits():
    stock, x, outcomes = small_network(), torch.randn(4, 8, 20, 20), []
    for twin in (copy.deepcopy(stock), stock):
        model = torch.compile(twin, backend="convengine", options={"engine": engine(deterministic=True)})
        outcomes.append(outcome(model, twin, x))
    torch.testing.assert_close(*outcomes, rtol=0, atol=0)


def on_two_ranks(*arguments):
    launcher = sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"
    command = [*launcher, "--nproc-per-node=2", *arguments]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=240, check=False)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]


@pytest.mark.long
def test_digits_follow_the_same_loss_curve_on_two_ranks():
    command = "-m", train_digits.__name__, "--epochs=3", "--device=cpu"
    runs = [on_two_ranks(*command, *flag) for flag in (["--compile"], [])]
    ours, theirs = (sorted(rank["losses"] for rank in ranks) for ranks in runs)
    assert ours != theirs  # The fused norms round differently.
    torch.testing.assert_close(ours, theirs, rtol=0.02, atol=0)
    assert all(losses[-1] < losses[0] / 3 for losses in ours)


@pytest.mark.long
def test_buckets_are_reduced_while_the_backward_pass_goes_on(tmp_path):
    (script := tmp_path / "buckets.py").write_text("""if True:
        import copy, json, torch, torch.distributed.nn, convengine.torch as cet
        from torch import distributed, nn
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
        distributed.init_process_group("gloo")
        layers = [each for _ in range(4) for each in (nn.Conv2d(192, 192, 3), nn.BatchNorm2d(192), nn.SiLU())]
        model = nn.Sequential(*layers).double()
        models = copy.deepcopy(model), torch.compile(model, backend="convengine")
        stock, model = (nn.parallel.DistributedDataParallel(each, bucket_cap_mb=1) for each in models)
        events, x = [], torch.randn(2, 192, 11, 11).double().requires_grad_()
        model.register_comm_hook(None, lambda _, bucket: events.append(0) or allreduce_hook(None, bucket))
        x.register_hook(lambda gradient: events.append("end"))
        for each in (stock, model) * 3:
            events.clear()
            each(x).sin().sum().backward()
        torch.testing.assert_close(*([p.grad for p in each.parameters()] for each in (model, stock)))
        fused = cet.explain(model, x).count("forward and backward")
        print(json.dumps({"early": events.index("end"), "fused": fused}) + "\\n", end="")
        del model, stock, each
        distributed.destroy_process_group()
    """)
    ranks = on_two_ranks(str(script))
    assert [(rank["early"] >= 2, rank["fused"]) for rank in ranks] == [(True, 4)] * 2
