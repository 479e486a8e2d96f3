"""Ways to step Gymnasium environments, each in a run of its own. It prints the returns that each run should have."""

import copy
import json
import pickle
from functools import partial

import gymnasium
import numpy as np
import wandb
from coins import Coins, episode
from gymnasium import wrappers
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

IS_OLD = gymnasium.__version__.startswith("0.")
expected = {}


def case(function):
    wandb.init(name=function.__name__)
    expected[function.__name__] = function()
    wandb.finish()


def scores(envs, prefix="env"):
    return {f"{prefix}-{slot}": list(each) for slot, each in enumerate(envs.unwrapped.call("all_scores"))}


class Scored(Coins):
    def all_scores(self):
        return self.scores


class Twice(gymnasium.Wrapper):
    """Steps twice for each action, and once in a reset, as Atari's wrappers do."""

    def reset(self, **arguments):
        self.env.reset(**arguments)
        self.env.step(0)
        self.unwrapped.score = 0.0
        return self.observation_space.sample(), {}

    def step(self, action):
        result = self.env.step(action)
        if result[2]:
            return result
        again = self.env.step(action)
        return again[0], result[1] + again[1], *again[2:]


class Sign(gymnasium.RewardWrapper):
    def reward(self, reward):
        return np.sign(reward)


class Bonus(gymnasium.Wrapper):
    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward + 100, *rest


def normalised(seed):
    env = wrappers.RecordEpisodeStatistics(Scored(seed))
    return wrappers.TransformReward(wrappers.NormalizeReward(Twice(env)), np.tanh)


def spin(envs, steps=40):
    for _ in range(steps):
        envs.step(np.ones(envs.unwrapped.num_envs, int))


def vector_case(envs):
    envs.reset(seed=0)
    spin(envs)
    result = scores(envs)
    envs.close()
    return result


@case
def single():
    env = wrappers.TimeLimit(Coins(), 100)
    for _ in range(5):
        episode(env)
    for twin in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
        assert type(twin) is wrappers.TimeLimit and vars(twin).keys() == vars(wrappers.TimeLimit(Coins(), 1)).keys()
    return {"env-0": env.unwrapped.scores}


@case
def checked_then_clipped_under_a_time_limit():
    check_env(gymnasium.make("CartPole-v1").unwrapped, skip_render_check=True)
    inner = Coins()
    inner.reset()
    env = wrappers.TimeLimit(Sign(inner), 2)
    episode(env)
    return {"env-0": [inner.score]}


@case
def shaped():
    env = Bonus(Coins())
    episode(env)
    steps = int(np.random.default_rng(0).integers(3, 9))
    expected["unwrapped"] = env.unwrapped.score
    return {"env-0": [env.unwrapped.score + 100 * steps]}


@case
def resetting_itself():
    env = (wrappers.AutoResetWrapper if IS_OLD else wrappers.Autoreset)(Coins())
    env.reset()
    for _ in range(30):
        env.step(1)
    return {"env-0": env.unwrapped.scores}


@case
def sync_vector():
    return vector_case(SyncVectorEnv([partial(normalised, seed) for seed in range(3)]))


@case
def async_vector():
    return vector_case(AsyncVectorEnv([partial(normalised, seed) for seed in range(2)], context="fork"))


@case
def in_two_calls():
    envs = AsyncVectorEnv([Scored], context="fork")
    envs.reset_async()
    envs.reset_wait()
    for _ in range(30):
        envs.step_async(np.ones(1, int))
        envs.step_wait()
    result = scores(envs)
    envs.close()
    return result


@case
def wrapped_vector():
    kinds = wrappers if IS_OLD else wrappers.vector
    return vector_case(kinds.NormalizeReward(kinds.NormalizeObservation(SyncVectorEnv([Scored, partial(Scored, 1)]))))


if not IS_OLD:

    @case
    def same_step():
        return vector_case(SyncVectorEnv([partial(normalised, seed) for seed in range(2)], autoreset_mode="SameStep"))

    @case
    def reset_by_mask():
        envs = SyncVectorEnv([Scored, partial(Scored, 1)], autoreset_mode="Disabled")
        envs.reset()
        for _ in range(40):
            if (done := envs.step(np.ones(2, int))[2]).any():
                envs.reset(options={"reset_mask": done})
        return scores(envs)


@case
def one_for_each_episode():
    all_scores = []
    for seed in range(4):
        episode(env := Coins(seed))
        all_scores += env.scores
    return {"env-0": all_scores}


@case
def in_a_list():
    envs = [Coins(1), Coins(2)]
    for env in envs * 3:
        episode(env)
    return {"env-0": envs[0].scores, "env1-0": envs[1].scores}


@case
def second_without_a_name():
    first, second = Coins(1), Coins(2)
    for _ in range(3):
        episode(first)
        episode(second)
    return {"env-0": first.scores, "eval-0": second.scores}


@case
def named_variable_first():
    eval_env, env = Coins(1), Coins(2)
    for _ in range(3):
        episode(eval_env)
        episode(env)
    return {"env-0": env.scores, "eval-0": eval_env.scores}


@case
def named_training_second():
    first, train_env = Coins(1), Coins(2)
    episode(first)
    episode(train_env)
    return {"env-0": first.scores, "env1-0": train_env.scores}


def evaluate(env):
    episode(env)
    return env.scores.pop()


@case
def lent_to_a_named_function():
    env, results = Coins(), []
    for _ in range(3):
        results.append(evaluate(env))
        episode(env)
    return {"env-0": env.scores, "eval-0": results}


def give_up_after(env, steps):
    env.reset()
    for _ in range(steps):
        if env.step(1)[2]:
            break
    return env.score


def evaluate_briefly(env):
    return give_up_after(env, 2)


@case
def with_a_step_limit_of_its_own():
    env, returns, results = Coins(), [], []
    env.reset()
    env.step(1)  # a trial
    for _ in range(4):
        returns += [give_up_after(env, 4) for _ in range(4)]
        results.append(evaluate_briefly(env))
    assert 0 < len(env.scores) < len(returns)
    return {"env-0": returns, "eval-0": results}


@case
def reset_after_each_batch():
    env = Coins()
    for _ in range(3):
        env.reset()
        for _ in range(31):
            if env.step(1)[2]:
                env.reset()
    return {"env-0": env.scores}


@case
def second_vector():
    envs, others = SyncVectorEnv([Scored] * 2), SyncVectorEnv([partial(Scored, 5)] * 2)
    envs.reset()
    for _ in range(2):
        spin(envs)
        others.reset()
        spin(others)
    return scores(envs) | scores(others, "eval")


def across_two_runs():
    envs = SyncVectorEnv([Scored])
    envs.reset()
    for name in ("before", "after"):
        wandb.init(name=name)
        ended = len(envs.envs[0].scores) + (name == "after")  # the episode under way belongs to neither
        spin(envs)
        while envs.envs[0].left != 1:
            spin(envs, 1)
        expected[name] = {"env-0": envs.envs[0].scores[ended:]}
        wandb.finish()


across_two_runs()
episode(Coins())  # a last look, which deserves no run
print(json.dumps(expected))
