"""Our values against those that the real Phantom reports. It is not on PyPI, so these tests alone may skip.

Its supply-chain example is read from the `examples` folder beside the package, or from `$PHANTOM_EXAMPLES`.
"""

import json
import subprocess
import sys
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest

import metrana
from metrana import metrics as ours
from metrana.integrations.phantom import export_rollouts, record, train
from metrana.model.errors import MetranaWarning
from metrana.query import QueryClient
from tests.support.bazaar import without_evaluation_label
from tests.support.journal import stored_points, stored_results, stored_rows
from tests.support.ray_session import REPOSITORY, ray_session  # noqa: F401

ph = pytest.importorskip("phantom")
envs = pytest.importorskip("tests.legacy.phantom_envs")

pytestmark = [pytest.mark.legacy, pytest.mark.training]

SMALL = {"num_sgd_iter": 1, "model": {"fcnet_hiddens": [4]}, "keep_per_episode_custom_metrics": True}
FARM_POLICIES = {"sowing": ["sower"], "reaping": ["reaper"]}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


@pytest.fixture(scope="module")
def supply_chain():
    assert envs.supply_chain_path().exists(), "Set PHANTOM_EXAMPLES to the examples folder of Phantom's repository."
    return envs.load_supply_chain()


def farm_metrics(kinds):
    """The same metrics, of Phantom's classes or of ours."""
    return {
        "grain": kinds.SimpleAgentMetric("sower", "barn.grain", "mean", "sum"),
        "clock": kinds.SimpleEnvMetric("current_step", "sum", "none"),
        "least": kinds.AggregatedAgentMetric(["sower", "reaper"], "barn.grain", "min", "last", "mean"),
        "peak": kinds.LambdaMetric(lambda env: env["reaper"].effort, max, min),
        "staged": kinds.SimpleEnvMetric("current_step", "sum", "sum", fsm_stages=["reap"]),
        "staged_steps": kinds.SimpleAgentMetric("sower", "effort", "last", "none", fsm_stages=["reap"]),
    }


def sampled_farm():
    sampler = ph.utils.samplers.UniformFloatSampler
    return {"env_supertype": {"rain": sampler(0, 1)}, "agent_supertypes": {"sower": {"skill": sampler(1, 2)}}}


def by_metric(points, *, steps=False):
    """`{(environment, metric): values in order}`, of episodes or of steps. Rewards keep their labels."""
    values = defaultdict(list)
    for (env_id, key, *_), value in sorted(item for item in points.items() if (item[0][3] is not None) == steps):
        values[env_id, key if "reward" in key else key.partition("{")[0]].append(value)
    return values


def same(values):
    return pytest.approx(list(values), rel=1e-12)


def reported_episodes(algorithm):
    """Phantom's `custom_metrics` and RLlib's returns for every episode, from the results file."""
    with open(f"{algorithm.logdir}/result.json") as file:
        result = json.loads(file.readlines()[-1])
    return result["custom_metrics"], result["hist_stats"]


@pytest.fixture(scope="module")
def trained_shop(request, supply_chain, tmp_path_factory):
    request.getfixturevalue("ray_session")
    folder = tmp_path_factory.mktemp("shop")
    arguments = {"metrics": supply_chain.metrics, "rllib_config": SMALL, "results_dir": str(folder)}
    positional = ("PPO", supply_chain.SupplyChainEnv, {"shop_policy": ["SHOP"]}, 3)
    with metrana.init("run", store=folder / "metrana.db") as run:
        algorithm = train(*positional, num_workers=1, run=run, strict=True, **arguments)
    algorithm.stop()
    return SimpleNamespace(algorithm=algorithm, store=str(folder / "metrana.db"))


def test_train_on_the_supply_chain_with_a_remote_worker(trained_shop, supply_chain):
    metrics, history = reported_episodes(trained_shop.algorithm)
    stored = by_metric(stored_points(trained_shop.store, "run"))
    for name in supply_chain.metrics:
        assert len(metrics[name]) == 3
        assert stored["worker-1/env-0", name] == same(metrics[name])
    returns = stored["worker-1/env-0", "episode_reward{agent=SHOP,policy=shop_policy}"]
    assert returns == pytest.approx(history["episode_reward"], rel=1e-9)
    assert stored["worker-1/env-0", "episode_length"] == history["episode_lengths"]
    assert stored_results(trained_shop.store, "run", "total_env_steps") == {1: 100, 2: 200, 3: 300}


