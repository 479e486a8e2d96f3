"""RLlib's real trainers against the script, on both API stacks. The legacy environment runs these too."""

import itertools
import threading

import pytest
import ray
from gymnasium import spaces
from ray.rllib.env.multi_agent_env import MultiAgentEnv

from metrana import MetranaWarning
from metrana.rllib.groups import RunnerGroup
from metrana.rllib.vector_shortcut import VectorShortcut
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series, stored_events
from tests.conformance.gymnasium_envs import NUMBERS, STRUCTURES, ScriptedEnv
from tests.conformance.script import AGENTS, ScriptedTeam, expected, options
from tests.rllib.configs import IS_OLDEST_RAY, built, recording, save, tiny, with_evaluation

pytestmark = pytest.mark.training

POLICIES = {"red": "attack", "green": "defend", "blue": "defend"}
UNTRACED = options(record=None, terms=None)
_made = itertools.count()  # RLlib does not tell an environment its slot on every stack, and any slot will do


@pytest.fixture(params=[False, True], ids=["current-stack", "old-stack"])
def old_stack(request, ray_session):
    return request.param


class Solo(ScriptedEnv):
    def __init__(self, config):
        super().__init__(next(_made) % 5, STRUCTURES[config.get("structure", "array")])


class Team(ScriptedTeam, MultiAgentEnv):
    def __init__(self, config):
        self.observation_space = spaces.Dict(dict.fromkeys(AGENTS, NUMBERS))
        self.action_space = spaces.Dict(dict.fromkeys(AGENTS, spaces.Discrete(3)))
        self.observation_spaces, self.action_spaces = dict(self.observation_space), dict(self.action_space)
        self.possible_agents, self._agent_ids = list(AGENTS), set(AGENTS)
        self._obs_space_in_preferred_format = self._action_space_in_preferred_format = True  # for Ray 2.7
        MultiAgentEnv.__init__(self)
        ScriptedTeam.__init__(self, next(_made) % 5)

    def step(self, actions):
        observations, rewards, terminations, truncations, infos = super().step(actions)
        terminations["__all__"], truncations["__all__"] = terminations["red"], truncations["red"]
        return observations, rewards, terminations, truncations, infos


def environments(runner):
    if getattr(runner, "async_env", None) is not None:
        return [getattr(env, "unwrapped", env) for env in runner.async_env.get_sub_environments()]
    return [] if runner.env is None else [env.unwrapped for env in runner.env.unwrapped.envs]


def on_runners(algorithm, function, evaluation=False):
    """What `function` returns for each environment, by its id."""

    def on_runner(runner):
        name = f"{'eval' if evaluation else 'worker'}-{runner.worker_index or 0}"
        return {f"{name}/env-{slot}": function(env) for slot, env in enumerate(environments(runner))}

    group = RunnerGroup.of(algorithm, evaluation=evaluation)
    results = ray.get(group.send(on_runner)) or [on_runner(group.local)] if group else []
    return {env_id: value for result in results for env_id, value in result.items()}


def train_scripted(algorithm, iterations, old_stack):
    """The old stack has always sent one action whose result it asks for only in the next iteration."""
    for _ in range(iterations):

        def begin(env, rl_step=algorithm.iteration + 1):
            env.rl_step = rl_step
            if old_stack and env.history and env.history[-1].rl_steps:
                env.history[-1].rl_steps[-1] = rl_step

        for evaluation in (False, True):
            on_runners(algorithm, begin, evaluation)
        algorithm.train()


def histories(algorithm, old_stack, evaluation=False):
    played = on_runners(algorithm, lambda env: env.history, evaluation)
    for history in played.values() if old_stack else ():
        del history[-1].rl_steps[-1], history[-1].actions[-1]
    return played


def flattening(config, old_stack):
    """The old stack flattens nested observations by itself."""
    if old_stack:
        return config
    from ray.rllib.connectors.env_to_module import FlattenObservations

    return config.env_runners(env_to_module_connector=lambda *_, **__: FlattenObservations())


def test_nested_observations_time_limits_and_evaluation(tmp_path, old_stack):
    store = str(tmp_path / "metrana.db")
    config = tiny(recording(store, **options()), old_stack=old_stack, slots=1, env=Solo)
    config = flattening(config.environment(env_config={"structure": "nested"}), old_stack)
    with built(with_evaluation(config, evaluation_interval=2, evaluation_duration=3)) as algorithm:
        train_scripted(algorithm, 2, old_stack)
        training, evaluation = histories(algorithm, old_stack), histories(algorithm, old_stack, evaluation=True)
    structure = STRUCTURES["nested"][1]
    assert_stored(store, expected(training, options(), structure=structure))
    assert_stored(store, expected(evaluation, options(), structure=structure), evaluation=True)
    assert_total_env_steps(store, training)


