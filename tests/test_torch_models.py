"""`convert`."""

import copy
import gc
import json
import subprocess
import sys
import weakref

import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import convengine as ce
import convengine.torch as cet
from benchmarks.checks import calibrated, dependence
from benchmarks.networks import images
from examples import train_digits
from tests.support import ROOT, engine, run_python
from tests.torch_models import assert_same_network, close, mixed_model, reloaded, step

pytestmark = pytest.mark.usefixtures("quick_torch")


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


@pytest.mark.long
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
