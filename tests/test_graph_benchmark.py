"""The benchmark of ONNX files times only what agrees, and measures memory apart from PyTorch."""

import resource

import numpy as np
import pytest
from torch import nn

import convengine.onnx as ceo
from benchmarks import export, footprint, graphs, sessions
from benchmarks.zoo import ZOO, Network
from convengine.cli.output import Output
from tests.support import engine

pytest.importorskip("onnxruntime")
SAMPLE_SHAPE = 3, 8, 8


@pytest.fixture
def file(tmp_path, monkeypatch):
    def build():
        return nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())

    monkeypatch.setitem(ZOO, "tiny", Network(build, SAMPLE_SHAPE))
    export.export("tiny", tmp_path)
    return export.file_of("tiny", tmp_path)


def test_without_openvino_the_benchmark_says_so_and_goes_on(file, monkeypatch, capsys):
    monkeypatch.setattr(graphs, "installed_binders", lambda: {"ONNX Runtime": sessions.bind_onnx_runtime})
    monkeypatch.setattr(graphs, "median_seconds", lambda *_, **__: [1.0, 3.0])
    monkeypatch.setattr(graphs, "_report_footprints", lambda *_: {})
    [report] = graphs.run(["tiny"], [2], file.parent, Output())["batches"]
    assert report["geometric_means"] == pytest.approx({"the faster": 3, "ONNX Runtime": 3})
    assert "OpenVINO is not installed" in capsys.readouterr().out


@pytest.mark.parametrize("factor", [1.02, np.nan])
def test_the_benchmark_refuses_to_time_a_wrong_graph(factor, file, monkeypatch):
    own = engine(selection="heuristic")
    right = ceo.load(file, own)

    class Wrong:
        def run(self, names, feeds):
            return [y * np.float32(factor) for y in right.run(names, feeds)]

    monkeypatch.setattr(ceo, "load", lambda *_: Wrong())
    with pytest.raises(AssertionError, match="of convengine: the results differ"):
        graphs._measure("tiny", file, 2, own, {"ONNX Runtime": sessions.bind_onnx_runtime})


@pytest.mark.long
def test_the_peak_memory_is_not_that_of_the_parent_process(file, tmp_path):
    parents_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    for side in footprint.compare(file, (1, *SAMPLE_SHAPE), 1, tmp_path / "selections.db"):
        assert 2**24 < side.peak_bytes < 0.8 * parents_bytes