def test_rollouts_of_the_supply_chain(trained_shop, supply_chain, path):
    metrics = supply_chain.metrics | {"sold": ph.metrics.SimpleAgentMetric("SHOP", "sales", "mean", "sum")}
    rollouts = list(
        ph.utils.rllib.rollout(trained_shop.algorithm.logdir, num_repeats=2, num_workers=0, metrics=metrics)
    )
    with metrana.init("run", store=path) as run:
        env_ids = export_rollouts(rollouts, run, rl_step=3, strict=True)
    points = without_evaluation_label(stored_points(path, "run", evaluation=True))
    steps, episodes = by_metric(points, steps=True), by_metric(points)
    assert env_ids == ["rollout-0", "rollout-1"]
    for env_id, rollout in zip(env_ids, rollouts, strict=True):
        for name in supply_chain.metrics:
            assert steps[env_id, name] == list(rollout.metrics[name])
            assert (env_id, name) not in episodes
        assert episodes[env_id, "sold"] == [rollout.metrics["sold"]]
        assert steps[env_id, "reward{agent=SHOP}"] == rollout.rewards_for_agent("SHOP")


@pytest.fixture(scope="module")
def trained_farm(request, tmp_path_factory):
    from ray.rllib.algorithms.callbacks import DefaultCallbacks, make_multi_callbacks

    request.getfixturevalue("ray_session")
    folder, metrics = tmp_path_factory.mktemp("farm"), farm_metrics(ph.metrics)

    class Types(DefaultCallbacks):
        def on_episode_end(self, *, base_env, episode, **kwargs):
            env = base_env.envs[0]
            episode.custom_metrics.update(rain=env.env_type.rain, skill=env["sower"].type.skill)

    # As users do who know that their own callbacks displace Phantom's logger.
    logger = pytest.importorskip("phantom.utils.rllib.train").RLlibMetricLogger({"clock": metrics["clock"]})
    config = SMALL | {"train_batch_size": 24, "callbacks": make_multi_callbacks([Types, logger])}
    arguments = {"num_workers": 0, "env_config": {"for_rllib": True, **sampled_farm()}, "results_dir": str(folder)}
    twins = {f"our_{name}": metric for name, metric in farm_metrics(ours).items()}
    faulty = {"misspelt": ph.metrics.SimpleAgentMetric("sower", "barn.gran"), "stage": lambda env: env.current_stage}
    with metrana.init("run", store=folder / "metrana.db") as run, pytest.warns(MetranaWarning) as caught:
        logged = metrics | twins | faulty
        algorithm = train(
            "PPO", envs.FarmEnv, FARM_POLICIES, 2, metrics=logged, rllib_config=config, run=run, **arguments
        )
    algorithm.stop()
    config = config | {"callbacks": make_multi_callbacks([Types, type(logger)(metrics)])}
    plain = ph.utils.rllib.train("PPO", envs.FarmEnv, FARM_POLICIES, 2, rllib_config=config, **arguments)
    plain.stop()
    warned = [str(warning.message) for warning in caught if issubclass(warning.category, MetranaWarning)]
    return SimpleNamespace(algorithm=algorithm, plain=plain, store=str(folder / "metrana.db"), warned=warned)


def test_train_on_a_state_machine(trained_farm):
    metrics, history = reported_episodes(trained_farm.plain)
    stored = {name: values for (_, name), values in by_metric(stored_points(trained_farm.store, "run")).items()}
    for name in ("grain", "clock", "least", "peak"):
        assert len(metrics[name]) == 8
        assert stored[name] == same(metrics[name])
    for name in farm_metrics(ours):
        assert stored[f"our_{name}"] == same(stored[name])
    # Phantom's logger is handed a wrapper, takes it for no state machine, and so sums the steps of every stage.
    assert (stored["staged"], metrics["staged"]) == ([1 + 3 + 5] * 8, [1 + 2 + 3 + 4 + 5 + 6] * 8)
    for policy, (agent,) in FARM_POLICIES.items():
        returns = stored[f"episode_reward{{agent={agent},policy={policy}}}"]
        assert returns == pytest.approx(history[f"policy_{policy}_reward"], rel=1e-9)
    with QueryClient(trained_farm.store) as client:
        types = [client.list_rl_env_attributes("run", "worker-0/env-0", episode=episode) for episode in range(8)]
    assert [each["env_type/rain"] for each in types] == metrics["rain"]
    assert [each["agent_type/sower/skill"] for each in types] == metrics["skill"]


