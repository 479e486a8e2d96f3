"""Every public call has an example in its docstring, and the examples run."""

import subprocess
import sys

import pytest

from tests.docs.pages import ROOT
from tests.docs.run_docstrings import CORE_MODULES, FRAMEWORK_MODULES


def run_docstrings(modules, folder):
    command = [sys.executable, "-m", "tests.docs.run_docstrings", str(folder), *modules]
    done = subprocess.run(command, cwd=ROOT, stdin=subprocess.DEVNULL, capture_output=True, text=True)
    assert done.returncode == 0, f"{done.stdout[-8000:]}\n{done.stderr[-4000:]}"


@pytest.mark.slow
@pytest.mark.parametrize("module", CORE_MODULES)
def test_core_examples_run(module, tmp_path):
    run_docstrings([module], tmp_path)


@pytest.mark.training
@pytest.mark.parametrize("module", FRAMEWORK_MODULES)
def test_framework_examples_run(module, tmp_path):
    run_docstrings([module], tmp_path)
