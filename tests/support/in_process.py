"""Running examples in the test's own process, where a slow library has been imported already."""

import importlib
import runpy
import sys

from tests.docs.pages import ROOT
from tests.docs.run_docstrings import failures


def run_example(name, folder, monkeypatch, *arguments):
    monkeypatch.chdir(folder)
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")


def assert_docstrings_run(module, folder, monkeypatch):
    monkeypatch.chdir(folder)
    assert list(failures(importlib.import_module(module), "", folder)) == []
