import ast
import re
from urllib.parse import unquote

import pytest

import metrana.query
from metrana.cli import main
from tests.docs.pages import PAGES, ROOT, page_name, prose, read

MANUAL = "\n".join(map(read, PAGES))
PUBLIC_MODULES = [
    *(f"metrana/{name}.py" for name in ("__init__", "metrics", "plot")),
    *(f"metrana/{name}/__init__.py" for name in ("query", "server", "transfer")),
    *(str(path.relative_to(ROOT)) for folder in ("callbacks", "integrations") for path in (ROOT / folder).glob("*.py")),
]


def undocumented(names):
    """The names that the manual never shows as code. In prose, `log` or `close` could be any word."""
    code = " ".join(re.findall(r"```.*?```|`[^`]+`", MANUAL, re.DOTALL))
    return sorted(set(names) - set(re.findall(r"\w+", code)))


@pytest.mark.parametrize("module", sorted(PUBLIC_MODULES))
def test_public_names_are_in_the_manual(module):
    # Read, not imported: some of these load a whole framework.
    exported = [
        name
        for statement in ast.parse(read(ROOT / module)).body
        if ast.unparse(statement).startswith("__all__")
        for name in ast.literal_eval(statement.value)
    ]
    assert undocumented(exported) == []


@pytest.mark.parametrize("owner", [metrana.Run, metrana.query.QueryClient])
def test_public_methods_are_in_the_manual(owner):
    assert undocumented(name for name in dir(owner) if not name.startswith("_")) == []


def test_commands_are_in_the_manual():
    guide = read(ROOT / "docs" / "cli.md").partition("## Reference")[0]
    assert [name for name in main.commands if not re.search(rf"`{name}`|metrana {name}\b", guide)] == []


def anchors(page):
    titles = re.findall(r"^#+ (.+)$", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}


def links(page):
    text = re.sub(r"`[^`\n]+`", "code", prose(page))
    targets = re.findall(r"\]\(([^)\s]+)", text) + re.findall(r'(?:src|href)="([^"]+)"', text)
    for target in targets:
        if not re.match(r"[a-z]+:", target):
            path, _, anchor = unquote(target).partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


@pytest.mark.parametrize("page", PAGES, ids=page_name)
def test_links_resolve(page):
    broken = [
        f"{path}#{anchor}"
        for path, anchor in links(page)
        if not path.exists() or (anchor and path.suffix == ".md" and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    readme, *others = PAGES
    assert set(others) - {path for path, _ in links(readme)} == set()
