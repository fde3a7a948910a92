"""Determinism, precision, cached_only, exclude and pin."""

import glob

import numpy as np
import pytest
import torch

import convengine as ce
from convengine.backend import Note
from convengine.planning.records import flatten
from convengine.reference import compute
from tests.fakes import Algorithm, FakeBackend
from tests.support import CALL_ACTIVATIONS, Case, engine, finish, normal, start_python, stored_engine, truth

X, W = normal(1, 2, 6, 6), normal(2, 2, 3, 3)
LINE = "conv x=1x2x6x6 w=2x2x3x3"


@pytest.fixture
def noted(clock):
    return FakeBackend(
        clock=clock,
        plain=Algorithm(0.005),
        better=Algorithm(0.004),
        winograd=Algorithm(0.003, notes=frozenset([Note.INDIRECT])),
        atomic=Algorithm(0.002, notes=frozenset([Note.NONDETERMINISTIC, Note.INDIRECT])),
        tf32=Algorithm(0.001, notes=frozenset([Note.TF32])),
    )


def winner(backend, **fields):
    return stored_engine([backend], backends=["fake"], **fields).plan("conv", X, W).algorithm


def test_each_precision_admits_more_and_keeps_its_own_selections(noted):
    assert [winner(noted, precision=p) for p in ("tf32", "standard", "strict")] == [
        "tf32",
        "atomic",
        "better",
    ]


def test_deterministic_mode_takes_the_first_by_rank_and_times_nothing(noted, store):
    assert (
        winner(noted, deterministic=True, exclude=["plain", "better", "winograd"], precision="tf32") == "tf32"
    )
    assert (noted.runs, store.exists()) == ({"tf32": 1}, False)


def test_deterministic_mode_reuses_only_a_read_only_caches_deterministic_winners(noted):
    read_only = {"deterministic": True, "cache": {"mode": "read_only"}}
    assert (winner(noted), winner(noted, **read_only)) == ("atomic", "plain")
    assert winner(noted, precision="strict") == winner(noted, precision="strict", **read_only) == "better"
    assert winner(noted, precision="strict", deterministic=True) == "plain"


def test_deterministic_mode_borrows_nothing(noted, run, tmp_path, monkeypatch):
    point = type("Point", (), {"name": "fake", "load": lambda: noted})
    monkeypatch.setattr("convengine.planning.registry._entry_points", lambda: [point])
    (config := tmp_path / "own.toml").write_text(
        'backends = ["fake"]\ndeterministic = true\n[cache]\nmode = "read_only"\nkey = "filter"'
    )
    (tmp_path / "workload.json").write_text(f'["{LINE}"]')
    run("tune", tmp_path / "workload.json", "--config", config)  # So that a lender has the same policy.
    own = ce.Engine(ce.Config.load(config))
    assert [own.plan("conv", x, W).algorithm for x in (X, X[..., 1:].copy())] == ["winograd", "plain"]


@pytest.mark.long
def test_fresh_processes_give_the_same_bits(device, tmp_path):
    code = """
        import hashlib, sys, numpy as np, convengine as ce
        random, digest = np.random.default_rng(0), hashlib.sha256()
        shapes = (8, 32, 24, 24), (32, 32, 3, 3)
        x, w = (ce.to_device(random.standard_normal(shape, "f"), sys.argv[1]) for shape in shapes)
        for kind in ("conv", "deconv"):
            y = getattr(ce, kind)(x, w, activation="gelu")
            dx = getattr(ce, kind + "_backward_data")(y, w, x_shape=x.shape)
            dw = getattr(ce, kind + "_backward_filter")(x, y, w_shape=w.shape)
            for result in (y, dx, dw):
                digest.update(result.numpy().tobytes())
        print(digest.hexdigest())
    """
    env = {"CONVENGINE_DETERMINISTIC": "true", "OMP_WAIT_POLICY": "passive"}
    # They run at once, and so are each other's load.
    processes = [
        start_python(code, device, env=env | {"XDG_CACHE_HOME": str(tmp_path / str(n))}) for n in range(10)
    ]
    assert len({finish(process) for process in processes}) == 1


@pytest.mark.parametrize("activation", [None, *CALL_ACTIVATIONS])
@pytest.mark.parametrize("kind", ["conv", "deconv"])
def test_under_strict_every_candidate_carries_nan_and_infinity_as_the_reference_does(
    kind, activation, device
):
    line = f"{kind} x=2x16x9x9 w=16x16x3x3 padding=1 bias channels_last"
    line += f" activation={activation}" if activation else ""
    case = Case(line, device)
    case.tensors["x"][0, 3, 2, 2], case.tensors["x"][1, 5, 6, 7] = float("nan"), float("inf")
    expected = truth(case.problem, case.tensors)[0]
    trials = flatten(case.plan(engine(precision="strict")).trials)
    names = {trial.name for _, trial in trials if trial.outcome in ("won", "slower")}
    assert names
    for name in names:
        result = case.run(engine(precision="strict", pin={line: glob.escape(name)})).cpu().double()
        assert torch.equal(result.isnan()[0], expected.isnan()[0]), name
        assert not result[1][expected[1].isinf()].isfinite().any(), name
        assert torch.allclose(result[0].nan_to_num(), expected[0].nan_to_num(), atol=1e-4), name
        assert torch.allclose(result[1, :, :5], expected[1, :, :5], atol=1e-4), name


