"""Only `store/segments/` knows how steps are laid out in rows."""

import re
from pathlib import Path

import metrana

PACKAGE = Path(metrana.__file__).parent
LAYOUT = re.compile(
    r"tables\.(segments|zones|rollups|numbers)\b|tables import .*\b(segments|zones|rollups|numbers)\b"
    r"|segments\.(cutting|packing|rollups|slices)\b|\b(rl_span|episode_span|starts_episode|values32|values64)\b"
)
OUTSIDE_THE_STORE = sorted(set(PACKAGE.iterdir()) - {PACKAGE / "store"})


def files_that_know_the_layout(folder):
    files = folder.rglob("*.py") if folder.is_dir() else [folder] * (folder.suffix == ".py")
    return [str(file.relative_to(PACKAGE)) for file in files if LAYOUT.search(file.read_text(encoding="utf-8"))]


def test_the_search_finds_the_layout_where_it_is():
    assert len(files_that_know_the_layout(PACKAGE / "store" / "segments")) >= 5


def test_nothing_outside_the_store_knows_it():
    assert [file for path in OUTSIDE_THE_STORE for file in files_that_know_the_layout(path)] == []
