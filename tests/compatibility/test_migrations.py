import ast
from pathlib import Path

from metrana.store.formats import migrations


def test_no_migration_imports_live_code():
    folder = Path(migrations.__file__).parent
    imported = {
        name
        for path in folder.rglob("*.py")
        if path.name != "env.py"
        for node in ast.walk(ast.parse(path.read_text()))
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [])
        + ([alias.name for alias in node.names] if isinstance(node, ast.Import) else [])
        if name.startswith("metrana")
    }
    assert imported
    assert [name for name in imported if not name.startswith(migrations.__name__)] == []
