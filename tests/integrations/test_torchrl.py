"""The collector hook, against what the environments inside real collectors noted themselves."""

import pickle

import gymnasium
import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.whole_episodes import run_series, stored_episodes

pytestmark = pytest.mark.training


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global Collector, MetranaCollectorHook, envs, torch
    import torch
    from torchrl import envs
    from torchrl.collectors import Collector

    from metrana.integrations.torchrl import MetranaCollectorHook


class Diary(gymnasium.Env):
    """Draws everything at random, and notes each episode."""

    observation_space, action_space = gymnasium.spaces.Box(0, 1, (2,)), gymnasium.spaces.Box(-1, 1, (1,))

    def __init__(self, seed):
        self.random, self.episodes = np.random.default_rng(seed), []

    def reset(self, **_):
        self.episodes.append({"observations": [self.random.random(2, np.float32)], "actions": [], "rewards": []})
        return self.episodes[-1]["observations"][0], {}

    def step(self, action):
        episode, (ended, cut) = self.episodes[-1], self.random.random(2) < 0.15
        episode["observations"].append(self.random.random(2, np.float32))
        episode["actions"].append(np.array(action))
        episode["rewards"].append(float(self.random.integers(-8, 8)))
        episode["truncated"] = (not ended) if ended or cut else None
        return episode["observations"][-1], episode["rewards"][-1], bool(ended), bool(cut), {}


def collector_of(count, hook, **settings):
    diaries = [Diary(seed) for seed in range(count or 1)]
    makers = [lambda diary=diary: envs.GymWrapper(diary) for diary in diaries]
    env = envs.TransformedEnv(envs.SerialEnv(count, makers) if count else makers[0](), envs.StepCounter())
    frames = 5 * len(diaries)
    collector = Collector(env, frames_per_batch=frames, total_frames=4 * frames, post_collect_hook=hook, **settings)
    for diary in diaries:  # the collector has tried them out
        diary.episodes = [{"observations": diary.episodes[-1]["observations"][-1:], "actions": [], "rewards": []}]
    return collector, diaries