def test_training_and_its_callbacks_are_as_without_logging(trained_farm):
    (metrics, history), (plain_metrics, plain_history) = map(
        reported_episodes, (trained_farm.algorithm, trained_farm.plain)
    )
    assert history == plain_history
    assert {name: metrics[name] for name in plain_metrics} == plain_metrics
    np.testing.assert_equal(trained_farm.algorithm.get_weights(), trained_farm.plain.get_weights())


def test_faulty_metrics_warn_once_and_training_goes_on(trained_farm):
    misspelt, stage = trained_farm.warned
    assert "metric 'misspelt'" in misspelt and "gran" in misspelt
    assert "metric 'stage'" in stage and "not numeric" in stage


@pytest.mark.parametrize("kinds", [ph.metrics, ours], ids=["phantom", "ours"])
def test_a_sweep_of_a_state_machine(trained_farm, path, kinds):
    skill = ph.utils.ranges.UniformRange(1.0, 3.0, 1.0, name="skill")
    metrics = farm_metrics(kinds)
    config = {"agent_supertypes": {"sower": {"skill": skill}}}
    directory = trained_farm.algorithm.logdir
    rollouts = list(ph.utils.rllib.rollout(directory, env_config=config, num_repeats=2, num_workers=0, metrics=metrics))
    with metrana.init("run", store=path) as run:
        env_ids = export_rollouts(rollouts, run, metrics=metrics, strict=True)
    points = without_evaluation_label(stored_points(path, "run", evaluation=True))
    episodes = by_metric(points)
    for env_id, rollout in zip(env_ids, rollouts, strict=True):
        for name in ("grain", "least", "peak", "staged"):
            assert episodes[env_id, name] == [rollout.metrics[name]]
        assert episodes[env_id, "staged"] == [1 + 3 + 5]
        staged = {key[3]: value for key, value in points.items() if key[:2] == (env_id, "staged_steps{agent=sower}")}
        assert staged == {step: rollout.metrics["staged_steps"][step] for step in (0, 2, 4)}
    reduced = [
        SimpleNamespace(rollout_params=r.rollout_params, metrics={"grain": r.metrics["grain"]}) for r in rollouts
    ]
    phantoms = ph.utils.rollout.rollouts_to_dataframe(reduced)["grain"].to_dict()
    assert len(set(phantoms.values())) == 2
    with QueryClient(path) as client:
        series = 'grain(scale=EPISODE, filter=(evaluation="true")):avg'
        for parameter in ("params/skill", "agent_type/sower/skill"):
            assert client.aggregate_rl_episodes("run", series, group_by=parameter)["avg"].to_dict() == phantoms


def play(env, after_step=lambda step: None):
    observations, _ = env.reset()
    for _ in range(env.num_steps):
        step = env.step({agent: np.asarray(env[agent].action_space.sample()) for agent in observations})
        observations = step.observations
        after_step(step)


@pytest.fixture
def telemetry(tmp_path):
    """Starts Phantom's log file, and returns a function that reads its episodes."""
    logger, file = ph.telemetry.logger, tmp_path / "telemetry.json"

    def start(metrics):
        logger.configure_file_logging(file, metrics=metrics)
        return lambda: [json.loads(line)["steps"][1:] for line in file.read_text().splitlines()]

    yield start
    logger._output_file.close()
    logger.configure_file_logging(None)