def test_under_standard_a_nan_stays_within_its_sample_whichever_candidate_wins(device):
    line = "conv x=2x16x9x9 w=16x16x3x3 bias activation=relu channels_last"
    case = Case(line, device)
    case.tensors["x"][0, 3, 2, 2] = float("nan")
    expected = truth(case.problem, case.tensors)[0]
    names = {t.name for _, t in flatten(case.plan(engine()).trials) if t.outcome in ("won", "slower")}
    assert len(names) > 1
    for name in names:
        result = case.run(engine(pin={line: glob.escape(name)})).cpu().double()
        assert torch.allclose(result[1], expected[1], atol=1e-4), name


def test_strict_catches_a_candidate_that_drops_nan_without_saying_so(clock):
    def drops(problem, arrays, workspace):
        compute(problem, arrays)
        np.nan_to_num(arrays["y"], copy=False)

    backend = FakeBackend(clock=clock, drops=Algorithm(0.001, fault=drops), keeps=Algorithm(0.002))
    assert (winner(backend), winner(backend, precision="strict")) == ("drops", "keeps")


def test_strict_does_not_try_a_candidate_that_says_it_may_drop_nan(clock):
    drops = Algorithm(0.001, notes=frozenset([Note.DROPS_NAN]))
    backend = FakeBackend(clock=clock, drops=drops, keeps=Algorithm(0.002))
    assert (winner(backend, precision="strict"), backend.runs["drops"]) == ("keeps", 0)
    assert winner(backend) == "drops"


def test_cached_only_serves_what_is_stored_and_refuses_the_rest(noted):
    with pytest.raises(
        ce.CacheMissError, match=f"nothing usable is stored for {LINE.replace('conv', 'conv float32')}"
    ):
        winner(noted, selection="cached_only")
    assert not noted.runs
    assert winner(noted) == "atomic"
    noted.runs.clear()
    assert (winner(noted, selection="cached_only"), noted.runs) == ("atomic", {})


def test_tune_minds_every_competitors_version_and_cached_only_the_winners(clock):
    fast, slow = (
        FakeBackend("fast", clock, a=Algorithm(0.001)),
        FakeBackend("slow", clock, a=Algorithm(0.002)),
    )

    def tunings(**fields):
        own = stored_engine([fast, slow], backends=["fast", "slow"], **fields)
        own.conv(X, W)
        return own.stats().tunings

    assert (tunings(), tunings()) == (1, 0)
    slow.version = "2"
    assert (tunings(selection="cached_only"), tunings(), tunings()) == (0, 1, 0)
    fast.version = "2"
    with pytest.raises(ce.CacheMissError):
        tunings(selection="cached_only")


@pytest.mark.parametrize("pattern", ["fake:atomic", "atomic", "*tom*"])
def test_exclude_takes_patterns_of_the_names_that_explain_prints(pattern, noted):
    plan = engine([noted], backends=["fake"], exclude=[pattern]).plan("conv", X, W)
    assert (plan.algorithm, noted.runs["atomic"]) == ("winograd", 0)
    assert f"forbidden: exclude has '{pattern}'" in plan.explain()


@pytest.mark.filterwarnings("ignore:none of onednn")
def test_excluding_the_winner_again_and_again_never_brings_one_back():
    excluded = []
    for _ in range(5):
        name = engine(exclude=excluded).plan("conv", X, W, activation="relu").name
        assert name not in excluded
        excluded.append(name)


def test_a_pin_holds_for_its_own_problem_only(noted):
    own = engine([noted], backends=["fake"], pin={LINE: "fake:plain"}, cache={"key": "filter"})
    assert own.plan("conv", X[..., 1:].copy(), W).algorithm == "atomic"
    assert own.plan("conv", X, W).algorithm == "plain"


def test_a_pin_of_two_links_is_not_met_by_a_bare_kernel(noted):
    own = engine([noted], backends=["fake"], pin={f"{LINE} activation=relu": "* > fake:plain"})
    plan = own.plan("conv", X, W, activation="relu")
    assert (len(plan.rewrites), plan.algorithm) == (1, "plain")


def test_a_pin_that_nothing_matches_is_an_error_and_a_bad_line_is_named(noted):
    with pytest.raises(ce.UnsupportedError, match="pinned to 'fake:gone'"):
        winner(noted, pin={LINE: "fake:gone"})
    with pytest.raises(ce.ConfigError, match=r"pin: .*has no w"):
        engine(pin={"conv x=1x1x1": "*"})
