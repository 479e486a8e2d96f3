"""Traces, replays and the policy's values through the wrappers."""

import numpy as np
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import metrana
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.model.errors import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from tests.integrations.maze import TRACED, Maze, assert_traces_match
from tests.support.journal import stored_points, stored_rows

SIZE = 3


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


def mazes(mode=AutoresetMode.NEXT_STEP, kind=SyncVectorEnv, size=SIZE):
    return kind([Maze] * size, autoreset_mode=mode, **({"context": "fork"} if kind is AsyncVectorEnv else {}))


def play(env, steps, **reset):
    env.action_space.seed(0)
    env.reset(**{"seed": 0, **reset})
    for _ in range(steps):
        if any(env.step(env.action_space.sample())[2:4]):
            env.reset(**reset)


def play_vector(envs, steps, after_step=lambda step, result: None):
    envs.action_space.seed(0)
    envs.reset(seed=0)
    for step in range(steps):
        result = envs.step(envs.action_space.sample())
        after_step(step, result)
        mask = (result[2] | result[3]) & (envs.unwrapped.autoreset_mode == AutoresetMode.DISABLED)
        mask[step % envs.num_envs] |= step % 7 == 6
        if mask.any():
            envs.reset(options={"reset_mask": mask})
    return envs.unwrapped.get_attr("journal")


def test_a_single_environments_traces(store):
    with metrana.init("run", store=store) as run:
        env = MetranaWrapper(Maze(), run, **TRACED)
        play(env, 8)
        run.flush()
        play(env, 9)
    assert_traces_match(store, [env.unwrapped.journal])


def test_a_vector_in_which_a_term_is_given_only_when_it_is_due(path):
    with metrana.init("run", store=path) as run:
        journals = play_vector(MetranaVectorWrapper(mazes(), run, **TRACED), 16)
    assert_traces_match(path, journals)


def test_record_can_name_a_part_and_says_what_it_never_met(path):
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning) as caught:
        env = MetranaWrapper(Maze(), run, record=["observation/position", "observation/veiw"], terms="part")
        play(env, 1)
        env.close()
    assert [str(warning.message).split(",")[0] for warning in caught] == [
        "terms names 'part'",
        "record names 'observation/veiw'",
    ]
    with QueryClient(path) as client:
        assert list(client.fetch_episode("run", "env-0", 0).traces) == ["observation/position"]


def test_the_wrappers_keep_overrides_the_runs(path):
    with metrana.init("run", store=path, keep=metrana.Keep(all_until_mb=0, share=0)) as run:
        play(MetranaWrapper(Maze(), run, record="action"), 20)
        play(MetranaWrapper(Maze(), run, record="action", keep="all", env_prefix="kept"), 20)
    with QueryClient(path) as client:
        assert not client.fetch_episode("run", "env-0", 1).traces
        assert client.fetch_episode("run", "kept-0", 1).traces


@pytest.mark.parametrize("kind", [None, SyncVectorEnv, AsyncVectorEnv])
def test_every_episode_replays_and_recording_draws_no_random_number(path, kind):
    def journals_of(wrap):
        if kind is None:
            play(env := wrap(MetranaWrapper, Maze()), 14, options={"start": 2})
            return [env.unwrapped.journal]
        journals = play_vector(envs := wrap(MetranaVectorWrapper, mazes(AutoresetMode.SAME_STEP, kind, 2)), 9)
        envs.close()
        return journals

    with metrana.init("run", store=path) as run:
        journals = journals_of(lambda wrapper, env: wrapper(env, run, record="action", strict=True))
    np.testing.assert_equal(journals, journals_of(lambda _, env: env))
    with QueryClient(path) as client:
        for slot, journal in enumerate(journals):
            for number, expected in enumerate(episode for episode in journal if episode["traces"]):
                client.fetch_episode("run", f"env-{slot}", number).replay(twin := Maze())
                np.testing.assert_equal(twin.journal[-1], expected)


@pytest.mark.parametrize(
    ("mode", "time_axis"), [*zip(AutoresetMode, [0, 1, 0], strict=True), (AutoresetMode.NEXT_STEP, None)]
)
def test_the_policys_values_line_up_with_the_steps(path, mode, time_axis):
    """The "policy" echoes each call's rewards, so each value must stand beside its twin, and nowhere else."""
    buffer = []

    def after_step(step, result):
        buffer.append(result[1].copy())
        if step % 4 == 1:
            run.flush()
        if time_axis is None:
            envs.log_policy({"echo": buffer.pop()[:, None]})
        elif len(buffer) == 6:
            envs.log_policy({"echo": np.stack(buffer, axis=time_axis)}, time_axis=time_axis)
            buffer.clear()

    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(mazes(mode), run, steps_per_rl_step=6, step_every=2, strict=True)
        play_vector(envs, 24, after_step)
    rows = stored_rows(path, "run")
    rewards, echoes = (
        {(key[0], *key[2:]): (row.value, row.rl_step) for key, row in rows.items() if key[1] == name}
        for name in ("reward", "echo")
    )
    assert echoes == rewards
    assert len(rewards) > 20


def test_the_policys_values_in_a_single_environment(path):
    with metrana.init("run", store=path) as run:
        env, rewards = MetranaWrapper(Maze(), run, strict=True), []
        env.reset(seed=0)
        for step in range(20):
            _, reward, *ends, _ = env.step(env.action_space.sample())
            if any(ends) or step == 9:
                env.reset()
            env.log_policy({"each": reward})
            rewards.append(reward)
        env.log_policy({"all": rewards}, time_axis=0)
    points = stored_points(path, "run")
    for name in ("each", "all"):
        assert {key[2:]: value for key, value in points.items() if key[1] == name} == {
            key[2:]: value for key, value in points.items() if key[1] == "reward"
        }


@pytest.mark.parametrize(
    ("values", "time_axis", "message"),
    [
        ({"v": np.zeros(2)}, None, r"\[2\].*must be \[3\]"),
        ({"v": np.zeros((4, 3))}, None, r"\[4, 3\].*must be \[3\]"),
        ({"v": np.zeros((4, 3))}, 1, r"\[4, 3\].*must be \[3, T\]"),
        ({"v": np.zeros((5, 3))}, 0, "5 steps, but only 4 calls.*bootstrap"),
        ({"given": np.zeros(3)}, None, "only 0 calls"),
        ({"v": ["a", "b", "c"]}, None, "numbers"),
        ({"reward": np.zeros(3)}, None, "records itself"),
        ({"v": np.zeros(3)}, 2, "time_axis must"),
    ],
)
def test_policy_values_that_cannot_line_up_are_refused_whole(path, values, time_axis, message):
    with metrana.init("run", store=path) as run:
        envs = MetranaVectorWrapper(mazes(), run)
        play_vector(envs, 4)
        envs.log_policy({"given": np.zeros(3)})
        fine = {"fine": np.zeros({None: 3, 1: (3, 1)}.get(time_axis, (1, 3)))}
        with pytest.raises(MetranaValidationError, match=message):
            envs.log_policy(fine | values, time_axis=time_axis)
    assert not {"fine", "v"} & {key[1] for key in stored_points(path, "run")}
