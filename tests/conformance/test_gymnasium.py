"""Gymnasium's two wrappers against the script."""

import multiprocessing
import os
import threading
from functools import partial

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import metrana
from metrana import MetranaWarning
from metrana.integrations.gymnasium import MetranaVectorWrapper, MetranaWrapper
from metrana.query import QueryClient
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series
from tests.conformance.gymnasium_envs import NUMBERS, STRUCTURES, ScriptedEnv
from tests.conformance.script import expected, options

SIZE = 2  # as many as a `Tuple` or a `OneOf` has parts, so that a mix-up of the two axes raises no error
PERIOD = 4
NEXT_STEP, SAME_STEP = AutoresetMode.NEXT_STEP, AutoresetMode.SAME_STEP
KINDS = ["single", *AutoresetMode]
BOTH_WRAPPERS = ["single", NEXT_STEP]  # for what the autoreset mode has no part in
FORKED = partial(AsyncVectorEnv, context="fork")
PAIR_OF_ACTIONS = spaces.Tuple([spaces.Discrete(3), spaces.Box(-1, 1, (2,))])


def wrapped(kind, run, given, make=ScriptedEnv, vector=SyncVectorEnv, around=lambda envs: envs):
    if kind == "single":
        return MetranaWrapper(make(0), run, steps_per_rl_step=PERIOD, **given)
    envs = vector([partial(make, slot) for slot in range(SIZE)], autoreset_mode=kind)
    return MetranaVectorWrapper(around(envs), run, steps_per_rl_step=PERIOD, **given)


def play(env, calls, first_rl_step=0, after_step=lambda call: None):
    """Every seventh call, one environment is reset whether its episode has ended or not."""
    is_vector, base = isinstance(env, MetranaVectorWrapper), env.unwrapped
    env.action_space.seed(0)
    env.reset()
    for call in range(calls):
        rl_step = first_rl_step + call // PERIOD
        base.set_attr("rl_step", rl_step) if is_vector else setattr(base, "rl_step", rl_step)
        _, _, terminated, truncated, _ = env.step(env.action_space.sample())
        after_step(call)
        if is_vector:
            mask = (terminated | truncated) & (base.autoreset_mode == AutoresetMode.DISABLED)
            mask[call % SIZE] |= call % 7 == 6
            if mask.any():
                env.reset(options={"reset_mask": mask})
        elif terminated or truncated or call % 7 == 6:
            env.reset()


def histories(env, prefix="env"):
    each = env.unwrapped.get_attr("history") if isinstance(env, MetranaVectorWrapper) else [env.unwrapped.history]
    return {f"{prefix}-{slot}": history for slot, history in enumerate(each)}


def played_and_closed(store, kind, given, calls=22, **arguments):
    with metrana.init("run", store=store) as run:
        env = wrapped(kind, run, given, **arguments)
        play(env, calls, after_step=lambda call: call % 9 == 8 and run.flush())
        played = histories(env)
        env.close()
    return played


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("structure", ["dict", "nested"])
def test_every_structure_through_time_limits_and_resets(store, kind, structure):
    make = partial(ScriptedEnv, structure=STRUCTURES[structure], actions=PAIR_OF_ACTIONS)
    played = played_and_closed(store, kind, options(), make=make)
    assert any(play.actions and not play.ended for history in played.values() for play in history[:-1])
    assert_stored(store, expected(played, options(), structure=STRUCTURES[structure][1], bounds={"action/1": (-1, 1)}))
    assert_total_env_steps(store, played)


@pytest.mark.parametrize(("mode", "shared_memory"), [*((mode, False) for mode in AutoresetMode), (NEXT_STEP, True)])
def test_environments_in_worker_processes(store, mode, shared_memory):
    played = played_and_closed(store, mode, options(), vector=partial(FORKED, shared_memory=shared_memory))
    assert_stored(store, expected(played, options()))
    assert_total_env_steps(store, played)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("given", [{}, options(step_every=2), {"summaries": False}], ids=["bare", "thinned", "none"])
def test_fewer_options_store_less(store, kind, given):
    played = played_and_closed(store, kind, given)
    assert_stored(store, expected(played, given))
    assert_total_env_steps(store, played)


@pytest.mark.parametrize("mode", [NEXT_STEP, SAME_STEP])
def test_infos_as_a_list(store, mode):
    played = played_and_closed(store, mode, options(), around=gymnasium.wrappers.vector.DictInfoToList)
    assert_stored(store, expected(played, options()))


def _graph(array):
    nodes = np.ones((int(array[2]) + 1, 3), np.float32)
    return spaces.GraphInstance(nodes, np.zeros(1, np.int64), np.zeros((1, 2), np.int64))


