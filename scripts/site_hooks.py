"""Brings the README, the changelog and the examples, which live outside docs/, into the manual's site."""

from pathlib import Path
from typing import Any

from mkdocs.structure.files import File, Files

_ROOT = Path(__file__).parents[1]


def on_files(files: Files, config: Any) -> None:
    readme = (_ROOT / "README.md").read_text(encoding="utf-8")
    changelog = (_ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    files.append(File.generated(config, "index.md", content=readme.replace("](docs/", "](")))
    files.append(File.generated(config, "CHANGELOG.md", content=changelog.replace("](docs/", "](")))
    for example in (_ROOT / "examples").glob("*.py"):
        files.append(File.generated(config, f"examples/{example.name}", abs_src_path=str(example)))


def on_page_markdown(markdown: str, **_: Any) -> str:
    return markdown.replace("](../examples/", "](examples/").replace("](../CHANGELOG.md", "](CHANGELOG.md")