@pytest.mark.skipif(IS_OLDEST_RAY, reason="its only stack has no vector")
@pytest.mark.parametrize("given", [{}, {"summaries": False, "step_every": 2}], ids=["bare", "thinned"])
def test_steps_in_which_no_episode_ends_take_the_shortcut(tmp_path, ray_session, monkeypatch, given):
    store, take, taken = str(tmp_path / "metrana.db"), VectorShortcut.take, []
    monkeypatch.setattr(VectorShortcut, "take", lambda *arguments: taken.append(take(*arguments)) or taken[-1])
    with built(tiny(recording(store, strict=True, **given), old_stack=False, env=Solo)) as algorithm:
        train_scripted(algorithm, 2, False)
        played = histories(algorithm, False)
    assert_stored(store, expected(played, given))
    assert_total_env_steps(store, played)
    assert taken.count(True) > 10 and False in taken


def test_agents_that_join_and_die(tmp_path, old_stack):
    store = str(tmp_path / "metrana.db")
    config = tiny(recording(store, **options()), old_stack=old_stack, env=Team)
    config.multi_agent(policies=set(POLICIES.values()), policy_mapping_fn=lambda agent, *_, **__: POLICIES[agent])
    with built(config) as algorithm:
        train_scripted(algorithm, 2, old_stack)
        played = histories(algorithm, old_stack)
    assert_stored(store, expected(played, options(), policies=POLICIES))
    assert_total_env_steps(store, played)


class Untidy(Solo):
    def step(self, action):
        *result, info = super().step(action)
        return *result, {**info, "ragged": [[1], [1, 2]]}


def test_thinned_steps_and_what_cannot_be_read_costs_only_itself(tmp_path, old_stack):
    store = str(tmp_path / "metrana.db")
    given = options(strict=False, step_every=2, info_keys={"energy": "sum", "ragged": "sum"})
    given["metrics"] |= {"lock": lambda env: threading.Lock(), "raises": lambda env: env.heigth}
    config = tiny(recording(store, **given), old_stack=old_stack, env=Untidy)
    with pytest.warns(MetranaWarning) as caught, built(config) as algorithm:
        train_scripted(algorithm, 2, old_stack)
        played = histories(algorithm, old_stack)
    named = [str(warning.message).split("'")[1] for warning in caught if warning.category is MetranaWarning]
    assert sorted(named) == ["lock", "ragged", "raises"]
    assert_stored(store, expected(played, options(step_every=2)))


@pytest.mark.parametrize("checkpoint", [1, 0], ids=["from a checkpoint", "from the start"])
def test_a_resumed_run_holds_one_history(tmp_path, old_stack, checkpoint):
    store = str(tmp_path / "metrana.db")
    config = tiny(recording(store, resume_strategy="allow", **UNTRACED), old_stack=old_stack, env=Solo)
    with built(config) as algorithm:
        train_scripted(algorithm, 1, old_stack)
        saved = save(algorithm, tmp_path / "checkpoint")
        train_scripted(algorithm, 1, old_stack)
        first = histories(algorithm, old_stack)
        algorithm.training_step = lambda: 1 / 0
        with pytest.raises(ZeroDivisionError):
            algorithm.train()
    with built(config, saved if checkpoint else None) as algorithm:
        train_scripted(algorithm, 1, old_stack)
        joined = script.resumed(first, checkpoint, histories(algorithm, old_stack))
    assert_stored(store, expected(joined, UNTRACED))
    assert_total_env_steps(store, joined)
    assert list(run_series(store, "total_env_steps", run="run.rewound-1")) == list(range(checkpoint + 1, 3))
    events = [event for event in stored_events(store) if event[1] != "config"]
    assert (
        events
        == [(1, "checkpoint", saved)] * checkpoint + [(checkpoint, "rewind", "")] + [(1, "resume", "")] * checkpoint
    )


def test_the_state_of_a_filter(tmp_path, old_stack):
    store = str(tmp_path / "metrana.db")
    config = tiny(recording(store, strict=True), old_stack=old_stack, env=Solo)
    if old_stack:
        config.observation_filter = "MeanStdFilter"
    else:
        from ray.rllib.connectors.env_to_module import MeanStdFilter

        config.env_runners(env_to_module_connector=lambda *_, **__: MeanStdFilter())
    with built(config) as algorithm:
        train_scripted(algorithm, 2, old_stack)
        played = histories(algorithm, old_stack)
    assert_stored(store, expected(played, {}))
    counts, steps = run_series(store, "normaliser/count"), run_series(store, "total_env_steps")
    assert steps[1] <= counts[1] < counts[2] and counts[2] >= steps[2]


def test_two_remote_runners(new_store, ray_session):
    """They are slow to start, so each environment tests only its own default stack."""
    store = new_store()
    config = tiny(recording(store, **options()), old_stack=IS_OLDEST_RAY, runners=2, env=Solo)
    with built(config) as algorithm:
        train_scripted(algorithm, 2, IS_OLDEST_RAY)
        played = histories(algorithm, IS_OLDEST_RAY)
    assert set(played) == {f"worker-{runner}/env-{slot}" for runner in (1, 2) for slot in range(2)}
    assert_stored(store, expected(played, options()))
    assert_total_env_steps(store, played)