@pytest.mark.parametrize("example", ["supply chain", "state machine"])
def test_a_manual_loop_beside_the_telemetry_logger(supply_chain, telemetry, path, example):
    if example == "supply chain":
        env, metrics, unstaged = supply_chain.SupplyChainEnv(), supply_chain.metrics, supply_chain.metrics
    else:
        env, metrics = envs.FarmEnv(**sampled_farm()), farm_metrics(ph.metrics)
        unstaged = {name: metrics[name] for name in ("grain", "clock", "least", "peak")}
    read_log, reduced = telemetry(unstaged), defaultdict(list)
    with metrana.init("run", store=path) as run, record(env, metrics, run, strict=True):
        for _ in range(2):
            values = defaultdict(list)
            play(env, lambda _, values=values: ph.metrics.logging_helper(env, metrics, values))
            for name, metric in metrics.items():
                reduced[name].append(metric.reduce(values[name], "train"))
    points = stored_points(path, "run")
    logged = [step for episode in read_log() for step in episode]
    assert len(logged) == 2 * env.num_steps
    for name in unstaged:
        assert by_metric(points, steps=True)["env-0", name] == [step["metrics"][name] for step in logged]
    for name in metrics:
        assert by_metric(points)["env-0", name] == reduced[name]


def test_a_simulation_without_strategic_agents_runs_to_its_last_step(path):
    env = ph.PhantomEnv(num_steps=4, network=ph.Network([ph.Agent("idle")]))
    metrics = {"clock": ph.metrics.SimpleEnvMetric("current_step", "sum")}
    with metrana.init("run", store=path) as run, record(env, metrics, run, strict=True):
        play(env)
    assert by_metric(stored_points(path, "run"))["env-0", "clock"] == [1 + 2 + 3 + 4]


class RandomPolicy(ph.Policy):
    def compute_action(self, observation):
        return self.action_space.sample()


class RandomTrainer(ph.Trainer):
    policy_class = RandomPolicy

    def __init__(self):
        super().__init__()
        self.reported = defaultdict(list)

    def training_step(self, env, policy_mapping, policies, policies_to_train):
        def log(step):
            self.log_rewards({agent: reward for agent, reward in step.rewards.items() if reward is not None})
            self.log_metrics(env)

        play(env, log)

    def tbx_write_scalar(self, name, value, step):
        self.reported[name].append(value)


@pytest.mark.parametrize("example", ["supply chain", "state machine"])
def test_a_custom_trainer(supply_chain, path, example, monkeypatch):
    monkeypatch.setattr(ph.Agent, "action_space", None, raising=False)  # Its Trainer reads this of every agent.
    # Phantom's Trainer calls `reduce` without the mode that its own metrics demand, so it is given twins of ours.
    if example == "supply chain":
        env_class, policies, metrics = supply_chain.SupplyChainEnv, {"shop": ["SHOP"]}, supply_chain.metrics
        twins = {name: ours.SimpleAgentMetric("SHOP", metric.agent_property) for name, metric in metrics.items()}
    else:
        env_class, policies, metrics = envs.FarmEnv, FARM_POLICIES, farm_metrics(ph.metrics)
        twins = {name: metric for name, metric in farm_metrics(ours).items() if metric.fsm_stages is None}
    with pytest.raises(TypeError, match="mode"):
        RandomTrainer().train(env_class, 1, policies, list(policies), metrics=metrics)
    trainer = RandomTrainer()
    with metrana.init("run", store=path) as run, record(env_class, metrics, run, trainer=trainer, strict=True):
        trainer.train(env_class, 3, policies, list(policies), metrics=twins)
    points = stored_points(path, "run")
    for name in twins:
        assert by_metric(points)["env-0", name] == same(trainer.reported[name])
    rows = stored_rows(path, "run")
    assert all(row.rl_step == row.episode for row in rows.values())
    for policy, (agent,) in policies.items():
        key = f"reward{{agent={agent},policy={policy}}}"
        means = [np.mean([v for k, v in points.items() if k[1:3] == (key, episode)]) for episode in range(3)]
        assert means == same(trainer.reported[f"rewards/{agent}"])
    assert stored_results(path, "run", "rewards/group") == dict(enumerate(trainer.reported["rewards/group"]))


def test_the_example(tmp_path):
    command = [sys.executable, str(REPOSITORY / "examples" / "phantom_sweep.py"), "--iterations", "1"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    rows = [line.split() for line in done.stdout.partition("params/price")[2].strip().splitlines()]
    assert [(float(row[0]), int(row[-1])) for row in rows] == [(1, 5), (2, 5), (3, 5), (4, 5)]
