"""All ways of logging in one run, with flushes, signals and resumes between them, against a step-by-step model."""

import signal
from collections import defaultdict
from dataclasses import dataclass, field

import gymnasium
import numpy as np
import pytest

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.query import QueryClient
from metrana.write.control import control_of
from tests.query.conftest import SEEDS
from tests.support.journal import stored_points
from tests.traces.buffers import total_steps

ROLLOUTS, BY_HAND = "log_rollout", "by hand"


@dataclass
class OpenEpisode:
    number: int
    length: int = 0
    whole: bool = True
    sums: dict = field(default_factory=lambda: defaultdict(float))


class Model:
    """Takes one step of one environment at a time. A source is whatever logs steps."""

    def __init__(self):
        self.points, self.texts, self.terms, self.with_terms, self.total = {}, {}, set(), [], 0
        self.highest = defaultdict(lambda: -1)
        self.resume()

    def resume(self):
        self.open, self.latest_step = {}, {}

    def new_number(self, env_id):
        self.highest[env_id] += 1
        return self.highest[env_id]

    def step(self, source, env_id, rewards, done, terms=None):
        if (episode := self.open.get((source, env_id))) is None:
            episode = self.open[source, env_id] = OpenEpisode(self.new_number(env_id))
        elif self.latest_step[env_id][0] != source:
            episode.number, episode.whole = self.new_number(env_id), False
        self.latest_step[env_id] = source, episode.number
        for labels, reward in rewards.items():
            self.points[env_id, f"reward{labels}", episode.number, episode.length] = reward
            episode.sums[f"episode_reward{labels}"] += reward
        for name, value in (terms or {}).items():
            episode.sums[f"terms/{name}"] += value
        episode.length += 1
        self.total += source != BY_HAND
        if done:
            del self.open[source, env_id]
            if episode.whole:
                self.end(env_id, episode, source, has_terms=terms is not None)

    def end(self, env_id, episode, source, has_terms):
        results = episode.sums | (
            {} if source == BY_HAND else {"episode_length": episode.length, "episode_truncated": 0}
        )
        self.points |= {(env_id, name, episode.number, None): value for name, value in results.items()}
        if has_terms:
            self.terms |= {name for name in results if name.startswith("terms/")}
            self.with_terms.append((env_id, episode.number))
            for name in self.terms:
                for earlier_id, number in self.with_terms:
                    self.points.setdefault((earlier_id, name, number, None), 0)


class Dice(gymnasium.Env):
    observation_space = action_space = gymnasium.spaces.Discrete(1)

    def __init__(self, rng):
        self.rng = rng

    def reset(self, *, seed=None, options=None):
        return 0, {}

    def step(self, action):
        return 0, float(self.rng.integers(100)), bool(self.rng.random() < 0.35), False, {}


