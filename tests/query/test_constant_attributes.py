"""Curves that are filtered and grouped by attributes that never change, for which the points are pooled first."""

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient, RLStepRange

pytestmark = pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")

SLOTS = np.arange(300)


@pytest.fixture(scope="module")
def client(new_store):
    """At RL step t, slot s scores s + t for red and the negative for blue, but red's first in slot 0 is NaN."""
    store, ids = new_store(), [f"env-{slot}" for slot in SLOTS]
    with metrana.init("run", store=store) as run:
        run.log_env_attributes(ids, {"slot": SLOTS, "odd": SLOTS % 2 == 1}, episode=0)
        for step in range(4):
            scores = {"red": np.where(SLOTS + step, SLOTS + step, np.nan), "blue": -1.0 * (SLOTS + step)}
            for agent, values in scores.items():
                run.log_rl_episode("score", values, step, episode=step, env_id=ids, labels={"agent": agent})
    with QueryClient(store) as client:
        yield client


@pytest.mark.parametrize(("first", "last"), [(2, 5), (2, 299)], ids=["few", "many"])
def test_only_the_environments_that_pass_count(client, first, last):
    chosen = {"filter": f"attr(slot) >= {first} AND attr(slot) <= {last}", "group_by": ["odd", "label(agent)"]}
    frame = client.aggregate_rl_env_series("run", "score:avg", RLStepRange(), bucket_width=2, **chosen)
    assert frame["avg"].to_dict() == {
        (odd, agent, x): sign * (SLOTS[first + odd : last + 1 : 2].mean() + x + 0.5)
        for odd in (False, True)
        for agent, sign in (("red", 1), ("blue", -1))
        for x in (0, 2)
    }
    assert set(frame["environments"]) == {(last - first + 1) // 2}
    assert frame.attrs["non_finite_points"] == 0


def test_a_skipped_point_counts_where_its_environment_passes(client):
    frame = client.aggregate_rl_env_series("run", "score:sum", RLStepRange(0, 0), filter="attr(slot) < 2")
    assert (frame["environments"].tolist(), frame.attrs["non_finite_points"]) == ([2], 1)
    assert client.aggregate_rl_env_series("run", "score:sum", RLStepRange(), filter="attr(slot) < 0").empty
