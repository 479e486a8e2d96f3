import ast
from pathlib import Path

import numpy as np
import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory

import metrana
from metrana.query import EpisodeRange, QueryClient, RLStepRange
from metrana.store import tables
from metrana.store.formats import migrations
from metrana.store.formats import revisions as schema
from tests.store.released_formats import OBSERVATIONS, RELEASED, REWARDS, assert_histogram_event_and_summaries, restore

REWARD = "reward(scale=ENVIRONMENT_STEP)"


def test_the_migrations_make_the_tables(store):
    metrana.init(store=store).close()
    with QueryClient(store) as client, client.engine.connect() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": schema.VERSION_TABLE})
        assert compare_metadata(context, tables.metadata) == []


def test_the_listed_revisions_are_the_migrations():
    scripts = ScriptDirectory(str(Path(schema.__file__).with_name("migrations")))
    assert [script.revision for script in scripts.walk_revisions()][::-1] == list(schema.REVISIONS)


@pytest.mark.parametrize("revision", RELEASED)
def test_a_released_store_opens_whole_and_takes_more(revision, store):
    restore(revision, store)

    with metrana.init("sample", store=store, resume_strategy="allow") as run:
        run.log_rl_environment_step("reward", 7.0, 100, episode=0, env_id="long")
        run.log("loss", 1.0)

    with QueryClient(store) as client:
        long, short = (client.fetch_rl_env_points("sample", REWARD, environments=name) for name in ("long", "short"))
        assert long["value"].to_numpy().tobytes() == np.array([*REWARDS, 7.0]).tobytes()
        assert long["env_step"].tolist() == long["rl_step"].tolist() == list(range(101))
        assert [round(time.timestamp() * 1000) for time in long["timestamp"][:100]] == list(range(1000, 1100))
        assert short["episode"].tolist() == list(range(100))
        sums = client.aggregate_rl_env_series("sample", f"{REWARD}:sum", RLStepRange(10, 19), buckets_count=2)
        assert sums["avg"].tolist() == [sum(REWARDS[10:15]), sum(REWARDS[15:20])]
        assert client.fetch_rl_env_points("sample", "speed(scale=ENV_STEP)")["env_step"].tolist() == [3, 9]
        evaluated = client.fetch_rl_env_points("sample", 'return(scale=EPISODE, filter=(evaluation="true"))')
        assert evaluated["value"].tolist() == [2.5]
        assert client.fetch_float_series("sample", "loss")["loss"].tolist() == [3.0, 2.0, 1.0]
        assert client.list_rl_env_attributes("sample", "long") == {"map": "maze"}
        assert {"config/seed": 7, "sys/tags": {"kept"}}.items() <= client.list_run_attributes("sample").items()
        assert client.fetch_rl_env_points("sample.rewound-1", REWARD)["value"].tolist() == [5.0]
        assert client.aggregate_rl_env_series("wide", f"{REWARD}:avg", EpisodeRange()).to_numpy().tolist() == [
            [7.5, 16]
        ]


@pytest.mark.parametrize("revision", RELEASED[1:])
def test_a_released_stores_traces_and_text_open(revision, store):
    restore(revision, store)
    with QueryClient(store) as client:
        episode = client.fetch_episode("traced", "env-0", 0)
    assert episode.traces["observation"].tobytes() == OBSERVATIONS.tobytes()
    assert (episode.texts["note"], episode.attributes, episode.results["episode_reward"]) == ("kept", {"mass": 9.5}, 3)


@pytest.mark.parametrize("revision", RELEASED[2:])
def test_a_released_stores_histograms_events_summaries_forks_and_system_metrics_open(revision, store):
    restore(revision, store)
    with QueryClient(store) as client:
        for run in ("traced", "forked"):
            assert_histogram_event_and_summaries(client, run, "env-0")
        assert len(client.fetch_float_series("measured", "system/memory_used_percent")) > 0


def test_no_migration_imports_live_code():
    folder = Path(migrations.__file__).parent
    imported = {
        name
        for path in folder.rglob("*.py")
        if path.name != "env.py"
        for node in ast.walk(ast.parse(path.read_text()))
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [])
        + ([alias.name for alias in node.names] if isinstance(node, ast.Import) else [])
        if name.startswith("metrana")
    }
    assert imported
    assert [name for name in imported if not name.startswith(migrations.__name__)] == []
