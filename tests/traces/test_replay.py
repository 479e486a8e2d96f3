import io
import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import av
import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.query import ReplayError
from tests.cli.test_commands import invoke
from tests.traces.buffers import fetch


class Drift(gymnasium.Env):
    """Random at the reset and at every step. A frame's brightness is the position."""

    metadata = {"render_modes": ["rgb_array"], "render_fps": 4}  # noqa: RUF012
    observation_space = spaces.Box(0, 255, (1,))
    action_space = spaces.Dict({"move": spaces.Tuple([spaces.Discrete(3), spaces.Box(0, 1, (2,))])})

    def __init__(self, render_mode=None, windy_from=None, length=5):
        self.render_mode, self.windy_from, self.length = render_mode, windy_from, length

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.position, self.steps = self.np_random.uniform(20, 100) + (options or {}).get("start", 0), 0
        return np.float32([self.position]), {}

    def step(self, action):
        gear, push = action["move"]
        gain = gear + float(push.sum()) + self.np_random.uniform(0, 10) + (self.steps == self.windy_from)
        self.position, self.steps = self.position + gain, self.steps + 1
        return np.float32([self.position]), gain, self.steps == self.length, False, {}

    def render(self):
        return np.full((16, 16, 3), self.position, np.uint8)


def drift(**options):
    return Drift("rgb_array", **options)


def assert_shows(video, episode):
    with av.open(io.BytesIO(video.data)) as container:
        shown = [frame.to_ndarray(format="rgb24").mean() for frame in container.decode(video=0)]
    assert shown == pytest.approx([*episode.traces["observation"][:, 0], *episode.final["observation"]], abs=4)


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    store = tmp_path_factory.mktemp("replay") / "metrana.db"
    with metrana.init("run", store=store) as run:
        env = MetranaWrapper(Drift(), run, record=["observation", "action"])
        for arguments in ({"seed": 3}, {}, {"options": {"start": 50}}):
            env.reset(**arguments)
            while not env.step(env.action_space.sample())[2]:
                pass
        env.close()
    return store


@pytest.mark.parametrize("number", range(3))
def test_a_replay_shows_that_very_episode(recorded, number, tmp_path):
    episode = fetch(recorded, episode=number)
    video = episode.replay(drift(), tmp_path / "episode.mp4")
    assert_shows(video, episode)
    assert (video.fps, (tmp_path / "episode.mp4").read_bytes()) == (4, video.data)


@pytest.mark.parametrize("mode", list(gymnasium.vector.AutoresetMode)[:2])
def test_any_episode_of_a_vector_can_be_replayed(file, mode):
    with metrana.init("run", store=file) as run:
        vector = gymnasium.vector.SyncVectorEnv([Drift, Drift], autoreset_mode=mode)
        envs = MetranaVectorWrapper(vector, run, record=["observation", "action"])
        envs.reset(seed=0)
        for _ in range(18):
            envs.step(envs.action_space.sample())
        envs.close()
    for place in (("env-0", 0), ("env-1", 0), ("env-1", 2)):
        assert_shows(fetch(file, *place).replay(drift()), fetch(file, *place))


@pytest.mark.parametrize(
    ("options", "step", "message"),
    [({"windy_from": 3}, 3, "its reward is"), ({"length": 2}, 1, "it ends there"), ({"length": 9}, 4, "terminates")],
)
def test_a_replay_that_diverges_is_refused_at_its_step(recorded, tmp_path, options, step, message):
    with pytest.raises(ReplayError, match=f"diverges at step {step}: .*{message}") as caught:
        fetch(recorded, episode=1).replay(drift(**options), tmp_path / "episode.mp4")
    assert caught.value.env_step == step and not list(tmp_path.iterdir())


def test_other_observations_with_the_same_rewards_are_warned_of(recorded):
    episode = fetch(recorded, episode=2)
    with pytest.warns(metrana.MetranaWarning, match="observation differs from the recorded one at step 0"):
        replace(episode, reset_state={**episode.reset_state, "options": None}).replay(drift())


def test_what_cannot_be_replayed_says_why(recorded):
    episode = fetch(recorded, episode=1)
    late = {name: steps + 2 for name, steps in episode.traced_steps.items()}
    for changes, env, message in [
        ({}, Drift(), "render_mode"),
        ({}, gymnasium.vector.SyncVectorEnv([drift]), "one Gymnasium environment"),
        ({}, gymnasium.wrappers.TransformAction(drift(), lambda action: action, spaces.Discrete(2)), "do not fit"),
        ({"traces": {}}, drift(), "no traces"),
        ({"traced_steps": {}}, drift(), "actions were not recorded"),
        ({"traced_steps": late}, drift(), "begin at step 2"),
        ({"reset_state": None}, drift(), "Only the Gymnasium wrappers"),
        ({"reset_state": {"np_random": {"bit_generator": "seed"}}}, drift(), "not that of a NumPy generator"),
    ]:
        with pytest.raises(ReplayError, match=message):
            replace(episode, **changes).replay(env)


def test_the_command_runs_only_the_environment_that_it_is_given(recorded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(gymnasium.registry, "Drift-v0", gymnasium.envs.registration.EnvSpec("Drift-v0", Drift))
    assert "with --env" in invoke("replay run env-0 1", recorded).stderr
    assert "cannot run 'Absent-v0'" in invoke("replay run env-0 1 --env Absent-v0", recorded).stderr
    windy = invoke(f"replay run env-0 1 --env Drift-v0 --env-kwargs '{json.dumps({'windy_from': 2})}'", recorded)
    assert (windy.exit_code, "diverges at step 2" in windy.stderr, list(tmp_path.iterdir())) == (1, True, [])
    assert invoke("replay run env-0 1 --env Drift-v0", recorded).stdout == "Saved 6 frames to episode-1.mp4.\n"
    assert (tmp_path / "episode-1.mp4").read_bytes() == fetch(recorded, episode=1).replay(drift()).data


@pytest.mark.training
def test_the_example_saves_the_worst_episode(tmp_path):
    command = [sys.executable, Path(__file__).parents[2] / "examples/ppo_worst_episode.py", "--updates", "4"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with av.open(str(tmp_path / "worst-episode.mp4")) as container:
        assert f"Saved {container.streams.video[0].frames} frames" in done.stdout
