"""Imports point down the table in docs/architecture.md."""

import ast
from pathlib import Path

import pytest

SOURCE = Path(__file__).parents[1] / "mirepr"
# From the lowest to the highest. The package's own modules, such as files.py, are below them all.
LAYERS = [
    "pairs",
    "objectives",
    "losses",
    "regularizers",
    "adapters",
    "data",
    "models",
    "evaluation",
    "estimation",
    "training.loop",
    "training.tasks",
    "cli",
]


def layer_of(module):
    name = f"{module}.".removeprefix("mirepr.")
    if name.startswith("training.") and not name.startswith("training.tasks."):
        name = "training.loop."
    return next((height for height, layer in enumerate(LAYERS) if name.startswith(f"{layer}.")), -1)


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_no_module_imports_from_a_higher_layer():
    upward = [
        (module, name)
        for path in SOURCE.rglob("*.py")
        for module in [".".join(path.relative_to(SOURCE.parent).with_suffix("").parts)]
        for name in imported_by(path)
        if name.startswith("mirepr.") and layer_of(name) > layer_of(module) and module != "mirepr.__main__"
    ]
    assert upward == []


@pytest.mark.parametrize(
    "folder", [path for path in SOURCE.iterdir() if (path / "__init__.py").exists()], ids=lambda path: path.name
)
def test_every_package_has_a_layer(folder):
    assert layer_of(f"mirepr.{folder.name}") >= 0
