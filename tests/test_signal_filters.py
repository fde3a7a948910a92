"""In a framework, a 1-D layer with one input channel a group gets direct sums unless a precision is named."""

import pytest
import torch
from torch import nn

import convengine as ce
import convengine.torch as cet
from convengine.backend import Note
from convengine.cli import main
from tests.fakes import Algorithm, FakeBackend
from tests.support import engine, run_python

TAPS, SILENT = 1024, 6000


def loud_after_silence(channels, device):
    x = torch.zeros(2, channels, SILENT + 2000, device=device)
    x[..., SILENT:].normal_(std=1e4)
    return x


@pytest.mark.parametrize("way", ["eager", "func", "frozen"])
@pytest.mark.parametrize(("layer", "groups", "outputs"), [(nn.Conv1d, 4, 4), (nn.ConvTranspose1d, 1, 2)])
@pytest.mark.sampled(3)
def test_silence_stays_silent_and_the_future_gets_no_gradient(
    layer, groups, outputs, way, device, monkeypatch
):
    # With these left out, only the FFT and direct sums compete, and the FFT is far the quicker.
    monkeypatch.setenv("CONVENGINE_EXCLUDE", "fold*,merge_groups*,flip*")
    padding = TAPS - 1 if layer is nn.Conv1d else 0
    model = layer(groups, outputs, TAPS, padding=padding, groups=groups, bias=False, device=device)
    x = loud_after_silence(groups, device)
    model = cet.freeze(model, x) if way == "frozen" else cet.convert(model)
    if way == "func":
        y, pull_back = torch.func.vjp(model, x)
    else:
        y = model(x.requires_grad_(way == "eager"))
    assert (y[..., :SILENT].count_nonzero(), y[..., SILENT : SILENT + 9].all()) == (0, True)
    if way != "frozen":
        dy = torch.zeros_like(y)
        dy[..., :SILENT].normal_(std=1e4)
        (dx,) = pull_back(dy) if way == "func" else torch.autograd.grad(y, x, dy)
        assert (dx[..., SILENT:].count_nonzero(), dx[..., SILENT - 9 : SILENT].all()) == (0, True)
    assert ce.default_engine().stats().tunings


@pytest.mark.long
def test_silence_stays_silent_in_jax():
    code = f"""
        import jax, numpy as np, convengine as ce, convengine.jax as cej
        random = np.random.default_rng(0).standard_normal
        x, w = random((2, 8000, 4), np.float32) * 1e4, random(({TAPS}, 1, 4), np.float32)
        x[:, :{SILENT}] = 0
        options = dict(padding=[({TAPS - 1}, 0)], groups=4, dimension_numbers=("NWC", "WIO", "NWC"))
        y, pull_back = jax.vjp(lambda x: cej.conv(x, w, **options), x)
        (dx,) = pull_back(x[:, ::-1] * (np.arange(8000) < {SILENT})[:, None])
        print(y[:, :{SILENT}].any(), y[:, {SILENT}].all(), dx[:, {SILENT}:].any(), dx[:, 0].all())
    """
    assert run_python(code, env={"JAX_PLATFORMS": "cpu"}).split() == ["False", "True", "False", "True"]


@pytest.fixture
def winner(clock, monkeypatch):
    """Calls convengine.torch, and gives the algorithm that ran. The indirect one is the fastest."""
    indirect = Algorithm(0.01, notes=frozenset([Note.INDIRECT]))
    backend = FakeBackend(clock=clock, plain=Algorithm(0.03), spectral=indirect, tiled=Algorithm(0.02))
    point = type("Point", (), {"name": "fake", "load": lambda: backend})
    monkeypatch.setattr("convengine.planning.registry._entry_points", lambda: [point])
    monkeypatch.setenv("CONVENGINE_BACKENDS", "fake")
    monkeypatch.setenv("CONVENGINE_EXCLUDE", "as_2d,fold*,merge_groups*")

    def winner(x=(1, 2, 9), w=(2, 1, 3), **options):
        for _ in range(2):
            backend.runs.clear()
            getattr(cet, f"conv{len(x) - 2}d")(torch.ones(x), torch.ones(w), groups=x[1] // w[1], **options)
        return next(iter(backend.runs))

    winner.backend = backend
    return winner


def test_only_signal_filters_are_held_to_direct_sums(winner):
    assert [winner(), winner(w=(6, 1, 3)), winner((1, 1, 9), (4, 1, 3))] == ["tiled"] * 3
    assert [winner(w=(2, 2, 3)), winner((1, 2, 9, 9), (2, 1, 3, 3))] == ["spectral"] * 2
    assert ce.default_engine().stats().tunings == 5


@pytest.mark.parametrize("how", ["engine", "variable", "file", "pin"])
def test_naming_a_precision_or_a_candidate_opts_in(how, winner, monkeypatch, tmp_path):
    (tmp_path / "config.toml").write_text('precision = "standard"')
    variables = {
        "variable": {"CONVENGINE_PRECISION": "standard"},
        "file": {"CONVENGINE_CONFIG": str(tmp_path / "config.toml")},
        "pin": {"CONVENGINE_PIN": '{"conv x=1x2x9 w=2x1x3 groups=2": "fake:spectral"}'},
    }
    for name, value in variables.get(how, {}).items():
        monkeypatch.setenv(name, value)
    assert winner(engine=engine(precision="standard") if how == "engine" else None) == "spectral"


@pytest.mark.parametrize(
    ("spectral_s", "expected", "counter"), [(0.01, "plain", "rankings"), (1, "tiled", "recalls")]
)
def test_a_deployment_that_was_tuned_ahead_gets_a_direct_sum_and_no_miss(
    spectral_s, expected, counter, winner, monkeypatch, tmp_path
):
    winner.backend.algorithms["spectral"].seconds = spectral_s
    (tmp_path / "workload.json").write_text('["conv x=1x2x9 w=2x1x3 groups=2"]')
    monkeypatch.setenv("CONVENGINE_SELECTION", "cached_only")
    monkeypatch.setenv("CONVENGINE_TUNING_BUDGET", "100")
    assert main(["tune", str(tmp_path / "workload.json")]) == 0
    assert (winner(), getattr(ce.default_engine().stats(), counter)) == (expected, 1)
    with pytest.raises(ce.CacheMissError):
        winner(w=(2, 1, 4))