class Program:
    """Each of `ACTIONS` does something to the run, and the same to the model."""

    def __init__(self, store, seed):
        self.store, self.rng, self.model, self.rl_step = store, np.random.default_rng(seed), Model(), 0
        self.begin(metrana.init("run", store=store))

    def begin(self, run):
        self.run, self.single, self.vector, self.tracked = run, None, None, set()

    def wrapper(self):
        if self.single is None or self.rng.random() < 0.15:
            self.single = MetranaWrapper(Dice(self.rng), self.run, strict=True)
            self.single.reset()
            self.source = object()
            self.rl_step = max(self.rl_step, self.single.rl_step)
        self.single.rl_step = self.rl_step
        for _ in range(self.rng.integers(1, 5)):
            _, reward, done, _, _ = self.single.step(0)
            self.model.step(self.source, "env-0", {"": reward}, done)
            self.tracked.add("env-0")
            if done:
                self.single.reset()

    def vector_wrapper(self):
        if self.vector is None:
            envs = gymnasium.vector.SyncVectorEnv([lambda: Dice(self.rng)] * 2)
            self.vector = MetranaVectorWrapper(envs, self.run, env_prefix="vec", strict=True)
            self.vector.reset()
            self.resetting, self.rl_step = np.zeros(2, bool), max(self.rl_step, self.vector.rl_step)
        self.vector.rl_step = self.rl_step
        for _ in range(self.rng.integers(1, 5)):
            _, rewards, done, _, _ = self.vector.step(np.zeros(2, int))
            for slot in np.flatnonzero(~self.resetting):
                self.model.step("vector", f"vec-{slot}", {"": rewards[slot]}, done[slot])
                self.tracked.add(f"vec-{slot}")
            self.resetting = done

    def rollout(self):
        rng = self.rng
        ids = rng.permutation(["env-0", "vec-0", *(f"prompt-{n}" for n in range(8))])[: rng.integers(1, 4)].tolist()
        shape = rng.integers(1, 4), len(ids)
        rewards, done, valid = rng.integers(100, size=shape), rng.random(shape) < 0.6, rng.random(shape) < 0.9
        terms = {name: rng.integers(9, size=shape) for name in "ab" if rng.random() < 0.2}
        self.run.log_rollout(rewards, done, rl_step=self.rl_step, time_axis=0, env_id=ids, valid=valid, terms=terms)
        for at in zip(*valid.nonzero(), strict=True):
            own_terms = {name: values[at] for name, values in terms.items()}
            self.model.step(ROLLOUTS, ids[at[1]], {"": rewards[at]}, done[at], own_terms)
            self.tracked.add(ids[at[1]])

    def agents(self):
        rng, ids = self.rng, ["duel", "vec-1"]
        rewards, done, valid = (
            rng.integers(100, size=(2, 3, 2)),
            rng.random((2, 3, 2)) < 0.6,
            rng.random((2, 3, 2)) < 0.7,
        )
        valid[0, 0], notes = True, []
        for index, agent in enumerate(["red", "blue"]):
            place = {"rl_step": self.rl_step, "time_axis": 0, "env_id": ids, "labels": {"agent": agent}}
            self.run.log_rollout(rewards[index], done[index], valid=valid[index], **place)
            if rng.random() < 0.3:
                self.send_signal()
            if rng.random() < 0.3:
                notes.append(f"note {len(self.model.texts) + len(notes)}")
                self.run.log_text(notes[-1], "text", env_id="duel")
        for row, column in zip(*valid.any(axis=0).nonzero(), strict=True):
            acting = valid[:, row, column]
            each = zip(["{agent=red}", "{agent=blue}"], rewards[:, row, column], acting, strict=True)
            earned = {labels: reward for labels, reward, acts in each if acts}
            self.model.step(ROLLOUTS, ids[column], earned, done[acting, row, column].all())
        self.model.texts |= dict.fromkeys(notes, ("duel", self.model.latest_step["duel"][1]))

    def episode_by_hand(self):
        env_id = str(self.rng.choice(["env-0", "vec-0", "prompt-0", "mine"]))
        latest = self.run.get_env_last_rl_step_and_episode(env_id)[1]
        rewards = self.rng.integers(100, size=2).tolist()
        place = {"rl_step": self.rl_step, "episode": 0 if latest is None else latest + 1, "env_id": env_id}
        for index, reward in enumerate(rewards):
            self.run.log_rl_environment_step("reward", reward, **place)
            self.model.step(BY_HAND, env_id, {"": reward}, index == 1)
        self.run.log_rl_episode("episode_reward", sum(rewards), **place)

    def return_by_hand(self):
        if self.tracked:
            env_id = str(self.rng.choice(sorted(self.tracked)))
            self.run.log_rl_episode("episode_reward", -1, self.rl_step, env_id=env_id)
            self.model.points[env_id, "episode_reward", self.model.new_number(env_id), None] = -1

    def text(self):
        if self.tracked:
            env_id, name = str(self.rng.choice(sorted(self.tracked))), f"note {len(self.model.texts)}"
            self.run.log_text(name, "text", env_id=env_id)
            self.model.texts[name] = env_id, self.model.latest_step[env_id][1]

    def next_rl_step(self):
        self.rl_step += 1

    def flush(self):
        self.run.flush()

    def send_signal(self):
        signal.raise_signal(signal.SIGUSR1)

    def resume(self):
        if self.rng.random() < 0.4:
            self.run.close()
            self.model.resume()
            self.begin(metrana.init("run", store=self.store, resume_strategy="allow"))

    ACTIONS = (
        *(wrapper, vector_wrapper, rollout, rollout, agents, episode_by_hand, return_by_hand, text),
        *(next_rl_step, next_rl_step, flush, send_signal, resume),
    )


