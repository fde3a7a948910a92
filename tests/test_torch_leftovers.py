"""What no graph takes goes to Inductor on a GPU. The CPU stands in for one here, to check the cutting."""

import copy

import pytest
import torch
import torch._inductor.compile_fx
import torch.nn.functional as F

import convengine.torch as cet
from convengine.torch.capture import folded, leftovers
from convengine.torch.visits import recording
from tests.support import engine
from tests.test_torch_capture import BODIES
from tests.torch_models import Block, close, mixed_model, step, visits_of

pytestmark = pytest.mark.usefixtures("quick_torch")


@pytest.fixture
def compiled(monkeypatch):
    """The graphs that Inductor is given, with their inputs. They run as they are."""
    seen = []

    def compile_fx(module, inputs, config_patches):
        seen.append(
            (module, [each.meta["example_value"] for each in module.graph.find_nodes(op="placeholder")])
        )
        return module.forward

    monkeypatch.setattr(leftovers, "_suits_inductor", lambda value: True)
    monkeypatch.setattr(leftovers, "has_triton", lambda: True)
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", compile_fx)
    return seen


def attending(m, x):
    y = m.conv(x)
    rows = y.flatten(2).transpose(1, 2)[:, None]
    mixed = F.scaled_dot_product_attention(rows, rows, rows).cumsum(2).erfc()
    return m.conv(mixed[:, 0].transpose(1, 2).reshape(y.shape)).cumsum(1)


@torch.no_grad()
def test_a_stretch_is_compiled_once_for_all_sizes_with_its_channels_fixed(compiled):
    model = Block(attending)
    frozen = cet.freeze(model, torch.randn(2, 4, 5, 7))
    for shape in ((2, 4, 5, 7), (3, 4, 9, 6)):
        close(frozen(x := torch.randn(shape)), model(x), check_stride=True)
    ((_, inputs),) = compiled
    (y,) = (each for each in inputs if isinstance(each, torch.Tensor))
    assert [str(extent).isdigit() for extent in y.shape] == [False, True, False, False]
    assert "Inductor compiles 1 stretch" in cet.explain(frozen)


@pytest.mark.long
@pytest.mark.parametrize("body", BODIES)
def test_awkward_code_keeps_its_meaning_in_stretches(compiled, body, monkeypatch):
    monkeypatch.setattr(leftovers, "_MIN_OPERATIONS", 1)
    model = Block(body)
    frozen = cet.freeze(model, torch.randn(2, 4, 5, 7))
    for seed, shape in enumerate([(2, 4, 5, 7), (2, 4, 5, 7), (3, 4, 6, 9)]):
        x, results = torch.randn(shape), []
        for each in (frozen, model):
            torch.manual_seed(seed)
            results.append((each(given := x.clone()), given, each.kept, each.state_dict()))
        close(*results, check_stride=True)
    assert visits_of(frozen)


@pytest.mark.parametrize("trouble", ["Triton is not installed", "Inductor raised ZeroDivisionError"])
@torch.no_grad()
def test_a_stretch_that_cannot_be_compiled_runs_as_it_is_and_is_counted(
    compiled, trouble, monkeypatch, caplog
):
    monkeypatch.setattr(leftovers, "has_triton", lambda: "Triton" not in trouble)
    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", lambda *_, **__: 1 / 0)
    model, x, own = Block(attending), torch.randn(2, 4, 5, 7), engine(selection="heuristic")
    close(cet.freeze(model, x, own)(x), model(x))
    assert own.stats().unfused == 1
    assert trouble in caplog.text


@pytest.mark.parametrize(
    "where", [pytest.param("cpu", marks=pytest.mark.long), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def test_inductor_compiles_unfused_norms_that_train_round_our_convolutions(where, monkeypatch):
    if where == "cpu":
        monkeypatch.setattr(leftovers, "_suits_inductor", lambda value: True)
        monkeypatch.setattr(leftovers, "has_triton", lambda: True)
    monkeypatch.setattr(folded, "replace_trained", lambda graph, engine: [])
    model, own = mixed_model().to(where), engine(selection="heuristic")
    stock = copy.deepcopy(model).double()
    compiled = torch.compile(model, backend="convengine", options={"engine": own})
    for _ in range(2):
        with recording() as visits:
            found = step(compiled, x := torch.randn(2, 3, 7, 6, device=where))
        close((found, model.state_dict()), (step(stock, x.double()), stock.state_dict()), check_dtype=False)
    assert [each.folded.compiled_stretches for each in visits] == [1]
    assert (own.stats().rankings, own.stats().handbacks) == (8, 0)


@pytest.mark.gpu
@torch.no_grad()
def test_inductor_itself_compiles_them_and_a_cuda_graph_can_hold_them():
    model, x, own = (
        Block(attending).cuda(),
        torch.randn(2, 4, 5, 7, device="cuda"),
        engine(selection="heuristic"),
    )
    frozen = cet.freeze(model, x, own)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = frozen(x)
    x.normal_()
    graph.replay()
    close(y, model(x))
    with torch.compiler.set_stance("fail_on_recompile"):
        close(frozen(x := torch.randn(3, 4, 9, 6, device="cuda")), model(x))
    assert (visits_of(frozen)[0].folded.compiled_stretches, own.stats().unfused) == (1, 0)


def attending_alone(m, x):
    y = m.conv(x)
    rows = y.permute(0, 2, 3, 1).contiguous()
    return F.scaled_dot_product_attention(rows, rows, rows).contiguous().float()


@torch.no_grad()
def test_a_stretch_with_nothing_to_fuse_is_not_compiled(compiled):
    model, x = Block(attending_alone), torch.randn(2, 4, 5, 7)
    close(cet.freeze(model, x)(x), model(x))
    assert not compiled


def scaling_apart(m, x):
    return (m.conv(x).cumsum(1) * m.norm.weight[:, None, None]).cumsum(2)


def scaling_by_a_folded_weight(m, x):
    return (m.conv(x).cumsum(1) * m.conv.bias[:, None, None]).cumsum(2)


@pytest.mark.parametrize("body", [scaling_apart, scaling_by_a_folded_weight])
@torch.no_grad()
def test_a_stretch_gets_no_weight_that_is_watched(compiled, body, monkeypatch):
    """Inductor's kernels take pointers that may write, so each call would have to read the weight again."""

    def compile_fx(module, inputs, config_patches):
        def run(*values):
            assert all(each.data_ptr() for each in values if isinstance(each, torch.Tensor))
            return module.forward(*values)

        return run

    monkeypatch.setattr(torch._inductor.compile_fx, "compile_fx", compile_fx)
    model, x = Block(body), torch.randn(2, 4, 5, 7)
    frozen = cet.freeze(model, x)
    for _ in range(2):
        close(frozen(x), model(x))
    (visit,) = visits_of(frozen)
    assert (visit.folded.compiled_stretches, len(visit.folded.used)) == (1, 2)
    assert not visit.folded.watch.has_seen_access
    for each in (frozen, model):
        each.conv.bias.data += 1
        each.norm.weight.data += 1
    close(frozen(x), model(x))


@torch.no_grad()
def test_a_view_of_a_folded_weight_is_still_that_weights():
    frozen = cet.freeze(Block(lambda m, x: (m.conv(x), m.conv.bias[None])), x := torch.randn(2, 4, 5, 7))
    assert frozen(x)[1].data_ptr() == frozen.conv.bias.data_ptr()
