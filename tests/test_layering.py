"""Imports point one way."""

import ast

import pytest

from tests.support import ROOT

PACKAGE = ROOT / "convengine"
# Everything in the package, from the bottom up. A part may import only those before it.
PARTS = [
    "errors",
    "_support",
    "selection",
    "ir",
    "config",
    "passes",
    "executor",
    "plugin_api",
    "runtimes",
    "backend",
    "reference",
    "rewrites",
    "arrays",
    "planning",
    "dispatch",
    "plan",
    "engine",
    "api",
    "graph",
    "testing",
    "__init__",
    "onnx",
    "cli",
    "__main__",
    "torch",
    "jax",
]


def imports(path):
    for file in path.rglob("*.py") if path.is_dir() else [path]:
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{file} has a relative import"
                is_root = node.module == "convengine"
                yield from (f"convengine.{alias.name}" for alias in node.names) if is_root else [node.module]


def ours(path):
    return {name for name in imports(path) if name.startswith("convengine")}


def parts_imported_by(part):
    path = PACKAGE / part if (PACKAGE / part).is_dir() else PACKAGE / f"{part}.py"
    return {[*name.split("."), "__init__"][1] for name in ours(path)} - {part}


def test_every_module_is_in_a_part_and_few_lie_at_the_root():
    assert {path.relative_to(PACKAGE).parts[0].removesuffix(".py") for path in PACKAGE.rglob("*.py")} == set(
        PARTS
    )
    assert len(list(PACKAGE.glob("*.py"))) <= 12


def test_the_core_imports_no_plugin():
    assert {name.partition(".")[0] for name in ours(PACKAGE)} == {"convengine"}


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_only_earlier_ones(part):
    assert parts_imported_by(part) - set(PARTS[: PARTS.index(part)]) == set()


def test_selection_knows_nothing_of_convolution():
    assert parts_imported_by("selection") <= {"errors", "_support"}


@pytest.mark.parametrize("package", sorted(ROOT.glob("plugins/*/convengine_*")), ids=lambda path: path.name)
def test_a_plugin_imports_only_the_plugin_interface(package):
    assert {name for name in ours(package) if not name.startswith(package.name)} == {"convengine.backend"}