@pytest.mark.parametrize("kind", [*BOTH_WRAPPERS, SAME_STEP])
@pytest.mark.parametrize(
    ("space", "odd"),
    [
        (spaces.Text(9), lambda array: "go" * (int(array[0]) + 1)),
        (spaces.Sequence(spaces.Text(9)), lambda array: ("go",) * int(array[0] + array[2] + 1)),
        (spaces.Graph(NUMBERS, spaces.Discrete(2)), _graph),
    ],
    ids=["text", "sequence", "graph"],
)
def test_a_part_that_is_no_array_costs_only_itself(store, kind, space, odd):
    structure = spaces.Dict({"position": NUMBERS, "odd": space}), lambda array: {"position": array, "odd": odd(array)}
    with pytest.warns(MetranaWarning, match="observation/odd"):
        played = played_and_closed(store, kind, options(strict=False), make=partial(ScriptedEnv, structure=structure))
    assert_stored(store, expected(played, options(), structure=lambda array: {"position": array}))


@pytest.mark.parametrize("kind", [NEXT_STEP, SAME_STEP])
def test_an_observation_that_is_only_text(store, kind):
    make, given = partial(ScriptedEnv, structure=(spaces.Text(9), lambda array: "go")), options(record=["action"])
    assert_stored(store, expected(played_and_closed(store, kind, given, make=make), given, structure=str))


@pytest.mark.parametrize("kind", [*BOTH_WRAPPERS, SAME_STEP])
def test_one_of_is_stored_as_its_choice_and_its_value(store, kind):
    structure = spaces.OneOf([spaces.Discrete(9)] * 2), lambda array: (np.int64(array[1] % 2), np.int64(array[2]))
    played = played_and_closed(store, kind, options(), make=partial(ScriptedEnv, structure=structure))
    assert_stored(store, expected(played, options(), structure=structure[1]))


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
@pytest.mark.parametrize("inside", [False, True])
def test_normalisers_on_either_side(store, kind, inside):
    wrappers = gymnasium.wrappers if kind == "single" else gymnasium.wrappers.vector
    recording = MetranaWrapper if kind == "single" else MetranaVectorWrapper
    with metrana.init("run", store=store) as run:
        env = ScriptedEnv() if kind == "single" else SyncVectorEnv([partial(ScriptedEnv, slot) for slot in range(SIZE)])
        layers = [partial(recording, run=run, steps_per_rl_step=1, strict=True), wrappers.NormalizeObservation]
        env = layers[not inside](inner := layers[inside](env))
        moments, env = (inner if inside else env).obs_rms, wrappers.NormalizeReward(env)
        env.reset()
        states = []
        for _ in range(3):
            states.append((moments.count, moments.mean.mean(), moments.var.mean(), float(env.return_rms.var)))
            env.step(env.action_space.sample())
    for name, values in zip(("count", "mean", "var", "return_var"), zip(*states, strict=True), strict=True):
        assert run_series(store, f"normaliser/{name}") == pytest.approx(dict(enumerate(values)))


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
def test_actions_at_their_bounds_and_a_nan_that_ends_the_process(store, kind):
    def spoilt(array):
        return np.float32([0, 3, np.nan]) if array.tolist() == [0, 3, 1] else array

    make = partial(ScriptedEnv, structure=(NUMBERS, spoilt), actions=spaces.Box(-0.5, 0.5, (2,)))
    actions = np.float32([0.5, 0.25])
    with pytest.raises(ZeroDivisionError), metrana.init("run", store=store) as run:
        env = wrapped(kind, run, {"strict": True}, make=make)
        observation, _ = env.reset()
        while not np.isnan(observation).any():
            observation, _, *ends, _ = env.step(actions if kind == "single" else np.tile(actions, (SIZE, 1)))
            if kind == "single" and any(ends):
                env.reset()
        raise ZeroDivisionError
    assert_stored(store, expected(histories(env), {}, bounds={"action": (-0.5, 0.5)}))
    with QueryClient(store) as client:
        non_finite = client.find_non_finite("run")[["environment_id", "episode", "series"]]
    assert non_finite.values.tolist() == [["env-0", 3, "observation[2]"]]


class WholeNumbers(ScriptedEnv):
    """Gives an int where a value is whole, as `0.5 if won else 0` does."""

    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "energy": int(info["energy"]) if info["energy"] % 1 == 0 else info["energy"]}


@pytest.mark.parametrize(("mode", "vector"), [(NEXT_STEP, FORKED), (SAME_STEP, SyncVectorEnv)])
def test_one_environments_int_does_not_round_anothers_float(store, mode, vector):
    played = played_and_closed(store, mode, options(), make=WholeNumbers, vector=vector)
    assert_stored(store, expected(played, options()))


