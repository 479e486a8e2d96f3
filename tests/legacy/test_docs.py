import pytest

from tests.docs.pages import assert_page_runs, page_name, runnable_pages


@pytest.mark.legacy
@pytest.mark.training
@pytest.mark.parametrize("page", runnable_pages("legacy"), ids=page_name)
def test_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)
