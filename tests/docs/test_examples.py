import pytest

from tests.docs.pages import assert_page_runs, page_name, run_page, runnable_pages


@pytest.mark.slow
@pytest.mark.parametrize("page", runnable_pages(None), ids=page_name)
def test_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)


@pytest.mark.training
@pytest.mark.parametrize("page", runnable_pages("training"), ids=page_name)
def test_training_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)


@pytest.mark.parametrize(
    ("last_block", "report"),
    [("```python\n1 / zero\n```", 'page.md", line 6'), ("```sh\ncd . && metrana \\\n runs\n```", "there is no store")],
)
def test_a_broken_page_fails(tmp_path, last_block, report):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nzero = 0\n```\n\n{last_block}\n")
    done = run_page(page, tmp_path)
    assert done.returncode != 0
    assert report in done.stderr
