"""Stable-Baselines3's real trainers against the script."""

import multiprocessing
import os
import warnings
from functools import partial

import pytest
import torch
from gymnasium import spaces
from stable_baselines3 import DQN, PPO, SAC
from stable_baselines3.common.callbacks import BaseCallback, CheckpointCallback, EvalCallback
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, SubprocVecEnv, VecMonitor, VecNormalize

import metrana
from metrana import MetranaWarning
from metrana.callbacks.sb3 import MetranaSB3Callback
from metrana.integrations.gymnasium import MetranaWrapper
from metrana.query import QueryClient
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series, stored_events
from tests.conformance.gymnasium_envs import STRUCTURES, ScriptedEnv
from tests.conformance.script import expected, options

pytestmark = pytest.mark.training

SIZE, ROLLOUT = 2, 4
STEPS = SIZE * ROLLOUT  # in one RL step
UNTRACED = options(record=None, terms=None)
FORKED = partial(SubprocVecEnv, start_method="fork")


def vector(kind=DummyVecEnv, **arguments):
    return kind([partial(ScriptedEnv, slot, **arguments) for slot in range(SIZE)])


def _model(algorithm, env, **arguments):
    policy = "MultiInputPolicy" if isinstance(env.observation_space, spaces.Dict) else "MlpPolicy"
    return algorithm(policy, env, batch_size=4, policy_kwargs={"net_arch": [4]}, seed=0, device="cpu", **arguments)


ppo = partial(_model, PPO, n_steps=ROLLOUT, n_epochs=1)
dqn = partial(_model, DQN, train_freq=ROLLOUT, learning_starts=4, buffer_size=99)
sac = partial(_model, SAC, train_freq=ROLLOUT, learning_starts=4, buffer_size=99)


class Clock(BaseCallback):
    """Tells the scripted environments in which RL step they are, and raises at one step if asked to."""

    def __init__(self, rl_step=0, others=(), dies_at=None):
        super().__init__()
        self.rl_step, self.others, self.dies_at = rl_step, others, dies_at

    def _on_rollout_start(self):
        self.rl_step += 1
        self.training_env.set_attr("rl_step", self.rl_step)
        for env in self.others:
            env.rl_step = self.rl_step

    def _on_step(self):
        if self.n_calls == self.dies_at:
            raise KeyboardInterrupt
        return True


def histories(env, prefix="env"):
    return {f"{prefix}-{slot}": history for slot, history in enumerate(env.get_attr("history"))}


def recording(store, given, **arguments):
    return MetranaSB3Callback(run_name="run", store=store, **given, **arguments)


@pytest.mark.parametrize(
    ("algorithm", "make_env", "structure", "given"),
    [
        (ppo, vector, "array", options()),
        (ppo, vector, "discrete", {}),
        (ppo, lambda **given: VecNormalize(vector(FORKED, **given), clip_reward=0.1), "dict", options()),
        (dqn, lambda **given: VecMonitor(VecNormalize(vector(**given))), "array", options(step_every=2)),
        (sac, partial(vector, actions=spaces.Box(-2, 2, (2,))), "array", options()),
    ],
    ids=["ppo", "bare", "normalized in workers", "dqn thinned", "sac"],
)
def test_training_across_calls_of_learn(store, algorithm, make_env, structure, given):
    env, clock = make_env(structure=STRUCTURES[structure]), Clock()
    model = algorithm(env)
    for reset in (True, False, True):
        model.learn(2 * STEPS, callback=[recording(store, given), clock], reset_num_timesteps=reset)
    played = histories(env)
    env.close()
    bounds = {"action": (-2, 2)} if algorithm is sac else {}
    assert_stored(store, expected(played, given, structure=STRUCTURES[structure][1], bounds=bounds))
    assert_total_env_steps(store, played)
    if (normalize := model.get_vec_normalize_env()) is not None:
        part = "position/" if structure == "dict" else ""
        moments = normalize.obs_rms["position"] if part else normalize.obs_rms
        assert run_series(store, f"{part}normaliser/count")[6] == moments.count
        assert run_series(store, f"{part}normaliser/var")[6] == pytest.approx(moments.var.mean())
    if algorithm is not ppo:
        assert 6 in run_series(store, "train/q_mean")


def test_what_cannot_be_read_costs_only_itself(store):
    env, given = vector(), options(strict=False, info_keys={"energy": "sum", "note": "sum"})
    given["metrics"] |= {"raises": lambda env: env.height / 0}
    with pytest.warns(MetranaWarning, match="'(note|raises)'"):
        ppo(env).learn(3 * STEPS, callback=[recording(store, given), Clock()])
    assert_stored(store, expected(histories(env), options()))


