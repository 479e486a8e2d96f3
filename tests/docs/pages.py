"""The manual's pages, and the code blocks in them."""

import difflib
import re
import subprocess
import sys
import textwrap
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
SHELLS = ("sh", "bash", "shell", "console")

_FENCE = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^\1```", re.MULTILINE | re.DOTALL)


class Block(NamedTuple):
    language: str
    code: str
    first_line: int


def read(page):
    return page.read_text(encoding="utf-8")


def blocks(page):
    text = read(page)
    return [
        Block(fence[2], textwrap.dedent(fence[3]), text.count("\n", 0, fence.start(3)) + 1)
        for fence in _FENCE.finditer(text)
    ]


def printed_blocks(page):
    """The blocks that show output: each `text` block right after Python that prints, or after `<!-- printed -->`."""
    text, fences = read(page), list(_FENCE.finditer(read(page)))
    return [
        fence[3]
        for previous, fence in zip([None, *fences], fences, strict=False)
        if fence[2] == "text"
        and (
            text[: fence.start()].rstrip().endswith("<!-- printed -->")
            or (
                previous
                and previous[2] == "python"
                and "print(" in previous[3]
                and not text[previous.end() : fence.start()].strip()
            )
        )
    ]


def unprinted_lines(page, output, *, exact):
    """The lines of a page's output blocks that it did not print. A page may wrap them.

    A training's figures differ between machines, so without `exact` it is enough that a line has the same form.
    """
    shown = [" ".join(line.split()) for block in printed_blocks(page) for line in block.splitlines()]
    if exact:
        return [line for line in shown if line not in " ".join(output.split())]
    forms = [re.sub(r"[\d.,]+", "#", " ".join(line.split())) for line in output.splitlines()]
    wanted = {line: re.sub(r"[\d.,]+", "#", line) for line in shown}
    unseen = [line for line in shown if wanted[line] not in " ".join(forms)]
    return [line for line in unseen if not difflib.get_close_matches(wanted[line], forms, cutoff=0.7)]


def prose(page):
    return _FENCE.sub("", read(page))


def runnable_pages(kind):
    """The pages with code that start with `<!-- test: kind -->`, or with no such line if `kind` is None."""
    return [
        page
        for page in PAGES
        if next(iter(re.findall(r"^<!-- test: (training|legacy) -->", read(page), re.MULTILINE)), None) == kind
        and any(block.language in ("python", *SHELLS) for block in blocks(page))
    ]


def page_name(page):
    return page.name


def run_page(page, folder):
    """Run a page in a process of its own, since pages leave runs open and start frameworks."""
    command = [sys.executable, "-m", "tests.docs.run_page", str(page), str(folder)]
    return subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)


def assert_page_runs(page, folder, *, exact=True):
    done = run_page(page, folder)
    assert done.returncode == 0, f"{done.stdout[-1000:]}\n{done.stderr[-4000:]}"
    assert unprinted_lines(page, done.stdout, exact=exact) == [], f"it printed:\n{done.stdout[-4000:]}"
