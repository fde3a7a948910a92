"""Quantized conv and deconv: the functions, plans and every candidate, against exact sums."""

import contextlib
import gc
import json

import numpy as np
import pytest
import torch

import convengine as ce
from convengine.backend import Candidate, Kernel, Tier
from convengine.cli.workloads import problems_of, read_workload
from convengine.dispatch.launch import Launch
from convengine.ir.notation import parse_problem
from convengine.plugin_api.kernel import unknown_features
from convengine.reference import ReferenceBackend
from convengine.testing import check_problem, quantized_problems
from tests.fakes import FakeBackend
from tests.quantized import BACKENDS, QuantizedCase, quantized_lines
from tests.strategies import check_all
from tests.support import assert_no_candidate_fails, engine, stored_engine
from tests.test_native_plans import call

LINE = "conv uint8 x=2x16x9x10 w=24x16x3x3 padding=1 channels_last bias x_encoding=0.1:7 y_encoding=0.2:9"
X, W = np.ones((1, 2, 3, 3), np.uint8), np.ones((4, 2, 1, 1), np.int8)
PLAIN = ce.Quantization((1, 0), 1, (1, 0))


def run_every_candidate(backend, case):
    """Yields each one's name, once it has written the case's result."""
    if unknown_features(backend, case.problem):  # An engine would not show it the problem.
        return
    with contextlib.suppress(ce.UnsupportedError):
        for candidate in backend.candidates(case.problem, Tier.FIRST):
            case.run_kernel(backend.build(case.problem, candidate))
            yield candidate.name


@pytest.mark.parametrize("name", BACKENDS)
def test_every_candidate_of_ours_matches_exact_sums(name, seed):
    methods = set()

    def check(line):
        case = QuantizedCase(line)
        for method in run_every_candidate(BACKENDS[name], case):
            case.check(case.out)
            methods.add(method)

    check_all(quantized_lines(), check, seed, examples=60)
    for shapes in (
        "x=1x70x9x11 w=130x70x3x3",
        "x=2x70x9x11 w=70x1x5x5 groups=70",
        "x=3x300x7x5 w=1100x300x1x1",
    ):
        check(f"conv uint8 {shapes} channels_last x_encoding=0.1:77 y_encoding=0.3:99 bias prepacked")
    assert {"int8_dots", "int8_depthwise"} < methods | {"others"}
    assert ("int8_tiles" in methods, "int8_winograd" in methods) == ("amx" in name, "vnni" not in name)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("w", ["40x32x1x1", "40x32x3x3", "32x4x3x3 groups=8", "32x1x3x3 groups=32 stride=2"])
def test_every_candidate_adapts_to_other_sizes_with_the_same_packing(name, w):
    backend, line = (
        BACKENDS[name],
        f"conv uint8 x={{}} w={w} padding=1 channels_last y_encoding=0.3:99 prepacked",
    )
    line = line.replace(" padding=1", "") if "1x1" in w else line
    lender = parse_problem(line.format("1x32x14x14"))
    for shape in ("1x32x1x1", "2x32x5x37", "1x32x2x1100"):
        case = QuantizedCase(line.format(shape))
        for candidate in backend.candidates(lender, Tier.FIRST):
            kernel = backend.build(case.problem, backend.adapt(case.problem, candidate))
            assert kernel.packing.key == backend.build(lender, candidate).packing.key
            case.run_kernel(kernel)
            case.check(case.out)


@pytest.mark.parametrize("backend", ["onednn", "reference"])
def test_the_other_backends_and_the_rewrites_pass_their_checks(backend, seed):
    passed = []
    check_all(
        quantized_lines(),
        lambda line: passed.append(assert_no_candidate_fails(backend, parse_problem(line))),
        seed,
        20,
    )
    assert any(passed)


@pytest.mark.parametrize(
    "line",
    [
        "deconv x=1x8x1x4 w=8x8x1x2 stride=1x2 output_padding=0x1",
        "deconv x=1x8x1x4 w=8x8x1x3 stride=1x3 padding=0x1:0 output_padding=0x1",
        "deconv x=1x1x13x15 w=1x1x1x7 stride=3x1 padding=0x3",
        "conv x=1x17x17x2 w=192x17x3x1 dilation=3x1 padding=3x0",
        "conv x=1x48x14x15 w=48x48x1x7 stride=2x1 padding=0x2:6",
    ],
)
def test_onednn_is_denied_the_integers_that_it_gets_wrong_or_crashes_on(line):
    words = "uint8 channels_last bias prepacked x_encoding=0.02:131 y_encoding=0.3:7"
    assert_no_candidate_fails("onednn", parse_problem(f"{line} {words}"))


