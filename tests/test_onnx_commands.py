"""`convengine tune` and `convengine explain` on whole models."""

import onnx
import pytest

import convengine as ce
import convengine.onnx as ceo
from tests.onnx_models import model_of, node
from tests.support import normal, stored_engine


@pytest.fixture
def path(tmp_path):
    """Two convolutions with fused activations, and a foreign node between them."""
    nodes = [node("Conv", "x,w", "a", name="stem"), node("Relu", "a", "r"), node("Floor", "r", "f")]
    nodes += [node("Conv", "f,v", "c"), node("Sigmoid", "c", "y")]
    proto = model_of(
        nodes, {"x": ["n", 3, "h", "w"]}, "y", {"w": normal(8, 3, 3, 3), "v": normal(4, 8, 1, 1)}
    )
    onnx.save(proto, tmp_path / "model.onnx")
    (tmp_path / "deploy.toml").write_text('selection = "cached_only"\ntuning_budget = 0')
    return tmp_path / "model.onnx"


def test_what_tune_stores_serves_the_loaded_model_and_its_layers(path, run):
    feeds, config = {"x": normal(2, 3, 10, 12)}, path.with_name("deploy.toml")
    with pytest.raises(ce.CacheMissError):
        ceo.load(path, stored_engine(selection="cached_only")).run(None, feeds)
    report = run("tune", path, "--shape", "x=2x3x10x12", "--config", config, "--json")
    assert (report["tunings"], report["graph"]["tunings"], report["graph"]["skipped"]) == (2, 2, None)
    assert "activation=relu" in report["graph"]["problems"][0]["problem"]
    deployed = stored_engine(selection="cached_only")
    assert ceo.load(path, deployed).run(None, feeds)[0].shape == (2, 4, 8, 10)
    deployed.conv(feeds["x"], normal(8, 3, 3, 3))
    assert deployed.stats().recalls == 3
    assert "\n0 of 4 problems tuned" in run("tune", path, "--shape", "2x3x10x12", "--config", config)


def test_batch_sets_an_open_first_axis(path, run):
    options = "--shape", "x=1x3x6x6", "--batch", "2,3", "--config", path.with_name("deploy.toml"), "--json"
    assert [row["batch"] for row in run("tune", path, *options)["graph"]["problems"]] == [2, 2, 3, 3]


def test_a_model_that_cannot_run_still_has_its_layers_tuned(run, tmp_path):
    nodes = [node("Conv", "x,w", "a"), node("Mystery", "a", "y", domain="own")]
    onnx.save(model_of(nodes, {"x": [1, 3, 6, 6]}, "y", {"w": normal(8, 3, 3, 3)}), tmp_path / "model.onnx")
    shown = run("tune", tmp_path / "model.onnx")
    assert "1 of 1 problems tuned" in shown
    assert "Only the layers are tuned" in shown


def test_explain_shows_each_stage(path, run, monkeypatch):
    monkeypatch.setenv("CONVENGINE_SELECTION", "heuristic")
    shown = run("explain", path, "--shape", "x=1x3x9x7")
    assert "x=1x3x9x7" in shown
    assert "Floor: it is not one of convengine's operators" in shown
    first, second, _ = run("explain", path, "--shape", "x=1x3x9x7", "--json")["stages"]
    assert any("activation=relu" in step["operation"] and step["time_s"] > 0 for step in first["steps"])
    assert [each["operator"] for each in second["nodes"]] == ["Floor"]


@pytest.mark.parametrize("command", ["tune", "explain"])
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ([], "with --shape"),
        (["z=1x3x9x7"], "names 'z', which is no input"),
        (["x=1x4x9x7"], "expected ['n', 3, 'h', 'w']"),
        (["x=3x9x7"], "expected ['n', 3, 'h', 'w']"),
        (["x=1x3x9x7"] * 2, "gives 'x' twice"),
        (["x=1x3x2x2"], "(1, 3, 2, 2)"),
    ],
)
def test_a_wrong_shape_is_named(command, shapes, message, path, run):
    assert message in run(command, path, *(f"--shape={shape}" for shape in shapes), status=2)


def test_shape_is_only_for_models(run, capsys):
    assert "--shape is for" in run("explain", "conv x=1x1x4 w=1x1x2", "--shape", "1x1x4", status=2)
    with pytest.raises(SystemExit):
        run("explain", "model.onnx", "--shape", "x=1x0")
    assert "is not an input's shape" in capsys.readouterr().err
