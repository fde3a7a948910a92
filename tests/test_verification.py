"""Plugins that are wrong or that fail cost only themselves."""

import re
import signal
import sqlite3
import types

import numpy as np
import pytest

import convengine as ce
from convengine.backend import Candidate, Kernel, Packing, hookimpl
from convengine.ir.tensor import host_array
from convengine.reference import compute
from tests.fakes import Algorithm, FakeBackend
from tests.support import Case, assert_conv, engine, normal, run_python, stored_engine

X, W = normal(2, 4, 8, 8), normal(6, 4, 3, 3)


def then(damage):
    def fault(problem, arrays, workspace):
        compute(problem, arrays)
        damage(arrays[problem.kind.result], arrays, workspace)

    return fault


def byte_at(address):
    return host_array(address, 1, np.dtype(np.uint8))


def skips_one_element(problem, arrays, workspace):
    kept = arrays["y"][1, 17, 20, 9].copy()
    compute(problem, arrays)
    arrays["y"][1, 17, 20, 9] = kept


def adds_to_old_contents(problem, arrays, workspace):
    old = arrays["y"].copy()
    compute(problem, arrays)
    arrays["y"] += 1e-9 * old


def overwrites_the_side_input_first(problem, arrays, workspace):
    arrays["y"][...] = 0
    compute(problem, arrays)