def test_the_reference_matches_exact_sums():
    for problem in (each for each in quantized_problems() if min(each.x.strides) >= 0):
        case = QuantizedCase(str(problem))
        assert list(run_every_candidate(ReferenceBackend(), case))
        case.check(case.out)


@pytest.mark.filterwarnings("ignore:none of")
def test_a_call_matches_exact_sums(device, seed):
    own = engine(tuning_budget=0.05)
    lines = quantized_lines(for_graphs=False)
    check_all(lines, lambda line: QuantizedCase(line, device).run_and_check(own), seed, examples=30)


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("shapes", ["x=1x65793x1x2 w=17x65793x1x1", "x=1x1827x4x4 w=17x1827x3x3"])
@pytest.mark.parametrize(("x", "zero_point"), [(255, 0), (0, 255)])
def test_the_largest_sums_are_exact(name, shapes, x, zero_point):
    case = QuantizedCase(f"conv uint8 {shapes} channels_last x_encoding=1:{zero_point} prepacked")
    for role, value in (("x", x), ("w", -128), ("w_scale", 1)):
        case.tensors[role].fill_(value)
    for _ in run_every_candidate(BACKENDS[name], case):
        assert torch.equal(case.out, case.truth().float())
    assert case.out.abs().min() > 5e8


@pytest.mark.parametrize("name", BACKENDS)
@pytest.mark.parametrize("w_scale", [2.0**-1, 2.0**30], ids=["ties", "beyond int32"])
@pytest.mark.parametrize("activation", ["", "activation=leaky_relu alpha=1"])
def test_ties_round_to_even_before_the_zero_point_is_added_and_the_ends_saturate(name, w_scale, activation):
    case = QuantizedCase(f"conv int8 x=1x1x16x16 w=70x1x1x1 y=1x70x16x16/cl y_encoding=1:101 {activation}")
    case.tensors["x"].view(-1)[:] = torch.arange(-128, 128)
    case.tensors["w"].fill_(3), case.tensors["w_scale"].fill_(w_scale)
    for _ in run_every_candidate(BACKENDS[name], case):
        assert torch.equal(case.out.double(), case.truth())
    assert (case.out.min(), case.out.max()) == (-91 if w_scale < 1 else -128, 127)


class Pairs(ReferenceBackend):
    """Saturates each pair of products to 16 bits, as the instruction for bytes does without VNNI."""

    name, is_last_resort = "pairs", False

    def candidates(self, problem, tier):
        return [Candidate("pairs")] if tier is Tier.FIRST and problem.encodings else []

    def build(self, problem, candidate):
        def run(operands, workspace, stream):
            x, w, y, scales = (
                spec.as_numpy(getattr(operands, role)) for role, spec in problem.tensors.items()
            )
            pairs = np.einsum(
                "ncpi,kcp->nkci",
                *(a.astype(int).reshape(len(a), -1, 2, *a.shape[2:]) for a in (x, w[..., 0])),
            )
            y[...] = pairs.clip(-(2**15), 2**15 - 1).sum(2) * scales[:, None]

        return Kernel(run)


@pytest.mark.parametrize(("limit", "winner"), [(65, "reference"), (64, "pairs")])
@pytest.mark.filterwarnings("ignore:none of", "ignore:.*is left out")
def test_a_kernel_that_saturates_loses_unless_the_weights_rule_that_out(limit, winner):
    own = engine([Pairs()], backends=["pairs", "reference"])
    x, w = np.full((1, 8, 40), 255, np.uint8), own.prepack(np.full((8, 8, 1), limit, np.int8))
    plan = own.plan("conv", x, w, quantization=ce.Quantization((1, 0), 1))
    assert plan.backend == winner
    assert (plan(x, w) == 8 * 255 * limit).all()
    assert any("on extreme values" in trial.reason for trial in plan.trials) == (limit > 64)


