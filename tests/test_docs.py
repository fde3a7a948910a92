"""The manual's examples run, and it names all that users can set."""

import re

import pytest

import convengine as ce
from convengine import hookspecs
from convengine.config import CacheConfig
from convengine.rewrites import REWRITES
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python")], ids=lambda page: page.name
)
def test_the_examples_run_and_their_assertions_hold(page, monkeypatch):
    monkeypatch.chdir(ROOT)
    code = "\n".join(blocks(page, "python"))
    assert "assert" in code
    exec(compile(code, page.name, "exec"), {})


def test_the_pin_example_pins(tmp_path):
    (tmp_path / "pin.toml").write_text(blocks(ROOT / "docs" / "configuration.md", "toml")[0])
    specs = (ce.TensorSpec(shape) for shape in ((1, 64, 56, 56), (64, 64, 3, 3), (64,)))
    plan = ce.Engine(ce.Config.load(tmp_path / "pin.toml")).plan("conv", *specs, padding=1, activation="relu")
    assert plan.name.startswith("unfuse > onednn:jit:")


def test_every_field_hook_rewrite_and_public_name_is_documented():
    manual = "".join(page.read_text() for page in PAGES)
    fields = [
        *ce.Config.model_fields.keys() - {"cache"},
        *(f"cache.{name}" for name in CacheConfig.model_fields),
    ]
    hooks = [name for name in vars(hookspecs) if name.startswith("convengine_")]
    assert [
        name for name in (*fields, *hooks, *(r.name for r in REWRITES)) if f"`{name}`" not in manual
    ] == []
    assert [name for name in ce.__all__ if name not in manual] == []
