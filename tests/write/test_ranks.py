"""The ranks of one job share a rewind. A job that is requeued makes its own."""

import pytest

import metrana
from metrana.write.control import control_of
from metrana.write.sending import sender
from tests.write.processes import run_script
from tests.write.stored import Stored, run_names


def train(run, env_id, value, rl_steps):
    for rl_step in rl_steps:
        run.log_rl_environment_step("r", value, rl_step, episode=0, env_id=env_id)
    run.flush()


def values(store, name="run"):
    return {env_id: [point[-1] for point in points] for (_, env_id), points in Stored(store, name).steps.items()}


def through_init(store, env_id):
    return metrana.init("run", store=store, rewind_to_rl_step=1, config={env_id: "resumed"})


def through_an_adapter(store, env_id):
    run = metrana.init("run", store=store, resume_strategy="allow", config={env_id: "resumed"})
    control_of(run).rewind_with_other_ranks(1, [env_id])
    return run


@pytest.fixture
def first_attempt(store):
    with metrana.init("run", store=store) as run:
        for env_id in "ab":
            train(run, env_id, 1, range(4))


@pytest.mark.usefixtures("first_attempt")
@pytest.mark.parametrize("resume", [through_init, through_an_adapter])
@pytest.mark.parametrize("second_rank_is_late", [False, True])
def test_ranks_share_one_rewind(store, resume, second_rank_is_late):
    with resume(store, "a") as first:
        train(first, "a", 2, [2] * second_rank_is_late)
        with resume(store, "b") as second:
            train(first, "a", 2, [2] * (not second_rank_is_late))
            train(second, "b", 2, [2, 3])
            first.log("loss", 1, step=3)
            train(first, "a", 2, [3])
            second.log("loss", 2, step=3)
    assert sorted(run_names(store)) == ["run", "run.rewound-1"]
    assert values(store) == {"a": [1, 1, 2, 2], "b": [1, 1, 2, 2]}
    assert Stored(store).attributes == {"config/a": "resumed", "config/b": "resumed"}


@pytest.mark.usefixtures("first_attempt")
def test_a_rewind_after_init_keeps_the_config_that_init_was_given(store):
    with metrana.init("run", store=store, resume_strategy="allow", config={"lr": 0.1, "level": 1}) as run:
        control_of(run).reopen(1)
        train(run, "a", 2, [2])
        run.log_config({"level": 2})
        train(run, "a", 2, [3])
        run.log_attributes("best", 3)
        control_of(run).reopen(2)
    assert Stored(store).attributes == {"config/lr": 0.1, "config/level": 2}


@pytest.mark.usefixtures("first_attempt")
@pytest.mark.parametrize("resume", [through_init, through_an_adapter])
@pytest.mark.parametrize("earlier_attempt", ["closed", "still alive"])
def test_a_requeued_job_rewinds_again(store, resume, earlier_attempt):
    earlier = resume(store, "a")
    train(earlier, "a", 2, [2, 3])
    if earlier_attempt == "closed":
        earlier.close("interrupted")
    with resume(store, "a") as first, resume(store, "b") as second:
        assert first.get_env_last_rl_step_and_episode("a") == (1, 0)
        train(first, "a", 3, [2])
        train(second, "b", 3, [2])
    assert (values(store), values(store, "run.rewound-2")) == ({"a": [1, 1, 3], "b": [1, 1, 3]}, {"a": [2, 2]})


def test_ranks_that_log_rollouts_share_one_rewind(file):
    def play(run, env_id, reward, rl_steps):
        for rl_step in rl_steps:
            run.log_rollout([reward], [True], rl_step=rl_step, time_axis=None, env_id=[env_id])
        run.flush()

    with metrana.init("run", store=file) as run:
        for env_id in "ab":
            play(run, env_id, 1, range(4))
    with through_init(file, "a") as first:
        play(first, "a", 2, [2])
        with through_init(file, "b") as second:
            play(second, "b", 2, [2, 3])
            play(first, "a", 2, [3])
    assert (run_names(file), values(file)) == (["run", "run.rewound-1"], {"a": [1, 1, 2, 2], "b": [1, 1, 2, 2]})


def test_a_cell_that_is_run_again_rewinds_its_run_level_points(file):
    for attempt in range(3):
        run = metrana.init("run", store=file, rewind_to_rl_step=0, config={"attempt": attempt})
        run.log("loss", [attempt] * 2)
        run.flush()
    assert (Stored(file).points, Stored(file).attributes) == ({"loss": {0: 0, 1: 2, 2: 2}}, {"config/attempt": 2})


@pytest.mark.slow
def test_a_job_that_was_just_killed_is_not_taken_for_a_rank(file, monkeypatch):
    script = """
        import os
        run = metrana.init("run", store=store, rewind_to_rl_step=1)
        run.log_rl_environment_step("r", [1, 1], [1, 2], episode=0, env_id="a")
        run.flush()
        os._exit(0)
    """
    run_script(script, file)
    monkeypatch.setattr(sender, "HEARTBEAT_SECS", 0.5)
    with metrana.init("run", store=file, rewind_to_rl_step=1) as run:
        train(run, "new", 2, [2])
    assert values(file) == {"a": [1], "new": [2]}


def test_a_restart_from_the_beginning_keeps_no_point(store):
    for attempt in (1, 2):
        with metrana.init("run", store=store, rewind_to_rl_step=-1, config={"attempt": attempt}) as run:
            assert (run.get_last_step("loss"), run.get_env_last_rl_step_and_episode("a")) == (None, (None, None))
            run.log("loss", attempt)
            train(run, "a", attempt, [0])
            run.log_rl_episode("return", attempt, 0, env_id="a")
    assert sorted(run_names(store)) == ["run", "run.rewound-1"]
    for name, attempt in (("run", 2), ("run.rewound-1", 1)):
        stored = Stored(store, name)
        assert (values(store, name), stored.points) == ({"a": [attempt]}, {"loss": {0: attempt}})
        assert (stored.episodes, stored.attributes) == (
            {("return", "a"): {0: (0, attempt)}},
            {"config/attempt": attempt},
        )


def test_the_ranks_of_a_first_attempt_rewind_nothing(file):
    ranks = []
    for env_id in "ab":
        ranks.append(run := metrana.init("run", store=file, resume_strategy="allow"))
        control_of(run).rewind_with_other_ranks(-1, [env_id])
        train(run, env_id, 1, [0])
    train(ranks[0], "a", 1, [1])
    assert (run_names(file), values(file)) == (["run"], {"a": [1, 1], "b": [1]})
