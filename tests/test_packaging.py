import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
FOLDERS = {"metrana": "metrana", "callbacks": "metrana/callbacks", "integrations": "metrana/integrations"}


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The package as a wheel installs it, away from the checkout."""
    source, target = tmp_path_factory.mktemp("source"), tmp_path_factory.mktemp("installed")
    for folder in FOLDERS:
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    offline = ["--no-deps", "--no-build-isolation", "--no-index", "--no-compile", "--disable-pip-version-check"]
    subprocess.run([sys.executable, "-m", "pip", "install", "-q", *offline, "--target", target, source], check=True)
    return target


def run_python(code, folder):
    done = subprocess.run([sys.executable, "-c", code], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_the_wheel_holds_every_source_file_and_one_top_level_name(installed):
    expected = {
        Path(place, path.relative_to(ROOT / folder))
        for folder, place in FOLDERS.items()
        for path in (ROOT / folder).rglob("*")
        if path.is_file() and "__pycache__" not in path.parts
    }
    assert expected - {path.relative_to(installed) for path in installed.rglob("*")} == set()
    assert {path.name for path in installed.iterdir() if path.suffix != ".dist-info"} == {"bin", "metrana"}


def test_the_wheel_creates_and_reads_a_store(installed, tmp_path):
    code = f"""
import sys
sys.path.insert(0, {str(installed)!r})
import metrana
from metrana.query import QueryClient
with metrana.init("run") as run:
    run.log_rl_environment_step("reward", [1.0, 2.0], 0, episode=0)
table = QueryClient().fetch_rl_envs("run", series_summaries="reward(scale=ENV_STEP):sum")
print(metrana.__file__, table.iloc[0, -1])
"""
    assert run_python(code, tmp_path) == f"{installed / 'metrana' / '__init__.py'} 3.0"


def test_importing_the_package_loads_neither_pandas_nor_a_framework(tmp_path):
    heavy = "{'pandas', 'alembic', 'ray', 'torch', 'gymnasium', 'stable_baselines3', 'psycopg', 'matplotlib'}"
    code = f"import sys, metrana, metrana.callbacks, metrana.metrics; print(sorted({heavy} & set(sys.modules)))"
    assert run_python(code, tmp_path) == "[]"
