"""Imports point one way."""

import ast

import pytest

from tests.support import ROOT


def imports(folder):
    for path in folder.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                yield from (alias.name for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                yield node.module


def ours(folder):
    return {name for name in imports(folder) if name.startswith("convengine")}


def test_the_core_imports_no_plugin():
    assert {name.partition(".")[0] for name in ours(ROOT / "convengine")} == {"convengine"}


# A part may import only those before it. The modules beside them in the package are shared.
PARTS = "selection", "runtimes", "rewrites", "arrays", "planning", "testing", "cli", "torch", "jax"


@pytest.mark.parametrize("part", PARTS)
def test_a_part_imports_no_later_one(part):
    imported = {name.split(".")[1] for name in ours(ROOT / "convengine" / part) if "." in name}
    assert imported & set(PARTS[PARTS.index(part) + 1 :]) == set()


def test_selection_knows_nothing_of_convolution():
    outside = {n for n in ours(ROOT / "convengine" / "selection") if not n.startswith("convengine.selection")}
    assert outside <= {"convengine.errors"}


@pytest.mark.parametrize("package", sorted(ROOT.glob("plugins/*/convengine_*")), ids=lambda path: path.name)
def test_a_plugin_imports_only_the_plugin_interface(package):
    assert {name for name in ours(package) if not name.startswith(package.name)} == {"convengine.backend"}
