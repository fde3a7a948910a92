"""What a release offered, and what users stored with it, still works. Files in released/ are never edited."""

import argparse
import importlib
import inspect
import pickle
import shutil

import pytest
import torch

import convengine as ce
import convengine.torch as cet
from benchmarks.checks import dependence
from convengine.cli import main
from convengine.runtimes.cpu.runtime import cpu_runtime
from convengine_onednn.backend import OneDnnBackend
from tests.support import ROOT, Case, engine
from tests.torch_models import Outer

RELEASED = ROOT / "tests" / "released"
STORED = {
    "conv x=1x4x9x9 w=4x4x3x3 padding=1 bias activation=relu": ("unfuse",),
    "deconv_backward_filter float16 x=2x4x9 w=4x2x3 stride=2 channels_last": ("as_2d", "widen"),
}


def parameters(function):
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return
    for position, p in enumerate(signature.parameters.values()):
        place = position if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD) else "keyword"
        yield f"{p.name} at {place}" + ("" if p.default is p.empty else ", optional")


def flags(parser):
    for action in parser._actions:
        yield from (f"{parser.prog} {flag}" for flag in action.option_strings or [action.dest])
        if isinstance(action, argparse._SubParsersAction):
            for command in action.choices.values():
                yield from flags(command)


def interface(modules):
    """A line for each public name, member, parameter, config field and flag."""
    lines = set(flags(ce.cli._parser())) | {f"config {name}" for name in ce.Config.model_fields}
    lines |= {f"config cache.{name}" for name in type(ce.Config().cache).model_fields}
    for module in map(importlib.import_module, modules):
        for name in module.__all__:
            value, members = getattr(module, name), {}
            if inspect.isclass(value):
                ours = (base for base in value.__mro__ if base.__module__.startswith("convengine"))
                members = {f".{m}": getattr(value, m, None) for b in ours for m in vars(b) if m[0] != "_"}
            for suffix, member in ({"": value} | members).items():
                path = f"{module.__name__}.{name}{suffix}"
                lines.add(path)
                if inspect.isfunction(member) or (
                    member is value and "__init__" in getattr(value, "__dict__", ())
                ):
                    lines |= {f"{path}({parameter})" for parameter in parameters(member)}
    return lines


@pytest.mark.parametrize("path", sorted(RELEASED.glob("interface-*.txt")), ids=lambda path: path.name)
def test_nothing_has_left_the_public_interface(path):
    modules, *lines = path.read_text().splitlines()
    assert sorted(set(lines) - interface(modules.split())) == []


@pytest.mark.parametrize("source", ["store", "export"])
def test_stored_selections_serve_without_tuning(source, tmp_path, monkeypatch):
    runtime = cpu_runtime(1)
    monkeypatch.setattr(runtime, "model", "Any processor, 1 thread")
    monkeypatch.setattr(OneDnnBackend, "fingerprint", lambda self, device: "any oneDNN")
    config = shutil.copy(RELEASED / "config-1.toml", tmp_path)
    if source == "store":
        shutil.copy(RELEASED / "selections-1.db", tmp_path)
    else:
        assert main(["cache", "import", str(RELEASED / "export-1.json"), "--config", config]) == 0
    with runtime.activate(), ce.Engine(ce.Config.load(config)) as engine:
        for line, rewrites in STORED.items():
            case = Case(line)
            plan = case.plan(engine)
            assert plan.rewrites[: len(rewrites)] == rewrites
            case.run_and_check(engine)
        assert (engine.stats().tunings, engine.stats().recalls) == (0, len(STORED))


def test_a_config_keeps_its_meaning():
    config = ce.Config.load(RELEASED / "config-1.toml")
    assert (config.workspace_limit, config.cache.max_size, config.tuning_budget) == (
        512 * 10**6,
        8 * 2**20,
        1.5,
    )
    assert config.cache.path == RELEASED / "selections-1.db"


@pytest.fixture
def models():
    """A small network in each form, with an input `x` and its result `y`."""
    return torch.load(RELEASED / "models-1.pt", weights_only=False)


@pytest.mark.parametrize("name", ["converted", "converted with an engine", "frozen"])
def test_a_pickled_model_loads_and_computes_with_an_engine(name, models, caplog):
    with caplog.at_level("INFO", "convengine"), torch.no_grad():
        torch.testing.assert_close(models[name](models["x"]), models["y"])
        dependence(models["y"], models[name](-models["x"]))
    assert [record.getMessage().split()[0] for record in caplog.records] == ["conv", "deconv"]


def test_a_frozen_models_state_dict_loads(models):
    for parameter in models["stock"].parameters():
        parameter.detach().normal_()
    frozen = cet.freeze(models["stock"], models["x"])
    frozen.load_state_dict(models["frozen state_dict"])
    torch.testing.assert_close(frozen(models["x"]), models["y"])


def test_the_state_dict_of_a_partly_traced_model_with_a_shared_layer_loads():
    stored = torch.load(RELEASED / "frozen-keys-1.pt")
    frozen = cet.freeze(Outer(), stored["x"], engine(selection="heuristic"))
    frozen.load_state_dict(stored["state_dict"])
    torch.testing.assert_close(frozen(stored["x"]), stored["y"])
    stored["state_dict"]["inner.shared_conv_1_frozen.weight"][0, 0] += 1
    with pytest.raises(ce.ArgumentError, match=r"different weights for the calls of inner\.sharedConv"):
        frozen.load_state_dict(stored["state_dict"])


def test_pickled_values_load_from_the_paths_that_their_classes_had():
    spec, problem, candidate, operands, source, stats, array = pickle.loads(
        (RELEASED / "values-1.pickle").read_bytes()
    )
    assert (spec, array.numpy().tolist()) == (ce.TensorSpec((1, 2, 3), "float16"), [1, 2])
    assert problem == Case("deconv x=1x2x5 w=2x2x3 bias activation=elu").problem
    assert (str(candidate), candidate.notes) == ("own(rows=2)", {ce.backend.Note.TF32})
    assert (operands, source) == (ce.backend.Operands(1, 2, 3), ce.backend.Source("own", "own.cu"))
    assert stats == ce.Engine().stats()