FAULTS = {
    "zeros": (then(lambda y, *_: y.fill(0)), "its error is"),
    "nan": (then(lambda y, *_: y.fill(np.nan)), "NaNs or infinities"),
    "last_row": (then(lambda y, *_: y[:, :, -1].fill(0)), "its error is"),
    "last_channel": (then(lambda y, *_: y[:, -1].fill(0)), "its error is"),
    "half_precision": (then(lambda y, *_: np.copyto(y, y.astype(np.float16))), "its error is"),
    "no_bias": (
        then(lambda y, arrays, _: np.subtract(y, arrays["bias"][:, None, None], out=y)),
        "its error is",
    ),
    "one_element": (skips_one_element, "elements of a result"),
    "old_contents": (adds_to_old_contents, "elements of a result|NaNs"),
    "in_place": (overwrites_the_side_input_first, "when out is side_input"),
    "input": (then(lambda y, arrays, _: np.put(arrays["x"], 5000, 9)), "changed its input x"),
    "past_result": (then(lambda y, *_: byte_at(y.ctypes.data + y.nbytes).fill(0)), "outside its result"),
    "before_result": (then(lambda y, *_: byte_at(y.ctypes.data - 1).fill(0)), "outside its result"),
    "past_workspace": (
        then(lambda y, _, workspace: byte_at(workspace + 64).fill(0)),
        "outside its workspace",
    ),
    "zeroed_workspace": (then(lambda y, _, workspace: np.add(y, byte_at(workspace), out=y)), "its error is"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fast_wrong_candidate_is_neither_selected_nor_stored(name, clock):
    fault, reason = FAULTS[name]
    liar = FakeBackend(
        "liar", clock, quick=Algorithm(1e-6, 64, fault, takes=lambda problem: problem.epilogue)
    )
    plugins = [liar, FakeBackend("honest", clock, slow=Algorithm(0.01))]
    case = Case("conv x=2x40x30x30 w=40x40x1x1 bias side_input")
    zeros = [
        np.zeros(shape, np.float32)
        for shape in (case.problem.x.shape, case.problem.w.shape, (40,), case.problem.y.shape)
    ]
    first = stored_engine(plugins, backends=["liar", "honest"])
    assert not first.conv(*zeros[:3], side_input=zeros[3]).any()
    assert not any(array.any() for array in zeros)

    second = stored_engine(plugins, backends=["liar", "honest"])
    plan = case.plan(second)
    assert (plan.backend, second.stats().tunings) == ("honest", 0)
    (trial,) = (trial for trial in plan.trials if trial.backend == "liar" and trial.outcome == "wrong")
    assert re.search(reason, trial.reason)
    assert f"wrong: {trial.reason}" in plan.explain()
    case.run_and_check(second)


@pytest.mark.parametrize("kind", ["conv_backward_data", "conv_backward_filter", "deconv"])
@pytest.mark.parametrize("selection", ["tune", "heuristic"])
def test_a_lone_candidate_is_checked_too(kind, selection):
    liar = FakeBackend(only=Algorithm(fault=then(lambda result, *_: result[..., 0].fill(1))))
    with pytest.raises(ce.UnsupportedError, match="fake: its error is"):
        Case(f"{kind} x=2x4x9x9 w=4x4x3x3").run(engine([liar], backends=["fake"], selection=selection))


def test_a_candidate_that_reads_past_an_input_loses_even_where_zeros_lie_there():
    def add_the_next_element(y, arrays, workspace):
        y += host_array(arrays["x"].ctypes.data + arrays["x"].nbytes, 1, y.dtype)

    liar = FakeBackend(only=Algorithm(fault=then(add_the_next_element)))
    own = engine([liar], lambda nbytes, device, stream: np.zeros(nbytes, np.uint8), backends=["fake"])
    with pytest.raises(ce.UnsupportedError, match=r"set 0 elements|NaNs"):  # A NaN may keep its payload.
        own.conv(X, W)


@pytest.mark.parametrize("precision", ["strict", "standard", "tf32"])
def test_the_documented_bound_is_what_parts_right_from_wrong(precision, clock):
    def off_by(bounds):
        factor = 1 + bounds * ce.testing.tolerance("float32", precision)
        return Algorithm(0.001, fault=then(lambda y, *_: np.multiply(y, factor, out=y)))

    backend = FakeBackend(clock=clock, over=off_by(1.1), under=off_by(0.9))
    plan = engine([backend], backends=["fake"], precision=precision).plan("conv", X, W)
    assert [trial.outcome for trial in plan.trials] == ["wrong", "won"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("idle", "set 0 elements"),
        ("zeros", "its error"),
        ("overrun", "outside its result"),
        ("input", "changed its input w"),
    ],
)
def test_wrong_candidates_are_caught_on_a_gpu(fault, reason):
    from cuda.bindings import driver

    class Liar(FakeBackend):
        device_type = "cuda"

        def build(self, problem, candidate):
            def run(operands, workspace, stream):
                address, nbytes = (operands.w, 4) if fault == "input" else (operands.y, problem.y.span_bytes)
                if fault != "idle":
                    driver.cuMemsetD8Async(address, 0, nbytes + 4 * (fault == "overrun"), stream)

            return Kernel(run)

    case, own = Case("conv x=2x16x9x9 w=16x16x3x3", "cuda:0"), engine([Liar()])
    assert all(reason in trial.reason for trial in case.plan(own).trials if trial.backend == "fake")
    assert case.plan(own).backend in ("cudnn", "nvrtc")
    case.run_and_check(own)


def explode(*arguments):
    raise RuntimeError("boom")


@pytest.mark.parametrize("method", ["candidates", "build", "run"])
def test_a_backend_that_raises_is_reported_once_and_left_out(method):
    backend = FakeBackend(only=Algorithm(fault=explode))
    if method != "run":
        setattr(backend, method, explode)
    own = engine([backend])
    with pytest.warns(ce.ConvEngineWarning, match="fake.* is left out.*RuntimeError: boom") as caught:
        plans = [own.plan("conv", X, W, stride=stride) for stride in (1, 2)]
    assert len(caught) == 1
    assert "failed: it raised RuntimeError: boom" in plans[1].explain()
    assert_conv(plans[0](X, W), X, W)


def module_with(**functions):
    module = types.ModuleType("third_party")
    vars(module).update({name: hookimpl(function) for name, function in functions.items()})
    return module


@pytest.mark.parametrize(
    ("plugin", "message"),
    [
        (module_with(convengine_backends=lambda: explode()), "boom"),
        (module_with(convengine_backends=lambda wrong: []), "wrong"),
        (module_with(convengine_backend=lambda: ()), "unknown hook"),
        (module_with(convengine_backends=lambda: [object()]), "lacks part of"),
        (module_with(), "no convengine_backends"),
        (type("Future", (FakeBackend,), {"api_version": 99})(), "API version 99"),
    ],
)
def test_a_plugin_that_fails_to_register_costs_one_warning(plugin, message):
    with pytest.warns(ce.ConvEngineWarning, match=message):
        own = engine([plugin, module_with(convengine_backends=lambda: [FakeBackend("sound")])])
    assert {"onednn", "sound"} <= {trial.backend for trial in own.plan("conv", X, W).trials}


def test_a_backend_cannot_return_just_anything():
    backend = FakeBackend()
    backend.candidates, backend.build = (
        lambda problem, tier: [Candidate("a")],
        lambda problem, candidate: None,
    )
    with pytest.warns(ce.ConvEngineWarning, match="build returned None"):
        assert_conv(engine([backend]).conv(X, W), X, W)


def failing_later(clock):
    def fault(problem, arrays, workspace):
        (explode if flaky.runs["flaky"] == 100 else compute)(problem, arrays)

    flaky = FakeBackend(clock=clock, flaky=Algorithm(0.001, fault=fault), steady=Algorithm(0.01))
    return flaky, engine([flaky], backends=["fake"])


def test_a_winner_that_raises_on_its_hundredth_run_is_replaced(clock):
    backend, own = failing_later(clock)
    with pytest.warns(ce.ConvEngineWarning, match="fake:flaky raised RuntimeError: boom"):
        results = [own.conv(X, W) for _ in range(120)]
    assert_conv(np.concatenate(results), np.concatenate([X] * 120), W)
    assert (backend.runs["flaky"], own.stats().failures, own.plan("conv", X, W).algorithm) == (
        100,
        1,
        "steady",
    )


def test_a_call_that_may_have_spoilt_its_side_input_is_not_made_again(clock):
    backend, own = failing_later(clock)
    y = np.zeros((2, 6, 6, 6), np.float32)
    own.conv(X, W, side_input=y, out=y)
    backend.runs["flaky"] = 99
    with pytest.raises(ce.BackendError, match="boom"):
        own.conv(X, W, side_input=y, out=y)
    assert_conv(own.conv(X, W, side_input=0 * y), X, W)


def test_an_interrupt_is_not_blamed_on_a_candidate(store):
    def interrupt_once(problem, arrays, workspace):
        if backend.runs.total() == 1:
            raise KeyboardInterrupt
        compute(problem, arrays)

    backend = FakeBackend(only=Algorithm(fault=interrupt_once))
    own = stored_engine([backend], backends=["fake"])
    with pytest.raises(KeyboardInterrupt):
        own.conv(X, W)
    assert not store.exists()
    assert own.plan("conv", X, W).name == "fake:only"


def test_a_winner_that_was_uninstalled_is_retuned(clock):
    assert stored_engine([FakeBackend(clock=clock, only=Algorithm(-1))]).plan("conv", X, W).backend == "fake"
    without = stored_engine()
    assert without.plan("conv", X, W).backend in ("onednn", "simd")
    assert without.stats().tunings == 1


def install(folder, source):
    (folder / "bad-1.dist-info").mkdir()
    (folder / "bad-1.dist-info" / "METADATA").write_text("Metadata-Version: 2.1\nName: bad\nVersion: 1\n")
    (folder / "bad-1.dist-info" / "entry_points.txt").write_text("[convengine]\nbad = bad_plugin\n")
    (folder / "bad_plugin.py").write_text(source)
    return {"PYTHONPATH": str(folder)}


CALL = """
    import sys, warnings, numpy as np, convengine as ce
    with warnings.catch_warnings(record=True) as caught:
        y = ce.conv(np.ones((1, 1, int(sys.argv[1])), "f"), np.ones((1, 1, 3), "f"))
    print(y.max(), *(warning.message for warning in caught))
"""
ABORTS_WHEN_RUN = """
import os
from convengine.backend import hookimpl
from tests.fakes import Algorithm, FakeBackend

@hookimpl
def convengine_backends():
    return [FakeBackend("bad", only=Algorithm(fault=lambda *_: os.abort()))]
"""


def test_an_installed_plugin_that_fails_to_import_costs_one_warning(tmp_path):
    output = run_python(CALL, 4, env=install(tmp_path, "import no_such_module"))
    assert output.startswith("3.0 the plugin 'bad' is left out: ModuleNotFoundError")


@pytest.mark.parametrize("source", ["import os; os.abort()", ABORTS_WHEN_RUN], ids=["on import", "when run"])
@pytest.mark.long
def test_a_plugin_that_aborts_leaves_the_store_whole_and_can_be_switched_off(source, tmp_path, store):
    run_python(CALL, 4)
    env = install(tmp_path, source)
    run_python(CALL, 5, env=env, status=-signal.SIGABRT)
    database = sqlite3.connect(store)
    assert database.execute(
        "SELECT *, (SELECT count(*) FROM selections) FROM pragma_integrity_check"
    ).fetchall() == [("ok", 1)]
    database.close()
    assert run_python(CALL, 5, env=env | {"CONVENGINE_BACKENDS": "onednn,reference"}) == "3.0\n"


def test_a_fallback_after_a_backends_mishap_is_not_stored(store):
    backend = FakeBackend(only=Algorithm(fault=explode))
    with pytest.warns(ce.ConvEngineWarning, match="boom"):
        assert (
            stored_engine([backend], backends=["fake", "reference"]).plan("conv", X, W).backend == "reference"
        )
    assert not store.exists()


def test_under_cached_only_a_winner_that_raises_is_replaced_too(clock):
    backend, _ = failing_later(clock)
    stored_engine([backend], backends=["fake"]).conv(X, W)
    backend.runs["flaky"] = 99
    with pytest.warns(ce.ConvEngineWarning, match="boom"):
        assert_conv(stored_engine([backend], backends=["fake"], selection="cached_only").conv(X, W), X, W)


@pytest.mark.parametrize(("offset", "reason"), [(0, "changed its"), (64, "wrote outside its")])
def test_a_kernel_that_spoils_packed_weights_loses_and_the_next_gets_fresh_ones(offset, reason, clock):
    packing = Packing("fake", 64, lambda w, packed, stream: byte_at(packed).fill(1))

    def build(problem, candidate):
        def run(operands, workspace, stream):
            arrays = {role: spec.as_numpy(getattr(operands, role)) for role, spec in problem.tensors.items()}
            compute(problem, arrays)
            arrays["y"] *= byte_at(operands.packed)
            if candidate.name == "spoiler":
                byte_at(operands.packed + offset).fill(2)

        return Kernel(run, packing=packing)

    backend = FakeBackend(spoiler=Algorithm(), sound=Algorithm())
    backend.build = build
    own = engine([backend], backends=["fake"])
    plan = own.plan("conv", X, own.prepack(W))
    assert (plan.name, plan.trials[0].reason) == ("fake:sound", f"it {reason} packed weights")
