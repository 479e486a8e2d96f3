"""No module imports itself by way of others. Imports inside functions and under TYPE_CHECKING count too."""

import ast
import graphlib
from importlib.util import resolve_name
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGES = {"metrana": "metrana", "callbacks": "metrana.callbacks", "integrations": "metrana.integrations"}


def modules_in(root):
    """The file of each module, by its full name."""
    return {
        ".".join([package, *path.relative_to(root / folder).with_suffix("").parts]).removesuffix(".__init__"): path
        for folder, package in PACKAGES.items()
        for path in (root / folder).rglob("*.py")
    }


def imports_of(name, path, modules):
    package = name if path.name == "__init__.py" else name.rpartition(".")[0]
    for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" if f"{base}.{alias.name}" in modules else base for alias in node.names)


def check_for_circles(root):
    modules = modules_in(root)
    graph = {name: modules.keys() & imports_of(name, path, modules) for name, path in modules.items()}
    graphlib.TopologicalSorter(graph).prepare()


def test_there_is_no_import_circle():
    check_for_circles(ROOT)


@pytest.mark.parametrize(
    "closing", ["def later():\n    from metrana import a", "if TYPE_CHECKING:\n    from ..a import Thing"]
)
def test_a_hidden_circle_would_be_found(tmp_path, closing):
    for name, source in {"metrana/a.py": "import metrana.callbacks.b", "callbacks/b.py": closing}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(source)
    with pytest.raises(graphlib.CycleError):
        check_for_circles(tmp_path)
