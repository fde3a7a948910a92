"""The examples and the benchmark run, and are right."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import convengine as ce
from benchmarks import models
from benchmarks.checks import dependence, require_same_output
from benchmarks.networks import NETWORKS
from benchmarks.sides import Sides
from convengine.backend import Layout
from convengine.cli.workloads import Layer
from examples import select_a_sort
from examples.classify import __main__ as classify
from examples.classify import assets
from examples.classify.resnet import ResNet18
from examples.native_call import __main__ as native_call
from tests.support import ROOT, engine, run_python


def pytorch_logits(weights, image):
    """ResNet-18 as it is usually written, with its batch norms, in float64."""
    p = {name: torch.tensor(array).double() for name, array in weights.items()}

    def layer(x, conv, norm, stride=1):
        x = F.conv2d(x, p[f"{conv}.weight"], stride=stride, padding=p[f"{conv}.weight"].shape[2] // 2)
        return F.batch_norm(
            x, *(p[f"{norm}.{name}"] for name in ("running_mean", "running_var", "weight", "bias"))
        )

    x = F.max_pool2d(layer(torch.tensor(image).double(), "conv1", "bn1", 2).relu(), 3, 2, 1)
    for block in (f"layer{stage}.{index}" for stage in range(1, 5) for index in range(2)):
        stride = 2 if f"{block}.downsample.0.weight" in p else 1
        y = layer(layer(x, f"{block}.conv1", f"{block}.bn1", stride).relu(), f"{block}.conv2", f"{block}.bn2")
        x = (y + (layer(x, f"{block}.downsample.0", f"{block}.downsample.1", 2) if stride == 2 else x)).relu()
    return F.linear(x.mean((2, 3)), p["fc.weight"], p["fc.bias"]).numpy()


@pytest.mark.parametrize("source", ["pretrained", "seeded"])
def test_the_classifiers_logits_are_pytorchs(source, device):
    try:
        weights, names = assets.download() if source == "pretrained" else assets.seeded()
    except Exception as error:
        pytest.skip(f"the pretrained model cannot be fetched: {type(error).__name__}")
    config = ce.Config.load(ROOT / "configs" / ("cpu.toml" if device == "cpu" else "cuda.toml"))
    network, image = ResNet18(ce.Engine(config), weights), assets.load_image(assets.sample_photograph())
    logits, expected = network(image), pytorch_logits(weights, image)
    assert np.abs(logits - expected).max() <= 5e-5 * np.abs(expected).max()
    dependence(torch.tensor(logits), torch.tensor(network(-image)))
    assert {layer.plan.backend for layer in network.layers.values()} <= set(config.backends) - {"reference"}
    assert source == "seeded" or names[logits.argmax()] == "Egyptian cat"


def test_without_a_network_or_pytorch_the_classifier_says_so_and_runs(tmp_path):
    code = """
        import sys
        sys.modules["torch"] = None
        from examples.classify.__main__ import main
        main([])
    """
    env = {
        "HF_HOME": str(tmp_path),
        "HF_HUB_CACHE": str(tmp_path),
        "HF_HUB_OFFLINE": "1",
        "CONVENGINE_SELECTION": "heuristic",
    }
    output = run_python(code, env=env)
    assert "seeded weights" in output
    assert output.count(" simd ") == 20


def test_the_classifier_names_a_file_that_is_no_image():
    with pytest.raises(SystemExit, match=r"cannot identify image file.*Makefile"):
        classify.main([str(ROOT / "Makefile")])


@pytest.mark.long
def test_the_example_plugin_installs_enters_the_contest_and_conforms(tmp_path):
    source = shutil.copytree(ROOT / "examples" / "matmul_plugin", tmp_path / "source")
    options = ["--quiet", "--no-deps", "--no-index", "--no-build-isolation", "--target", tmp_path / "site"]
    subprocess.run([sys.executable, "-m", "pip", "install", *options, source], check=True)
    code = """
        import sys, pytest, convengine as ce
        plan = ce.Engine().plan("conv", ce.TensorSpec((1, 8, 6, 6)), ce.TensorSpec((8, 8, 1, 1)))
        assert any(trial.name == "matmul:numpy" and trial.time_s for trial in plan.trials)
        sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", sys.argv[1]]))
    """
    assert "1 passed" in run_python(code, source, env={"PYTHONPATH": str(tmp_path / "site")})


def test_the_c_example_runs_a_plan_on_its_own_thread(capsys):
    native_call.main()
    assert "agrees with a call from Python" in capsys.readouterr().out


def test_the_sorting_example_selects_once_a_key(capsys):
    for _ in range(2):
        assert select_a_sort.sort(np.array([3, 1, 2])).tolist() == [1, 2, 3]
    assert capsys.readouterr().out.count("\n") == 1


def test_the_benchmark_reports_each_mode_and_layout(tmp_path):
    layer = {
        "name": "tiny",
        "op": "deconv",
        "x": [8, 6, 6],
        "w": [8, 8, 3, 3],
        "stride": 2,
        "output_padding": 1,
    }
    (tmp_path / "tiny.json").write_text(json.dumps([layer]))
    arguments = (
        "--device",
        "cpu",
        "--workload",
        tmp_path / "tiny.json",
        "--parts",
        "training",
        "inference",
        "--no-peers",
        "--json",
    )
    report = json.loads(run_python("from benchmarks.__main__ import main; main()", *arguments))
    assert [(part["mode"], part["layout"], part["layers"][0]["layer"]) for part in report["layers"]] == [
        (mode, layout, "tiny")
        for layout in ("channels_last", "row_major")
        for mode in ("training", "inference")
    ]


def test_the_benchmark_refuses_to_time_a_wrong_result():
    sides = Sides(Layer(x=(4, 6), w=(4, 4, 3)), 1, "cpu", "float32", Layout.ROW_MAJOR)
    ours = sides.our_inference(engine())
    sides.require_agreement(ours, sides.torch_inference())
    with pytest.raises(AssertionError, match="the results differ"):
        sides.require_agreement(lambda: [ours()[0] * 1.001], sides.torch_inference())


@pytest.mark.parametrize("factor", [1.001, float("nan")])
def test_the_benchmark_lets_float64_say_which_side_is_wrong(factor):
    sides = Sides(Layer(x=(4, 6), w=(4, 4, 3)), 1, "cpu", "float32", Layout.ROW_MAJOR)
    ours, theirs = sides.our_training(engine()), sides.torch_training()

    def spoilt(work):
        return lambda: (*work()[:2], work()[2] * factor)

    sides.require_agreement(ours, spoilt(theirs), exact=sides.exact_training)
    with pytest.raises(AssertionError, match="the results differ"):
        sides.require_agreement(spoilt(ours), theirs, exact=sides.exact_training)


@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.long
def test_the_benchmark_refuses_a_network_with_a_fault_in_its_first_layer(name, monkeypatch):
    """The first layer is where a signal that dies out would hide a fault best."""
    monkeypatch.setattr(models, "EXTENT", 32)
    monkeypatch.setattr(models, "median_seconds", lambda works, *_, **__: [1.0] * len(works))
    own = engine(selection="heuristic", backends=["simd"])
    case, wrong = models.Case("training", 8), "conv_backward_filter"
    assert models._measure(name, case, "cpu", own, False) == [1.0, 1.0]

    def spoilt(kind, arrays, stream, options, call=own._call):
        result = call(kind, arrays, stream, options)
        return result + 0.05 * result.roll(1, 1) if kind == wrong and arrays[0].shape[1] == 3 else result

    monkeypatch.setattr(own, "_call", spoilt)
    monkeypatch.setattr(own, "_call_fast", lambda *_: None)  # Or a warm call would go round the fault.
    with pytest.raises(AssertionError, match="the results differ"):
        models._measure(name, case, "cpu", own, False)


def test_the_benchmark_refuses_to_judge_by_an_output_that_ignores_the_input():
    output = torch.linspace(1, 2, 10)
    with pytest.raises(AssertionError, match="hardly depends on the input"):
        require_same_output("network", output, output, output, 1.01 * output)


@pytest.mark.parametrize("wrong", [lambda other: other, lambda other: other * float("nan")])
def test_the_benchmark_refuses_nans_and_another_inputs_output_however_far_off_pytorch_is(wrong):
    exact, other = torch.randn(2, 10, generator=torch.Generator().manual_seed(0))
    require_same_output("network", exact, other, exact, other)
    with pytest.raises(AssertionError, match="the results differ"):
        require_same_output("network", wrong(other), other, exact, other)
