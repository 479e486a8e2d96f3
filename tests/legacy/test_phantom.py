"""The callbacks that `train` adds, on the RLlib that Phantom pins and an environment of our own."""

import gymnasium
import pytest

import metrana
from metrana.integrations.phantom._training import recording_callbacks
from metrana.model.errors import MetranaWarning
from metrana.query import QueryClient
from metrana.recording import RecordingOptions
from tests.support.bazaar import POLICIES, Bazaar, bazaar_metrics, expected_points, played
from tests.support.journal import stored_points
from tests.support.ray_session import ray_session  # noqa: F401

pytestmark = [pytest.mark.legacy, pytest.mark.training]


@pytest.mark.usefixtures("ray_session")
def test_metrics_and_supertypes_outlive_faulty_attributes(tmp_path):
    from ray.rllib.algorithms.ppo import PPOConfig
    from ray.rllib.env import MultiAgentEnv

    class RLlibBazaar(Bazaar, MultiAgentEnv):
        observation_space = action_space = gymnasium.spaces.Discrete(2)

        def __init__(self, config):
            Bazaar.__init__(self, config.vector_index)
            self._agent_ids = set(POLICIES)
            MultiAgentEnv.__init__(self)

    path = str(tmp_path / "metrana.db")
    options = RecordingOptions(
        metrics=bazaar_metrics(), info_keys=["fee"], env_attributes=lambda env, info: env.weather
    )
    with metrana.init("run", store=path) as run, pytest.warns(MetranaWarning, match="env_attributes.*weather"):
        algorithm = (
            PPOConfig()
            .environment(RLlibBazaar, disable_env_checking=True)
            .rollouts(num_rollout_workers=0, num_envs_per_worker=2)
            .training(train_batch_size=40, sgd_minibatch_size=10, num_sgd_iter=1, model={"fcnet_hiddens": [4]})
            .training(_enable_learner_api=False)
            .rl_module(_enable_rl_module_api=False)
            .multi_agent(policies=set(POLICIES.values()), policy_mapping_fn=lambda agent, *_, **__: POLICIES[agent])
            .callbacks(recording_callbacks(run, options))
            .build()
        )
        algorithm.train()
        envs = {
            f"worker-0/env-{i}": env for i, env in enumerate(algorithm.workers.local_worker().foreach_env(lambda e: e))
        }
        algorithm.stop()
    for env in envs.values():  # RLlib has sent one more action, whose result belongs to the next iteration.
        env.journal[-1]["steps"].pop()
        env.journal[-1]["truncated"] = None
        assert sum(len(episode["steps"]) for episode in env.journal) == 20
    expected = {key: value for env_id, env in envs.items() for key, value in expected_points(env, env_id).items()}
    assert len(expected) > 200
    assert stored_points(path, "run") == pytest.approx(expected, rel=1e-12)
    with QueryClient(path) as client:
        for env_id, env in envs.items():
            for number, episode in enumerate(played(env)):
                assert client.list_rl_env_attributes("run", env_id, episode=number) == episode["attributes"]