def test_a_plan_for_narrow_weights_refuses_wider_ones():
    own = engine()
    plan = own.plan("conv", X, own.prepack(W), quantization=PLAIN)
    assert "w_bits=7" in plan.problem
    with pytest.raises(ce.ArgumentError, match="beyond -64 to 64"):
        plan(X, own.prepack(W * 65))
    assert (own.plan("conv", X, own.prepack(W * 65), quantization=PLAIN)(X, own.prepack(W)) == 2).all()


@pytest.mark.parametrize("fault", ["leaves", "spills"])
def test_the_check_sees_a_byte_that_is_not_written_or_should_not_be(fault):
    class Faulty(Pairs):
        def build(self, problem, candidate):
            def run(operands, workspace, stream):
                y = problem.y.as_numpy(operands.y)
                before = y[0, 3, 2]
                ReferenceBackend().build(problem, candidate).run(operands, workspace, stream)
                if fault == "leaves":
                    y[0, 3, 2] = before
                else:
                    problem.y.as_numpy(operands.y + 1)[0, 3, 2] = 250

            return Kernel(run)

    trials = check_problem(Faulty(), parse_problem("conv uint8 x=1x4x9 w=8x4x1 y=1x8x9/144,18,2 y_encoding"))
    assert f"it set {71 if fault == 'leaves' else 73} elements" in trials[0].reason


def test_a_plugin_for_interface_1_gets_only_the_problem_in_floats():
    fake = FakeBackend()
    case = QuantizedCase(f"{LINE} side_input side_input_encoding=0.1:3 activation=silu prepacked")
    plan = case.plan(own := engine([fake], backends=["fake"], selection="heuristic"))
    case.run_and_check(own)
    assert plan.name.startswith("dequantize > fake")
    assert {spec.dtype for problem in fake.asked for spec in problem.tensors.values()} == {"float32"}
    assert list(ce.backend.DType) == ["float64", "float32", "float16", "bfloat16"]
    assert not any(problem.encodings for problem in ce.testing.problems())


def test_a_backend_without_tables_gets_only_the_problem_in_floats():
    line = f"{LINE} sums_encoding=0.13:120 table_encoding=0.07:99"
    trials = check_problem("simd", parse_problem(line))
    assert {trial.name.split()[0] for trial in trials if trial.outcome == "won"} >= {"dequantize"}
    assert not any("int8_" in trial.name or trial.outcome == "wrong" for trial in trials)


@pytest.mark.parametrize("pin", ["simd:*", "onednn:*", "dequantize", "split*"])
def test_a_native_plan_holds_its_scales(pin):
    case = QuantizedCase(f"{LINE} w_bits=7 prepacked")
    capsule = case.plan(engine(selection="heuristic", pin={str(case.problem): pin})).native
    gc.collect()
    assert call(capsule, case, w=None, w_scale=None) == (0, "")
    case.check(case.out)


def test_warm_calls_run_in_c_and_tell_quantizations_apart(monkeypatch):
    own, others = (
        engine(cache={"key": "exact"}),
        [ce.Quantization((1, 0), [1, 2, 3, n], (1, 0)) for n in (4, 5)],
    )
    for each in others * 2:
        own.conv(X, W, quantization=each)
    monkeypatch.setattr(Launch, "run", None)
    assert [own.conv(X, W, quantization=each)[0, 3, 0, 0] for each in others] == [8, 10]
    assert own.stats().tunings == 1


def test_other_scales_share_a_stored_selection_and_other_sizes_borrow_it():
    QuantizedCase(LINE).run_and_check(stored_engine())
    later = stored_engine()
    QuantizedCase(LINE.replace("0.1:7", "0.5:200")).run_and_check(later)
    QuantizedCase(LINE.replace("9x10", "13x6")).run_and_check(later)
    assert (later.stats().tunings, later.stats().recalls, later.stats().borrowings) == (0, 1, 1)


def test_the_side_input_may_be_the_result():
    case = QuantizedCase(f"{LINE} side_input side_input_encoding=0.1:50 activation=relu")
    side = case.tensors["side_input"].clone()
    case.check(engine().conv(*case.operands, **case.arguments | {"side_input": side, "out": side}))