@pytest.fixture
def handled_signal():
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    yield
    signal.signal(signal.SIGUSR1, before)


@pytest.fixture
def forgetful(monkeypatch):
    """A writer keeps as few environments in memory as it can."""
    monkeypatch.setattr("metrana.write.calls.environments.Environments.is_eviction_due", True)
    monkeypatch.setattr("metrana.write.episodes.rollouts._MOST_ROUNDS", 2)
    monkeypatch.setattr("metrana.write.episodes.rollouts._MOST_GROUPED_ENVIRONMENTS", 0)


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
@pytest.mark.usefixtures("handled_signal", "only_explicit_flushes")
@pytest.mark.parametrize("seed", range(2 * len(SEEDS)))
def test_any_mixture_gives_what_the_model_counts(store, seed, request):
    if seed % 2:
        request.getfixturevalue("forgetful")
    program = Program(store, seed)
    for action in program.rng.choice(Program.ACTIONS, 120):
        action(program)
    program.run.close()

    model = program.model
    assert stored_points(store, "run") == model.points
    counts = list(total_steps(store).values())
    assert (counts[-1], counts) == (model.total, sorted(counts))
    with QueryClient(store) as client:
        for place in set(model.texts.values()):
            texts = client.fetch_episode("run", *place, traces=False).texts
            assert texts.keys() == {name for name, at in model.texts.items() if at == place}


def test_a_wrappers_steps_and_rollouts_add_up(file):
    with metrana.init("run", store=file) as run:
        env = MetranaWrapper(gymnasium.make("MountainCar-v0"), run)
        env.reset()
        for rl_step in range(5):
            env.rl_step = rl_step
            env.step(0)
            run.log_rollout(np.ones((4, 2)), np.zeros((4, 2)), rl_step=rl_step, time_axis=0, env_id=["a", "b"])
    assert total_steps(file) == {0: 9, 1: 18, 2: 27, 3: 36, 4: 45}


@pytest.mark.parametrize("way", ["rollouts", "agents", "by hand"])
def test_memory_does_not_grow_with_environments_that_come_once(file, monkeypatch, way):
    monkeypatch.setattr("metrana.write.calls.environments._LEAST_FOR_EVICTION", 20)
    monkeypatch.setattr("metrana.write.episodes.rollouts._MOST_ROUNDS", 2)
    monkeypatch.setattr("metrana.write.episodes.rollouts._MOST_GROUPS", 4)
    labels = {"agent": "red"} if way == "agents" else None

    def log(rl_step, batch):
        ids = [f"prompt-{batch}-{index}" for index in range(5)]
        if way == "by hand":
            run.log_rl_episode("episode_reward", [rl_step] * 5, rl_step, env_id=ids)
        else:
            run.log_rollout([rl_step] * 5, [True] * 5, rl_step=rl_step, time_axis=None, env_id=ids, labels=labels)

    with metrana.init("run", store=file) as run:
        for rl_step in range(60):
            log(rl_step, rl_step)
            if rl_step % 3 == 0:
                run.flush()
        assert control_of(run).writer.read(lambda calls: len(calls.buffer.names.environments)) < 120
        assert run.get_env_last_rl_step_and_episode("prompt-1-0") == (1, 0)
        log(60, 0)
    name = "episode_reward{agent=red}" if labels else "episode_reward"
    points = stored_points(file, "run")
    assert [points["prompt-0-3", name, episode, None] for episode in (0, 1)] == [0, 60]
    assert sum(key[1] == name for key in points) == 61 * 5