def learn_with_evaluation(store, model, steps, clock, first_episode, *callbacks):
    """In a run that the script opens, with the evaluation wrapper made first, as the manual has it."""
    evaluated = ScriptedEnv(5, first_episode=first_episode)
    clock.others = [evaluated]
    with metrana.init("run", store=store, resume_strategy="allow", config={"job": first_episode}) as run:
        wrapper = Monitor(MetranaWrapper(evaluated, run, evaluation=True, **UNTRACED))
        evaluation = EvalCallback(wrapper, eval_freq=ROLLOUT, n_eval_episodes=1, verbose=0)
        callbacks = [MetranaSB3Callback(run, **UNTRACED), clock, evaluation, *callbacks]
        model.learn(steps, callback=callbacks, reset_num_timesteps=False)
    return histories(model.get_env()), {"eval-0": evaluated.history}


@pytest.mark.parametrize(
    ("algorithm", "checkpoint"),
    [(ppo, 4), (ppo, 2), (dqn, 2), (dqn, 0)],
    ids=["from the end", "from a checkpoint", "off-policy", "from the start"],
)
def test_a_resumed_run_holds_one_history(store, tmp_path, algorithm, checkpoint):
    model, saving = algorithm(vector()), CheckpointCallback(2 * ROLLOUT + 1, tmp_path)  # just after the second update
    first = learn_with_evaluation(store, model, 4 * STEPS, Clock(), 0, saving)
    model.save(tmp_path / "last")
    saved = {4: "last", 2: f"rl_model_{2 * STEPS + SIZE}_steps", 0: None}[checkpoint]
    env = vector(first_episode=50)
    model = algorithm(env) if saved is None else type(model).load(tmp_path / saved, env)
    with warnings.catch_warnings():
        warnings.simplefilter("error", MetranaWarning)
        second = learn_with_evaluation(store, model, 3 * STEPS, Clock(checkpoint), 50)
    training, evaluation = (script.resumed(a, checkpoint, b) for a, b in zip(first, second, strict=True))
    assert_stored(store, expected(training, UNTRACED))
    assert_stored(store, expected(evaluation, UNTRACED), evaluation=True)
    assert_total_env_steps(store, training)
    with QueryClient(store) as client:
        assert client.list_run_attributes("run")["config/job"] == 50
    assert run_series(store, "train/n_updates") == {k: k for k in range(1, checkpoint + 4)}
    events = [event[:2] for event in stored_events(store)]
    assert ((2, "checkpoint") in events) == (checkpoint > 0)
    assert ((checkpoint, "rewind") in events) == (checkpoint < 4)
    assert [rl_step for rl_step, kind in events if kind == "resume"] == [checkpoint] * (checkpoint > 0)
    if checkpoint < 4:
        assert list(run_series(store, "total_env_steps", run="run.rewound-1")) == list(range(checkpoint + 1, 5))


@pytest.mark.parametrize("way", ["set_parameters", "rewind_to_model=False", "a second model", "a shared run"])
def test_what_may_be_no_restart_rewinds_nothing(store, way):
    first, second = vector(), vector(first_episode=50)
    given, prefix = ({"env_prefix": "red"}, "red") if way == "a shared run" else ({}, "env")
    with metrana.init("run", store=store) as run:
        earlier = ppo(first).learn(2 * STEPS, callback=[MetranaSB3Callback(run, **given), Clock()])
        model = ppo(second)
        if way == "a second model":
            model.learn(STEPS, callback=[MetranaSB3Callback(run), Clock(2)])
    if way == "set_parameters":
        model.set_parameters(earlier.get_parameters())
    if way != "a second model":
        rewind = False if way == "rewind_to_model=False" else None
        callback = recording(store, given, resume_strategy="allow", rewind_to_model=rewind)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.learn(STEPS, callback=[callback, Clock(2)])
        assert any("rewind_to_model=True" in str(warning.message) for warning in caught) == (way == "a shared run")
    assert_stored(store, expected(script.resumed(histories(first, prefix), 2, histories(second, prefix)), {}))


def _rank(run, rank, results):
    """Ctrl-C ends the second rank's `learn`, and both then end as Isaac Lab's script does."""
    torch.set_num_threads(1)  # its threads did not survive the fork
    env = VecNormalize(vector(first_episode=10 * rank))
    callbacks = [MetranaSB3Callback(run, **options(), env_prefix=f"rank{rank}"), Clock(dies_at=[None, 7][rank])]
    try:
        ppo(env).learn(2 * STEPS, callback=callbacks)
    finally:
        results.send(histories(env, f"rank{rank}"))
        env.close()
        os._exit(0)


def test_ranks_that_exit_right_after_closing_their_environments(store):
    context, played = multiprocessing.get_context("fork"), {}
    with metrana.init("run", store=store) as run:
        for rank in range(2):
            ours, theirs = context.Pipe()
            process = context.Process(target=_rank, args=(run, rank, theirs))
            process.start()
            process.join()
            played[rank] = ours.recv()
    assert_stored(store, expected(played[0] | played[1], options()))
    for rank in range(2):
        assert_total_env_steps(store, played[rank], series=f"total_env_steps{{env_prefix=rank{rank}}}")