def test_without_input_channels_the_result_is_the_bias():
    y = ce.conv(X[:, :0], W[:, :0], np.float32([1, 2, 3, 400]), quantization=PLAIN)
    assert y[0, :, 0, 0].tolist() == [1, 2, 3, 255]


def test_our_own_arrays_hold_integers():
    y = ce.conv(ce.to_device(X, "cpu"), W, quantization=ce.Quantization((1, 2), 3, (1, 0, "int8")))
    assert (np.from_dlpack(y).dtype, np.from_dlpack(y).max()) == (np.int8, -6)


def test_a_quantized_problem_reads_back_from_its_line(seed):
    def check(line):
        problem = parse_problem(line, "cuda")
        assert parse_problem(str(problem), "cuda") == problem

    check_all(quantized_lines(), check, seed, examples=60)


def test_a_workload_poses_the_problem_of_a_call(tmp_path):
    path = tmp_path / "layers.json"
    path.write_text(json.dumps([{"x": [2, 3, 3], "w": [4, 2, 1, 1], "dtype": "UInt8"}]))
    assert [*map(str, problems_of(read_workload(path), "cpu"))] == [
        engine().plan("conv", X, W, quantization=PLAIN).problem
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *((((scale, 0), 1), f"x has the scale {scale}") for scale in (0.0, -1.0, np.inf, np.nan)),
        (((1, 0), 1, (1e-39, 0)), "y has the scale 1e-39; expected at least 1.18e-38"),
        (((1e-50, 0), 1), "x has the scale 0.0"),
        (((1, 0), [1, 1, 0, 1]), "w has the scale 0.0"),
        (((1, 0), [1, 1, 1]), "3 scales for w; expected one, or 4"),
        (((1, 0), "1"), "expected numbers"),
        (((1, 256), 1), "zero point of x is 256; expected 0 to 255"),
        (((1, -1), 1), "zero point of x is -1; expected 0 to 255 for uint8"),
        (((1, 0.5), 1), "expected an integer"),
        (((1, 0), 1, (1, 128, "int8")), "zero point of y is 128; expected -128 to 127"),
        (((1, 0), 1, (1, 0, "float16")), "expected int8 or uint8"),
        ((0.1, 1), "expected a scale and a zero point"),
    ],
)
def test_a_bad_quantization_is_refused(arguments, message):
    with pytest.raises((ce.ArgumentError, ce.ArgumentTypeError), match=message):
        ce.conv(X, W, quantization=ce.Quantization(*arguments))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"quantization": None}, "x has dtype uint8; expected a floating-point type, or a Quantization"),
        ({"quantization": (1, 0)}, "expected a Quantization"),
        ({"x": X.astype(np.float32)}, "x has dtype float32; expected int8 or uint8"),
        ({"w": W.astype(np.uint8)}, "w has dtype uint8; expected int8"),
        ({"bias": np.ones(4, np.float64)}, "bias has dtype float64; expected float32"),
        ({"out": np.ones((1, 4, 3, 3), np.int8)}, "out has dtype int8; expected uint8"),
        ({"side_input": np.ones((1, 4, 3, 3), np.int8)}, "expected it in the quantization too"),
        (
            {"x": np.ones((1, 65794, 1), np.uint8), "w": np.ones((1, 65794, 1), np.int8)},
            "could overflow int32",
        ),
    ],
)
def test_a_bad_call_is_refused(changes, message):
    with pytest.raises((ce.ArgumentError, ce.ArgumentTypeError), match=message):
        ce.conv(**{"x": X, "w": W, "quantization": PLAIN} | changes)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("conv_backward_data int8", "only conv and deconv are quantized"),
        ("conv y_encoding", "expected it with int8 or uint8 only"),
        ("conv int8 x_encoding=1", "expected a scale and a zero point"),
        ("conv int8 x_encoding=0,5:1", "expected a scale and a zero point"),
        ("conv int8 x_encoding=uint8:1:0", "expected the problem's type, int8"),
        ("conv int8 table_encoding", "expected sums_encoding too"),
        ("conv int8 w_bits=4", "expected 7 or 8"),
        ("conv int8 x_scale", "cannot take the prologue"),
    ],
)
def test_a_bad_line_is_refused(line, message):
    with pytest.raises(ce.ArgumentError, match=message):
        parse_problem(f"{line} x=1x2x3 w=2x2x1")
