import pytest

from tests.docs.pages import assert_page_runs, page_name, run_page, runnable_pages, unprinted_lines


@pytest.mark.slow
@pytest.mark.parametrize("page", runnable_pages(None), ids=page_name)
def test_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path)


@pytest.mark.training
@pytest.mark.parametrize("page", runnable_pages("training"), ids=page_name)
def test_training_page_runs(page, tmp_path):
    assert_page_runs(page, tmp_path, exact=False)


def test_output_that_a_page_does_not_print_is_found(tmp_path):
    page = tmp_path / "page.md"
    blocks = [
        "<!-- printed -->\n```text\nfell to\n44\n```",
        "```python\nprint(x)\n```",
        "```text\nin RL steps 40-47\n```",
    ]
    page.write_text("\n\n".join([*blocks, "A signature:", "```text\nexplain(run)\n```"]))
    assert unprinted_lines(page, "fell to 44 in RL steps 40-47", exact=True) == []
    assert unprinted_lines(page, "fell to 45 in RL steps 40-43", exact=True) == ["44", "in RL steps 40-47"]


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