class LateBonus(ScriptedEnv):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "bonus": 2.0} if (self.slot, self.episode, self.steps) == (0, 4, 1) else info


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
def test_a_term_that_first_appears_late_is_zero_before(store, kind):
    played = played_and_closed(store, kind, {"terms": "bonus"}, make=LateBonus)
    with QueryClient(store) as client:
        rows = client.fetch_rl_env_points("run", "terms/bonus(scale=EPISODE)").itertuples()
    ended = [key for key, episode in expected(played, {}).items() if episode.results]
    assert {(row.environment_id, row.episode): row.value for row in rows} == {
        key: 2 * (key == ("env-0", 4)) for key in ended
    }


class Untidy(ScriptedEnv):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "lock": threading.Lock(), "_lock": [1, 2, 3], "ragged": [[1], [1, 2]]}


@pytest.mark.parametrize("kind", [*BOTH_WRAPPERS, SAME_STEP])
def test_what_cannot_be_read_costs_only_itself(store, kind):
    given = options(strict=False)
    given["metrics"] |= {"raises": lambda env: env.height / 0, "text": lambda env: str(env.height)}
    given["info_keys"] |= {"note": "sum", "lock": "sum"}
    with pytest.warns(MetranaWarning) as caught:
        played = played_and_closed(store, kind, given, make=Untidy)
    named = [str(warning.message).split("'")[1] for warning in caught if warning.category is MetranaWarning]
    assert sorted(named) == ["lock", "note", "raises", "text"]
    assert_stored(store, expected(played, options()))


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
def test_evaluation_stands_at_the_rl_step_of_training(store, kind):
    with metrana.init("run", store=store) as run:
        training = wrapped(kind, run, options())
        evaluation = MetranaWrapper(ScriptedEnv(3), run, **options(evaluation=True))

        def evaluate(call):
            evaluation.unwrapped.rl_step = call // PERIOD
            evaluation.reset()
            while not any(evaluation.step(1)[2:4]):
                pass

        play(training, 14, after_step=lambda call: call % 5 == 1 and evaluate(call))
    assert_stored(store, expected(histories(training), options()))
    assert_stored(store, expected(histories(evaluation, "eval"), options()), evaluation=True)
    assert_total_env_steps(store, histories(training))


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
@pytest.mark.parametrize(
    ("checkpoint", "told_by"), [(4, None), (2, "init"), (2, "rl_step"), (-1, "init"), (-1, "rl_step")]
)
def test_a_resumed_run_holds_one_history(store, kind, checkpoint, told_by):
    """The checkpoint -1 is a restart from step 0."""
    given = options(record=None, terms=None)
    first = played_and_closed(store, kind, given, calls=5 * PERIOD)
    rewind = checkpoint if told_by == "init" else None
    with metrana.init("run", store=store, resume_strategy="allow", rewind_to_rl_step=rewind) as run:
        env = wrapped(kind, run, given, make=partial(ScriptedEnv, first_episode=50))
        evaluation = MetranaWrapper(ScriptedEnv(), run, evaluation=True)
        assert evaluation.rl_step == max(checkpoint if told_by == "init" else 4, 0)
        if told_by == "rl_step":
            env.reset()
            env.rl_step = checkpoint + 1
        play(env, 9, first_rl_step=checkpoint + 1)
        evaluation.reset()
        assert evaluation.rl_step == checkpoint + 3
    joined = script.resumed(first, checkpoint, histories(env))
    assert_stored(store, expected(joined, given))
    assert_total_env_steps(store, joined)


def test_one_of_several_ranks_never_rewinds_the_others_unasked(store):
    given = {"env_prefix": "rank0"}
    played_and_closed(store, "single", given)
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        env = wrapped("single", run, given)
        with pytest.warns(MetranaWarning, match="rewind_to_rl_step"):
            env.rl_step = 2
        assert env.rl_step == 6


def _rank(run, rank, kind, results):
    env = wrapped(
        kind,
        run,
        options(env_prefix=f"rank{rank}"),
        make=partial(ScriptedEnv, first_episode=10 * rank),
    )
    play(env, 11 + rank)
    results.send(histories(env, f"rank{rank}"))
    env.close()
    os._exit(0)  # as Isaac Sim does


@pytest.mark.parametrize("kind", BOTH_WRAPPERS)
def test_ranks_that_exit_right_after_closing_their_environments(store, kind):
    context, played = multiprocessing.get_context("fork"), {}
    with metrana.init("run", store=store) as run:
        pipes = [context.Pipe() for _ in range(2)]
        ranks = [context.Process(target=_rank, args=(run, rank, kind, pipes[rank][1])) for rank in range(2)]
        for process in ranks:
            process.start()
        for rank, process in enumerate(ranks):
            process.join()
            assert process.exitcode == 0
            played[rank] = pipes[rank][0].recv()
    assert_stored(store, expected(played[0] | played[1], options()))
    for rank in range(2):
        assert_total_env_steps(store, played[rank], series=f"total_env_steps{{env_prefix=rank{rank}}}")
