import pytest

from tests.docs.pages import ROOT, assert_page_runs, page_name, runnable_pages

# The core must also work with the older NumPy and pandas that this environment has.
CORE_PAGES = [ROOT / "docs" / name for name in ("logging.md", "queries.md", "runs.md")]


@pytest.mark.legacy
@pytest.mark.parametrize("page", runnable_pages("legacy") + CORE_PAGES, ids=page_name)
def test_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)
