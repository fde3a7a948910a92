import json

import numpy as np
import pytest

import convengine as ce
from convengine.cli import main
from convengine.cli.workloads import PASSES, problems_of, read_workload
from convengine.runtimes import runtime_for
from convengine.testing import problems
from tests.support import ROOT, assert_conv, normal, run_python, stored_engine

pytestmark = pytest.mark.filterwarnings("default:the options apply to the layers")

LAYER = {
    "name": "[bold]stem\x1b[2J",
    "x": [3, 12, 12],
    "w": [8, 3, 3, 3],
    "stride": 2,
    "padding": [1, 1],
    "cpu_batches": [1, 2],
}
X, W = normal(2, 3, 12, 12), normal(8, 3, 3, 3)


@pytest.fixture
def workload(tmp_path):
    path = tmp_path / "workload.json"
    path.write_text(json.dumps([LAYER, LAYER, "deconv x=1x2x5 w=2x2x2"]))
    return path


def test_tune_export_import_and_cached_only_serves_with_no_tuning(run, workload, tmp_path, monkeypatch):
    report = run("tune", workload, "--passes", "all", "--json")
    assert (report["tunings"], len(report["problems"]), report["failures"]) == (7, 7, [])
    table = run("tune", workload, "--passes", "all")
    assert "0 of 7 problems tuned" in table
    assert "[bold]stem?[2J" in table
    assert run("cache", "export", tmp_path / "export.json", "--json")["exported"] == 7
    assert run("cache", "export") == (tmp_path / "export.json").read_text()
    listed = run("--json", "cache", "list")["selections"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "twin"))
    assert "7 selections imported" in run("cache", "import", tmp_path / "export.json")
    assert sorted(map(str, run("cache", "list", "--json")["selections"])) == sorted(map(str, listed))
    assert listed[0]["winner"] in run("cache", "list")
    deployed = stored_engine(selection="cached_only", cache={"mode": "read_only"})
    y = deployed.conv(X, W, stride=2, padding=1)
    assert_conv(y, X, W, stride=2, padding=1)
    deployed.conv_backward_filter(X, y, w_shape=W.shape, stride=2, padding=1)
    assert (deployed.stats().tunings, deployed.stats().recalls) == (0, 2)
    assert run("cache", "clear", "--json")["removed"] == 7
    assert run("cache", "list", "--json")["selections"] == []


def test_tune_fills_the_file_of_a_config_that_never_tunes(run, workload, tmp_path):
    config = tmp_path / "deploy.toml"
    config.write_text(
        'selection = "cached_only"\ndeterministic = true\n[cache]\nmode = "read_only"\npath = "own.db"'
    )
    run("tune", workload, "--config", config, "--layout", "channels_last", "--batch", "2", "--prepacked")
    deployed = ce.Engine(ce.Config.load(config))
    x, w = (np.ascontiguousarray(a.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2) for a in (X, W))
    assert any(
        trial.time_s for trial in deployed.plan("conv", x, deployed.prepack(w), stride=2, padding=1).trials
    )


def test_tune_says_that_its_options_leave_lines_as_they_stand(workload, capsys):
    assert main(["tune", str(workload), "--batch", "3"]) == 0
    assert "warning: the options apply to the layers" in capsys.readouterr().err


def test_tune_fails_if_a_problem_cannot_be_tuned_and_stores_the_others(run, workload, monkeypatch):
    monkeypatch.setenv("CONVENGINE_BACKENDS", "onednn")
    workload.write_text(json.dumps(["conv float64 x=1x2x5 w=2x2x2", "conv x=1x2x5 w=2x2x2"]))
    (failure,) = run("tune", workload, "--json", status=1)["failures"]
    assert (failure["layer"], len(run("cache", "list", "--json")["selections"])) == ("layer 1", 1)


def test_tune_and_import_fail_if_the_file_cannot_hold_their_selections(run, workload, tmp_path, monkeypatch):
    monkeypatch.setenv("CONVENGINE_BACKENDS", "reference")
    monkeypatch.setenv("CONVENGINE_CACHE__KEY", "exact")
    workload.write_text(json.dumps([f"conv x=1x1x1x{length} w=1x1x1x1" for length in range(1, 150)]))
    run("tune", workload)
    run("cache", "export", tmp_path / "export.json")
    run("cache", "clear")
    monkeypatch.setenv("CONVENGINE_CACHE__MAX_SIZE", "64KiB")
    assert "or the file is full" in run("tune", workload, status=2)
    assert "of 149 selections do not fit" in run("cache", "import", tmp_path / "export.json", status=2)


