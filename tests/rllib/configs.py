"""Tiny configurations that mean the same on both API stacks, and on every supported Ray."""

from contextlib import contextmanager

from ray.rllib.algorithms.algorithm import Algorithm
from ray.rllib.algorithms.callbacks import make_multi_callbacks
from ray.rllib.algorithms.ppo import PPOConfig

from metrana.callbacks import MetranaCallback
from tests.rllib.envs import Game, Walk

BATCH = 64
IS_OLDEST_RAY = not hasattr(PPOConfig, "api_stack")
NETWORK = {"fcnet_hiddens": [8]}


def recording(store, **options):
    return MetranaCallback.configure(**{"store": store, "run_name": "run", **options})


def combined(callbacks, old_stack):
    return make_multi_callbacks(callbacks) if old_stack else callbacks


def tiny(callbacks, diary=None, *, config=None, old_stack=False, runners=0, slots=2, env=Walk, **env_config):
    """PPO, unless another algorithm's `config` is given."""
    is_ppo = config is None
    config = (config or PPOConfig()).framework("torch").callbacks(callbacks).debugging(seed=1, log_sys_usage=False)
    config.environment(env, env_config={"diary": str(diary), **env_config} if diary else env_config)
    config.environment(disable_env_checking=True)
    config.training(train_batch_size=BATCH)
    if not IS_OLDEST_RAY:
        config.api_stack(enable_rl_module_and_learner=not old_stack, enable_env_runner_and_connector_v2=not old_stack)
        config.env_runners(num_env_runners=runners, num_envs_per_env_runner=slots, sample_timeout_s=600)
        config.learners(num_learners=0)  # APPO and IMPALA default to a remote one, which listens on every interface
        epochs = {"num_epochs": 1, "minibatch_size": BATCH}
    else:
        config.rollouts(num_rollout_workers=runners, num_envs_per_worker=slots)
        config.rl_module(_enable_rl_module_api=False).training(_enable_learner_api=False)
        epochs = {"num_sgd_iter": 1, "sgd_minibatch_size": BATCH}
    if is_ppo:
        config.training(**epochs)
    return config.training(model=NETWORK) if old_stack else config.rl_module(model_config=NETWORK)


def tiny_game(callbacks, diary, **arguments):
    config = tiny(callbacks, diary, env=Game, **arguments)
    return config.multi_agent(policies={"for_a", "for_b"}, policy_mapping_fn=lambda agent, *_, **__: f"for_{agent}")


def with_evaluation(config, *, runners=0, **arguments):
    count = "evaluation_num_workers" if IS_OLDEST_RAY else "evaluation_num_env_runners"
    overrides = {"env_config": {**config.env_config, "role": "eval"}}
    return config.evaluation(evaluation_config=overrides, **{"evaluation_interval": 1, count: runners, **arguments})


def with_restarts(config):
    if not IS_OLDEST_RAY:
        return config.fault_tolerance(restart_failed_env_runners=True, delay_between_env_runner_restarts_s=0)
    return config.fault_tolerance(recreate_failed_workers=True, delay_between_worker_restarts_s=0)


def build(config):
    return config.build() if IS_OLDEST_RAY else config.build_algo()


@contextmanager
def built(config, checkpoint=None):
    algorithm = build(config) if checkpoint is None else Algorithm.from_checkpoint(checkpoint)
    try:
        yield algorithm
    finally:
        algorithm.stop()


def train(algorithm, iterations):
    return [algorithm.train() for _ in range(iterations)]


def trained(config, iterations):
    with built(config) as algorithm:
        return train(algorithm, iterations)


def save(algorithm, folder):
    algorithm.save(str(folder))
    return str(folder)
