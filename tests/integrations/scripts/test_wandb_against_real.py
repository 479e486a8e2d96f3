"""The same calls go through the real library, offline, and through ours."""

import json
import statistics
import subprocess
import sys
from collections import defaultdict

import pandas as pd
import pytest

from metrana.integrations import wandb
from tests.integrations.scripts import wandb_calls
from tests.integrations.scripts.reading import attributes, curves
from tests.support.offline_wandb import environment_for

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:wandb.log was given step")]

SEEDS = range(12)
# For each of `make_calls`' sets of definitions, the metrics whose charts have `x` as their axis.
BY_X = [set(), {*wandb_calls.NAMES, "inner/a", "inner/b/c"}, {"eval/return", "loss"}, {"inner/a", "train/kl"}]


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wandb")
    command = [sys.executable, wandb_calls.__file__, str(folder), *map(str, SEEDS)]
    done = subprocess.run(command, env=environment_for(folder), cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def charts(rows, by_x):
    points = defaultdict(lambda: defaultdict(list))
    for row in rows:
        for name in (name for name in row if not name.startswith("_")):
            if name in by_x and "x" not in row:
                points[f"{name}{{axis=_step}}"][row["_step"]].append(row[name])
            else:
                points[name][row["x" if name in by_x else "_step"]].append(row[name])
    return {name: {x: statistics.mean(values) for x, values in chart.items()} for name, chart in points.items()}


def flat(nested):
    return pd.json_normalize(nested, sep="/").iloc[0].to_dict()


@pytest.mark.parametrize("seed", SEEDS)
def test_steps_curves_config_and_summary_agree(real, seed):
    theirs, ours = real[str(seed)], wandb_calls.make_calls(wandb, seed)
    assert ours["steps"] == theirs["steps"]
    assert ours["config"] == theirs["config"]
    assert attributes(f"seed-{seed}", "config/") == flat(theirs["config"])
    assert flat(ours["summary"]) == pytest.approx(flat(theirs["summary"]))
    expected, stored = charts(theirs["rows"], BY_X[seed % 4]), curves(f"seed-{seed}")
    # The real library also copies the step metric into each row that needs it.
    assert stored.pop("x").items() <= expected.pop("x").items()
    assert stored == {name: pytest.approx(chart) for name, chart in expected.items()}