@pytest.mark.parametrize("case", ["batched", "single", "reset_at_each_iter", "multi_step"])
def test_every_step_is_stored(store, case):
    from torchrl.data.postprocs import MultiStep

    settings = {"reset_at_each_iter": {"reset_at_each_iter": True}, "multi_step": {"postproc": MultiStep(0.9, 3)}}
    with metrana.init("run", store=store) as run:
        hook = MetranaCollectorHook(
            run,
            record=["observation", "action"],
            info_keys=[] if case == "multi_step" else ["step_count"],
            env_attributes=lambda batch: {"start": batch["observation"], "kind": "diary"},
            strict=True,
        )
        collector, diaries = collector_of(0 if case == "single" else 3, hook, **settings.get(case, {}))
        assert len(list(collector)) == 4
    stored = stored_episodes(store)
    for slot, diary in enumerate(diaries):
        taken = 0
        for number, noted in enumerate(episode for episode in diary.episodes if episode["rewards"]):
            (episode, rl_steps), length = stored.pop((f"env-{slot}", number)), len(noted["rewards"])
            assert rl_steps == (taken // 5, (taken + length - 1) // 5)
            taken += length
            assert episode.steps["reward"].tolist() == noted["rewards"]
            assert case == "multi_step" or episode.steps["info/step_count"].tolist() == list(range(1, length + 1))
            assert np.array_equal(episode.traces["observation"], noted["observations"][:-1])
            assert np.array_equal(episode.traces["action"], noted["actions"])
            first = noted["observations"][0]
            assert episode.attributes == {"start/0": first[0], "start/1": first[1], "kind": "diary"}
            if noted["truncated"] is None:
                assert episode.results == {}
            else:
                assert np.array_equal(episode.final["observation"], noted["observations"][-1])
                totals = {"episode_reward": sum(noted["rewards"]), "episode_length": length}
                assert episode.results == {**totals, "episode_truncated": noted["truncated"]}
    assert not stored
    assert run_series(store, "total_env_steps") == {step: 5 * len(diaries) * (step + 1) for step in range(4)}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrana.db"


def test_each_agent_of_a_group_has_its_own_rewards(path):
    from mpe2 import simple_adversary_v3

    env = envs.PettingZooWrapper(simple_adversary_v3.parallel_env(max_cycles=4))
    with metrana.init("run", store=path) as run:
        hook = MetranaCollectorHook(run, record="action", strict=True)
        steps = torch.cat(list(Collector(env, frames_per_batch=3, total_frames=9, post_collect_hook=hook)))
    episode, _ = stored_episodes(path)["env-0", 1]
    assert episode.results["episode_length"] == 4
    for group, index in [("adversary", 0), ("agent", 0), ("agent", 1)]:
        labels, rewards = f"{{agent={group}_{index},policy={group}}}", steps["next", group, "reward"][4:8, index, 0]
        assert episode.steps[f"reward{labels}"].tolist() == rewards.tolist()
        assert episode.results[f"episode_reward{labels}"] == pytest.approx(rewards.sum().item())
        assert np.array_equal(episode.traces[f"action{labels}"], steps[group, "action"][4:8, index])


def test_terms_evaluation_and_resuming(path):
    def with_terms(batch):
        reward = batch["next", "reward"]
        return batch.set(("next", "parts"), {"gain": reward.clamp(min=0), "loss": reward.clamp(max=0)})

    for _ in range(2):
        with metrana.init("run", store=path, resume_strategy="allow") as run:
            list(collector_of(2, MetranaCollectorHook(run, terms="parts", strict=True), postproc=with_terms)[0])
            played = envs.GymWrapper(Diary(1)).rollout(100)
            MetranaCollectorHook(run, evaluation=True, strict=True)(played, after_reset=True)
    assert run_series(path, "total_env_steps") == {step: 10 * (step + 1) for step in range(8)}
    ended = [episode for episode, _ in stored_episodes(path).values() if episode.results]
    assert len(ended) > 10
    for episode in ended:
        assert episode.results["terms/gain"] == episode.steps["reward"].clip(lower=0).sum()
        assert episode.results["terms/loss"] == episode.steps["reward"].clip(upper=0).sum()
    evaluations = stored_episodes(path, evaluation=True)
    assert {key: rl_steps for key, (_, rl_steps) in evaluations.items()} == {
        ("eval-0", 0): (3, 3),
        ("eval-0", 1): (7, 7),
    }
    assert evaluations["eval-0", 1][0].results["episode_reward"] == played["next", "reward"].sum()


@pytest.mark.parametrize("setting", ["split_trajs", "set_truncated"])
def test_batches_that_are_not_in_order_warn_once(path, setting):
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match=setting) as caught:
        assert len(list(collector_of(3, MetranaCollectorHook(run), **{setting: True})[0])) == 4
    assert [warning.category for warning in caught].count(MetranaWarning) == 1


def test_batches_of_workers_that_take_turns_are_not_joined(path):
    first, second = (list(collector_of(0, None)[0]) for _ in range(2))
    second[0]["collector", "traj_ids"] += 100
    assert not first[1]["next", "done"][-1]
    with metrana.init("run", store=path) as run, pytest.raises(MetranaValidationError, match="asynchronous"):
        hook = MetranaCollectorHook(run, strict=True)
        for batch in (first[0], first[1], second[0], first[2]):
            hook(batch)


def test_a_missing_key_costs_only_itself(path):
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="info key 'sped'.*step_count"):
        list(collector_of(0, MetranaCollectorHook(run, info_keys=["sped"]))[0])
    assert sum(len(episode.steps) for episode, _ in stored_episodes(path).values()) == 20


def test_misuse_is_refused(path):
    with metrana.init("run", store=path) as run:
        hook = MetranaCollectorHook(run)
        with pytest.raises(MetranaValidationError, match=r"call hook\(batch\) in your loop"):
            pickle.dumps(hook)
        with pytest.raises(MetranaValidationError, match="after_reset=True"):
            hook(envs.GymWrapper(Diary(0)).rollout(3))
        with pytest.raises(MetranaValidationError, match="takes a TensorDict"):
            hook(Diary(0))


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.torchrl", tmp_path, monkeypatch)
    run_example("torchrl_collector.py", tmp_path, monkeypatch, "--frames", 500)
    assert "episodes" in capsys.readouterr().out