def test_diff_shows_where_two_devices_chose_differently(run, workload, tmp_path, monkeypatch, store):
    run("tune", workload)
    export = json.loads(run("cache", "export"))
    for entry in export["entries"]:
        entry["key"]["model"] = "Another CPU"
    export["entries"][0]["selection"]["choice"] = {"backend": "onednn", "candidate": "other"}
    (tmp_path / "other.json").write_text(json.dumps(export))
    report = run("cache", "diff", store, tmp_path / "other.json", "--json")
    (difference,) = report["differences"]
    assert (report["compared"], difference["problem"]) == (3, export["entries"][0]["key"]["problem"])
    assert [choice["device"] for choice in difference["choices"]] == [runtime_for("cpu").model, "Another CPU"]
    run("cache", "import", tmp_path / "other.json")
    assert "differ for 1 of the 3 problems" in run("cache", "diff")


def test_explain_shows_every_candidates_time_scratch_error_and_fate(run, device):
    line = "conv x=1x16x12x12 w=16x16x3x3 padding=1 bias activation=relu"
    report = run("explain", line, "--device", device, "--json")
    (won,) = (trial for trial in report["trials"] if trial["outcome"] == "won")
    assert (won["name"], won["time_s"]) == (report["winner"], report["time_s"])
    assert 0 < won["error"] < 5e-5
    assert all(trial["reason"] for trial in report["trials"] if trial is not won)
    text = run("explain", *line.split(), "--device", device)
    assert "recalled from the cache" in text
    assert all(trial["name"] in text for trial in report["trials"])


def test_doctor_says_what_is_usable_and_why_not(run, store):
    store.parent.mkdir(parents=True)
    store.write_bytes(b"not a database" * 100)
    report = run("doctor", "--json")
    backends = {row["name"]: row for row in report["backends"]}
    assert backends["onednn"]["usable"]
    assert "oneDNN 3" in backends["onednn"]["detail"]
    assert backends["cudnn"]["usable"] or "pip install" in backends["cudnn"]["detail"]
    assert (report["stores"][0]["usable"], report["packages"]["numpy"]) == (False, np.__version__)
    assert runtime_for("cpu").model in run("doctor")


def test_check_runs_the_conformance_suite(run, monkeypatch):
    monkeypatch.setattr("convengine.testing.conformance.suite_for", lambda _, device: problems(device)[:3])
    assert "onednn conforms" in run("check", "onednn")
    monkeypatch.setattr("convengine.reference.compute", lambda problem, arrays: None)
    assert len(run("check", "reference", "--json", status=1)["faults"]) >= 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ("[]", "one or more layers"),
        ('[{"x": [1, 4], "w": [1, 1, 1], "strides": 2}]', "layer 1: the field 'strides' is unknown"),
        ('[{"x": [1, 4]}]', "layer 1: w is missing"),
        ('[{"name": "odd", "x": [2, 4], "w": [1, 1, 1]}]', "odd: x of shape (1, 2, 4) has 2 channels"),
    ],
)
def test_a_bad_workload_is_named(content, message, run, workload):
    workload.write_text(content)
    error = run("tune", workload, status=2)
    assert str(workload) in error
    assert message in error


def test_other_bad_input_is_named_and_loses_nothing(run, workload, store, tmp_path):
    run("tune", workload)
    before = store.read_bytes()
    (tmp_path / "newer.json").write_text(run("cache", "export").replace('"version": 1', '"version": 2'))
    (tmp_path / "key.json").write_text(run("cache", "export").replace('"flops": "', '"flops": "-'))
    (tmp_path / "model.onnx").write_bytes(b"no model")
    assert "expected a key" in run("cache", "import", tmp_path / "key.json", status=2)
    assert "version is 2" in run("cache", "import", tmp_path / "newer.json", status=2)
    assert "not an export" in run("cache", "import", workload, status=2)
    assert "the selection file itself" in run("cache", "export", store, status=2)
    assert "cannot be written" in run("cache", "export", tmp_path / "no" / "folder.json", status=2)
    assert "cannot be read as an ONNX model" in run("tune", tmp_path / "model.onnx", status=2)
    assert "Did you mean 'onednn'" in run("check", "onedn", status=2)
    assert "has no w" in run("explain", "conv x=1x1x1", status=2)
    assert store.read_bytes() == before


@pytest.mark.parametrize(
    "path", sorted((ROOT / "configs" / "workloads").iterdir()), ids=lambda path: path.name
)
def test_the_shipped_workloads_are_valid(path):
    layers = read_workload(path)
    assert len(problems_of(layers, "cpu", batches=[1])) == len(layers) > 0
    assert problems_of(layers, "cuda:0", PASSES)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_a_reader_that_leaves_early_causes_no_traceback(options):
    code = """
        import os, sys
        from convengine.cli import main
        reader, writer = os.pipe()
        os.close(reader)
        os.dup2(writer, 1)
        try:
            status = main(sys.argv[1:])
        except SystemExit as stop:  # Rich's own answer.
            status = stop.code
        sys.exit(status + 10)  # A traceback would give 1.
    """
    run_python(code, "explain", "conv x=1x1x4x4 w=1x1x1x1", *options, status=11)
