"""The manual's examples run, it names all that users can set, and the code has its docstrings."""

import ast
import re

import pytest

import convengine as ce
from convengine.cli import main
from convengine.config import CacheConfig
from convengine.plugin_api import hookspecs
from convengine.rewrites import REWRITES
from tests.support import ROOT, run_python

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
    run_python(code, env={"JAX_PLATFORMS": "cpu"})


def test_the_deployment_example_ends_with_nothing_to_tune(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    (tmp_path / "deploy.toml").write_text('selection = "cached_only"\ntuning_budget = 0')
    (commands,) = blocks(ROOT / "docs" / "tuning.md", "sh")
    tune, export, import_ = (command.split()[1:] for command in commands.splitlines())
    assert [main(tune), main(export)] == [0, 0]
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "twin"))
    capsys.readouterr()
    assert [main(import_), main(tune)] == [0, 0]
    assert "\n0 of " in capsys.readouterr().out


def test_every_link_leads_to_a_file():
    links = [(page, link) for page in PAGES for link in re.findall(r"\]\(([^)]+)\)", page.read_text())]
    assert [link for page, link in links if not (page.parent / link).exists()] == []


def test_the_pin_example_pins(tmp_path):
    (tmp_path / "pin.toml").write_text(blocks(ROOT / "docs" / "configuration.md", "toml")[0])
    specs = (ce.TensorSpec(shape) for shape in ((1, 64, 56, 56), (64, 64, 3, 3), (64,)))
    plan = ce.Engine(ce.Config.load(tmp_path / "pin.toml")).plan("conv", *specs, padding=1, activation="relu")
    assert plan.name.startswith("unfuse > onednn:jit:")


def first_cells(page):
    """The code in the first column of a page's tables."""
    cells = re.findall(r"^\| (.*?) \|", (ROOT / "docs" / page).read_text(), re.MULTILINE)
    return {name for cell in cells for name in re.findall(r"`([^`]+)`", cell)}


def test_every_field_rewrite_and_counter_has_a_row_of_its_own():
    fields = {*ce.Config.model_fields} - {"cache"} | {f"cache.{name}" for name in CacheConfig.model_fields}
    assert fields == first_cells("configuration.md")
    assert {rewrite.name for rewrite in REWRITES} - first_cells("backends.md") == set()
    assert set(vars(ce.Engine().stats())) - first_cells("tuning.md") == set()


def test_every_hook_and_public_name_stands_in_the_manuals_code():
    """As a whole name, and one of convengine's: not as an English word, nor as part of a longer name."""
    manual = "".join(page.read_text() for page in PAGES)
    spans = re.findall(r"`([^`\n]+)`", re.sub(r"(?ms)^```.*?^```", "", manual))
    named = {re.match(r"(?:ce\.|convengine\.)?(\w*)", span)[1] for span in spans}
    named |= set(re.findall(r"\b(?:ce|convengine)\.(\w+)", manual))
    hooks = [name for name in vars(hookspecs) if name.startswith("convengine_")]
    assert {*hooks, *ce.__all__} - named == set()


def definitions(node):
    """The classes and functions of a module or a class, without those inside functions."""
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            yield node, child
        if not isinstance(child, ast.FunctionDef):
            yield from definitions(child)


def test_every_class_and_public_function_has_a_docstring():
    """A method needs none if a base class documents it, or a Protocol whose methods its class all has."""
    paths = [*ROOT.glob("convengine/**/*.py"), *ROOT.glob("plugins/*/convengine_*/**/*.py")]
    found = [(path, *pair) for path in paths for pair in definitions(ast.parse(path.read_text()))]
    classes = [node for _, _, node in found if isinstance(node, ast.ClassDef)]

    def bases(cls):
        return {re.search(r"(\w+)(\[.*)?$", ast.unparse(base))[1] for base in cls.bases}

    def methods(cls):
        return {n.name: n for n in cls.body if isinstance(n, ast.FunctionDef) and not n.name.startswith("_")}

    def is_documented_above(cls, name):
        return any(
            (name in methods(other) and ast.get_docstring(methods(other)[name]))
            or (other.name in bases(cls) and is_documented_above(other, name))
            for other in classes
            if other is not cls
            if other.name in bases(cls)
            or ("Protocol" in bases(other) and methods(other).keys() <= methods(cls).keys())
        )

    missing = [
        f"{path.relative_to(ROOT)}:{node.lineno} {node.name}"
        for path, parent, node in found
        if not ast.get_docstring(node) and (isinstance(node, ast.ClassDef) or not node.name.startswith("_"))
        if not (isinstance(parent, ast.ClassDef) and is_documented_above(parent, node.name))
    ]
    assert not missing, "\n".join(missing)
