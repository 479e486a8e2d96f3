"""What the environments' diaries say that the store should hold, and what it does hold."""

import json
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from metrana.query import QueryClient, SeriesQuery


@dataclass
class DiaryEpisode:
    length: int
    rewards: list = field(default_factory=list)  # for each step, by agent; "" where there are no agents
    actions: list = field(default_factory=list)
    times: list = field(default_factory=list)
    ended: bool = False
    truncated: bool = False


def read_diaries(folder, slots=2, old_stack=False):
    """The episodes that had a step, by environment id. A runner makes its environments in slot order, each time.

    The old stack is always one step ahead: it has sent an action whose result it has not yet asked for.
    """
    files = defaultdict(list)
    for path in Path(folder).glob("*.jsonl"):
        runner, born, _ = path.stem.split(".")
        files[runner].append((int(born), path))
    episodes = defaultdict(list)
    for runner, paths in files.items():
        for index, (_, path) in enumerate(sorted(paths)):
            episodes[f"{runner}/env-{index % slots}"] += _read_diary(path, old_stack)
    return {env_id: found for env_id, found in episodes.items() if found}


def _read_diary(path, skip_last_step):
    entries = [json.loads(line) for line in path.read_text().splitlines()]
    if skip_last_step:
        del entries[max((index for index, entry in enumerate(entries) if "rewards" in entry), default=0) :]
    episodes = []
    for entry in entries:
        if entry.get("reset"):
            episodes.append(DiaryEpisode(entry["length"]))
        else:
            episode = episodes[-1]
            episode.rewards.append(entry["rewards"])
            episode.actions.append(entry["actions"])
            episode.times.append(entry["time"])
            episode.ended, episode.truncated = entry["ended"], entry["truncated"]
    return [episode for episode in episodes if episode.rewards]


def series_key(metric, agent="", evaluation=False):
    labels = [f"agent={agent}"] * bool(agent) + ["evaluation=true"] * evaluation + [f"policy=for_{agent}"] * bool(agent)
    return metric + ("{" + ",".join(labels) + "}" if labels else "")


def expected_steps(diaries):
    return {
        (env_id, series_key("reward", agent, env_id.startswith("eval")), number, env_step): reward
        for env_id, episodes in diaries.items()
        for number, episode in enumerate(episodes)
        for env_step, rewards in enumerate(episode.rewards)
        for agent, reward in rewards.items()
    }


def expected_episodes(diaries):
    points = defaultdict(float)
    for env_id, episodes in diaries.items():
        evaluation = env_id.startswith("eval")
        for number, episode in enumerate(episodes):
            if episode.ended:
                points[env_id, series_key("episode_length", "", evaluation), number] = len(episode.rewards)
                points[env_id, series_key("episode_truncated", "", evaluation), number] = episode.truncated
                for rewards in episode.rewards:
                    for agent, reward in rewards.items():
                        points[env_id, series_key("episode_reward", agent, evaluation), number] += reward
    return dict(points)


class Stored:
    """A run as the query API gives it."""

    def __init__(self, store, run="run"):
        self.store, self.run = store, run

    def points(self, metric, scale="ENVIRONMENT_STEP", evaluation=False):
        with QueryClient(self.store) as client:
            return client.fetch_rl_env_points(
                self.run, SeriesQuery(metric).with_scale(scale).with_evaluation(evaluation)
            )

    def steps(self, metric="reward", evaluation=False):
        rows = self.points(metric, evaluation=evaluation).itertuples()
        return {(row.environment_id, row.series, row.episode, row.env_step): row.value for row in rows}

    def episodes(self, metrics=("episode_reward", "episode_length", "episode_truncated"), evaluation=False):
        rows = (row for metric in metrics for row in self.points(metric, "EPISODE", evaluation).itertuples())
        return {(row.environment_id, row.series, row.episode): row.value for row in rows}

    def steps_per_rl_step(self, evaluation=False):
        points = self.points("reward", evaluation=evaluation)
        return points.drop_duplicates(["environment_id", "episode", "env_step"]).groupby("rl_step").size().to_dict()

    def results(self, key):
        with QueryClient(self.store) as client:
            return client.fetch_float_series(self.run, SeriesQuery(key))[key].droplevel("run").to_dict()

    @property
    def attributes(self):
        with QueryClient(self.store) as client:
            return client.list_run_attributes(self.run)

    @property
    def status(self):
        with QueryClient(self.store) as client:
            return client.fetch_runs().set_index("name").loc[self.run, "status"]


def run_names(store):
    """Without the siblings that hold rewound data."""
    with QueryClient(store) as client:
        return sorted(client.fetch_runs()["name"])


def assert_agrees(stored, diaries, evaluation=False):
    """Every reward and every episode, bit for bit, and nothing else."""
    diaries = {env_id: episodes for env_id, episodes in diaries.items() if env_id.startswith("eval") == evaluation}
    assert diaries
    assert stored.steps(evaluation=evaluation) == expected_steps(diaries)
    assert stored.episodes(evaluation=evaluation) == expected_episodes(diaries)


def sampled_steps(results):
    """How many steps RLlib says that each iteration sampled."""
    counts = (r.get("num_env_steps_sampled_this_iter") or r["env_runners"]["num_env_steps_sampled"] for r in results)
    return {result["training_iteration"]: count for result, count in zip(results, counts, strict=True)}


def assert_returns_are_sums(stored):
    steps = stored.points("reward")
    sums = steps.groupby(["environment_id", "episode"])["value"].sum()
    returns = stored.points("episode_reward", "EPISODE").set_index(["environment_id", "episode"])["value"]
    assert len(returns) > 0
    assert returns.to_dict() == pytest.approx(sums[returns.index].to_dict(), rel=1e-12, abs=1e-12)


def assert_never_doubles_back(stored):
    for _, points in stored.points("reward").groupby("environment_id"):
        assert points.sort_values(["episode", "env_step"])["rl_step"].is_monotonic_increasing
