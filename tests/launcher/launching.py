"""Running the scripts beside this file, which know nothing of metrana, and reading what they left."""

import contextlib
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from metrana.cli import main
from metrana.query import QueryClient

SCRIPTS = Path(__file__).with_name("scripts")


class Launched(NamedTuple):
    folder: Path
    status: int
    out: str
    err: str

    @property
    def report(self):
        """The JSON that the script printed last."""
        assert self.status == 0, self.err
        return json.loads(self.out.splitlines()[-1])

    @property
    def client(self):
        return QueryClient(self.folder / "metrana.db")

    @property
    def runs(self):
        """The earliest first."""
        return self.client.fetch_runs()["name"].tolist()[::-1]

    def returns(self, run, evaluation=False):
        """By environment, in the order of the episodes."""
        frame = self.client.fetch_rl_episodes(
            run, series_summaries="episode_reward:last", completed=True, max_episodes=10_000, evaluation=evaluation
        )
        by_env = frame.sort_values("episode").groupby("environment_id")
        return {env_id: rows.iloc[:, -1].tolist() for env_id, rows in by_env}

    def series(self, run, name):
        frame = self.client.fetch_float_series(run, f"{name}(scale=ML_STEP)")
        return {step: value for (_, step), value in frame.iloc[:, 0].items()}


@contextlib.contextmanager
def _redirected(descriptor, path):
    kept = os.dup(descriptor)
    with open(path, "a", buffering=1) as file:
        os.dup2(file.fileno(), descriptor)
        try:
            with (contextlib.redirect_stdout if descriptor == 1 else contextlib.redirect_stderr)(file):
                yield
        finally:
            os.dup2(kept, descriptor)
            os.close(kept)


def launch(folder, *arguments):
    """The command runs in this process, which saves importing the package and pandas for each script."""
    out, err, before = folder / "out.txt", folder / "err.txt", os.getcwd()
    out.write_text("")
    err.write_text("")
    os.chdir(folder)
    try:
        with _redirected(1, out), _redirected(2, err):
            main(["run", *map(str, arguments)], prog_name="metrana")
    except SystemExit as ending:
        return Launched(folder, ending.code, out.read_text(), err.read_text())
    finally:
        os.chdir(before)


def run_alone(folder, *arguments):
    """Without the command. The script must not import wandb."""
    done = subprocess.run([sys.executable, *map(str, arguments)], cwd=folder, capture_output=True, text=True)
    return Launched(folder, done.returncode, done.stdout, done.stderr)
