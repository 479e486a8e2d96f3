"""The adapter on an environment of our own. tests/legacy/test_phantom_real.py has the real Phantom."""

import copy
import pickle
import subprocess
import sys
import warnings
from types import SimpleNamespace

import numpy as np
import pytest

import metrana
from metrana.integrations.phantom import export_rollouts, record, train
from metrana.metrics import SimpleAgentMetric, SimpleEnvMetric
from metrana.model.errors import MetranaMissingExtraError, MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from metrana.store.tables import series as series_table
from tests.support.bazaar import (
    EVALUATION,
    POLICIES,
    Bazaar,
    Season,
    Temper,
    bazaar_metrics,
    expected_points,
    play,
    played,
    without_evaluation_label,
)
from tests.support.journal import stored_points, stored_results, stored_rows

OPTIONS = {"policies": POLICIES, "info_keys": ["fee"], "strict": True}


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


@pytest.fixture
def run(path):
    with metrana.init("run", store=path) as run:
        yield run


def exactly(points):
    return pytest.approx(points, rel=1e-12)


def evaluation_points(store):
    return without_evaluation_label(stored_points(store, "run", evaluation=True))


def summaries_of(client, component, agent, **where):
    """The first episode's least, greatest and mean value."""
    names = (f"{component}/{how}(scale=EPISODE)" for how in ("min", "max", "mean"))
    frames = (client.fetch_rl_env_points("run", name, **where) for name in names)
    return [frame["value"][frame["series"].str.contains(f"agent={agent}")].iloc[0] for frame in frames]


def descriptions(store):
    with QueryClient(store) as client, client.engine.connect() as connection:
        return {row.metric: row.description for row in connection.execute(series_table.select()) if row.description}


def rl_steps_of_episodes(store):
    rows = stored_rows(store, "run")
    return {(key[0], key[2]): row.rl_step for key, row in rows.items() if key[1] == "episode_length"}


def test_a_loop_is_stored_point_for_point(store):
    env = Bazaar()
    with metrana.init("run", store=store) as run, record(env, bazaar_metrics(), run, **OPTIONS) as recording:
        play(env, 2)
        env.reset()
        env.reset()
        env.step({})  # abandoned
        recording.rl_step = 5
        play(env, 2)
    assert stored_points(store, "run") == exactly(expected_points(env, "env-0"))
    assert rl_steps_of_episodes(store) == {("env-0", 0): 0, ("env-0", 1): 0, ("env-0", 3): 5, ("env-0", 4): 5}
    assert descriptions(store) == {"cash": "The seller's till"}
    lengths = [len(episode["steps"]) for episode in played(env)]
    assert stored_results(store, "run", "total_env_steps") == {0: sum(lengths[:3]), 5: sum(lengths)}
    with QueryClient(store) as client:
        for number, episode in enumerate(played(env)):
            assert client.list_rl_env_attributes("run", "env-0", episode=number) == episode["attributes"]


def test_training_and_evaluation_share_a_class_and_end_in_any_order(path, run):
    methods = dict(vars(Bazaar))
    training, evaluation, unrecorded = Bazaar(1), Bazaar(2), Bazaar(3)
    first = record(training, bazaar_metrics(), run, **OPTIONS).__enter__()
    with record(evaluation, bazaar_metrics(), run, evaluation=True, **OPTIONS):
        for env in (training, evaluation, unrecorded):
            play(env, 2)
        first.__exit__(None, None, None)
        play(evaluation)
    assert dict(vars(Bazaar)) == methods
    assert stored_points(path, "run") == exactly(expected_points(training, "env-0"))
    assert evaluation_points(path) == exactly(expected_points(evaluation, "eval-0", EVALUATION))


def test_recording_changes_nothing_and_copies_are_free(path, run):
    env, twin = Bazaar(), Bazaar()
    with record(env, bazaar_metrics(), run, **OPTIONS):
        assert env.reset(seed=1) == twin.reset(seed=1)
        for lookahead in (copy.deepcopy(env), pickle.loads(pickle.dumps(env))):
            lookahead.step({})
        assert env.step(actions={}) == twin.step({})
    assert env.journal == twin.journal
    assert stored_points(path, "run") == expected_points(env, "env-0")


def test_an_exception_keeps_the_steps_and_restores_an_inherited_method(path, run):
    class Branch(Bazaar):
        pass

    env = Branch()
    with pytest.raises(KeyboardInterrupt), record(env, bazaar_metrics(), run, **OPTIONS):
        play(env)
        raise KeyboardInterrupt
    assert not {"step", "reset"} & vars(Branch).keys()
    run.flush()
    assert stored_points(path, "run") == exactly(expected_points(env, "env-0"))


def test_a_second_block_carries_on_from_a_reset_made_before_it(path, run):
    env = Bazaar()
    with record(env, bazaar_metrics(), run, **OPTIONS):
        play(env, 2)
    env.reset()
    with record(env, bazaar_metrics(), run, **OPTIONS):
        for _ in range(env.num_steps):
            env.step({})
    assert stored_points(path, "run") == exactly(expected_points(env, "env-0"))
    assert rl_steps_of_episodes(path) == {("env-0", 0): 0, ("env-0", 1): 0, ("env-0", 2): 1}


def test_steps_outside_an_episode_warn_once_and_are_not_stored(path, run):
    env = Bazaar()
    env.reset()
    env.step({})
    with pytest.warns(MetranaWarning, match="belongs to no episode") as caught, record(env, None, run):
        env.step({})
        play(env)
        env.step({})
    assert len(caught) == 1
    assert stored_results(path, "run", "total_env_steps") == {0: env.num_steps}
    assert stored_points(path, "run")["env-0", "episode_length", 0, None] == env.num_steps


def test_a_turn_based_agents_action_goes_with_the_observation_that_it_last_had(path, run):
    class Haggle(Bazaar):
        def step(self, actions):
            observations, *rest = super().step(actions)
            return dict.fromkeys(observations, self.current_step), *rest

    env, turns = Haggle(), ["buyer", "seller"]
    with record(env, None, run, record=["observation", "action"], terms="fee", strict=True):
        env.reset()
        for step in range(env.num_steps):
            env.step(actions={turns[step % 2]: [10.0 + step, 0.5]})
    run.close()
    with QueryClient(path) as client:
        episode = client.fetch_episode("run", "env-0", 0)
        summaries = {
            agent: [summaries_of(client, name, agent) for name in ("observation", "action[0]")] for agent in turns
        }
    for first, agent in enumerate(turns):
        steps = range(first, env.num_steps, 2)
        seen = np.array([min(steps), max(steps), np.mean(steps)])
        np.testing.assert_allclose(summaries[agent], [seen, 10 + seen])
        assert episode.traces[f"observation{{agent={agent}}}"].tolist() == list(steps)
        assert episode.traces[f"action{{agent={agent}}}"].tolist() == [[10 + step, 0.5] for step in steps]
        key = f"info/fee{{agent={agent},policy={POLICIES[agent]}}}"
        fees = [step[key] for step in env.journal[0]["steps"] if key in step]
        assert episode.traces[f"terms/fee{{agent={agent}}}"].tolist() == fees
        assert episode.results[f"terms/fee{{agent={agent}}}"] == sum(fees)
    assert episode.final == {f"observation{{agent={turns[env.num_steps % 2]}}}": env.num_steps}


def test_a_class_that_cannot_be_listened_to_is_refused(run):
    class Frozen(type):
        def __setattr__(cls, name, value):
            raise TypeError("immutable type")

    with (
        pytest.raises(MetranaValidationError, match="empty subclass"),
        record(Frozen("Fixed", (Bazaar,), {}), None, run),
    ):
        pass


def test_steps_per_rl_step(path, run):
    env = Bazaar()
    with record(env, None, run, steps_per_rl_step=2):
        play(env, 3)
    rows = stored_rows(path, "run")
    rewards = sorted((row.episode, row.env_step, row.rl_step) for key, row in rows.items() if key[3] is not None)
    assert [rl_step for *_, rl_step in rewards] == [i // 2 for i in range(sum(len(e["steps"]) for e in env.journal))]


def test_two_blocks_with_one_prefix_never_mix_their_steps(path, run):
    first, second = Bazaar(1), Bazaar(2)
    with (
        pytest.warns(MetranaWarning) as caught,
        record(first, None, run),
        record(second, bazaar_metrics(), run, **OPTIONS),
    ):
        play(first)
        play(second)
    assert "its own env_prefix" in str(caught[0].message)
    assert stored_points(path, "run") == exactly(expected_points(second, "env-0"))


class Trainer:
    """Has the methods that Phantom gives a trainer, and makes its own environments."""

    def train(self, env_class, iterations):
        env_class().reset()
        self.setup_policy_specs_and_mapping()
        self.envs = [env_class(seed) for seed in (1, 2)]
        for iteration in range(iterations):
            for env in self.envs:
                play(env)
            self.tbx_write_values(iteration)
            self.tbx_write_scalar("late", value=-iteration, step=iteration)

    def setup_policy_specs_and_mapping(self):
        return POLICIES, {}

    def tbx_write_values(self, step):
        self.tbx_write_scalar("loss", 10 + step, step)

    def tbx_write_scalar(self, name, value, step):
        pass


def test_a_trainer_gives_the_environments_rl_steps_policies_and_results(path, run):
    trainer = Trainer()
    with record(Bazaar, bazaar_metrics(), run, trainer=trainer, info_keys=["fee"], strict=True):
        trainer.train(Bazaar, 2)
    expected = expected_points(trainer.envs[0], "env-0") | expected_points(trainer.envs[1], "env-1")
    assert stored_points(path, "run") == exactly(expected)
    assert rl_steps_of_episodes(path) == {(f"env-{slot}", i): i for slot in (0, 1) for i in (0, 1)}
    assert stored_results(path, "run", "loss") == {0: 10, 1: 11}
    assert stored_results(path, "run", "late") == {0: 0, 1: -1}


def test_short_lived_instances_are_each_an_environment(path, run):
    with record(Bazaar, None, run, strict=True):
        for _ in range(3):
            play(Bazaar())
    assert rl_steps_of_episodes(path).keys() == {("env-0", 0), ("env-1", 0), ("env-2", 0)}


def test_a_block_that_saw_nothing_says_so(run):
    class Branch(Bazaar):
        pass

    with pytest.warns(MetranaWarning, match="exactly the class Bazaar"), record(Bazaar, None, run):
        play(Branch())


@pytest.mark.parametrize("choice", [False, True, "episodes"])
def test_printing(run, capsys, choice):
    env = Bazaar()
    with record(env, {"clock": SimpleEnvMetric("current_step", "sum")}, run, print_metrics=choice):
        play(env)
    lines, steps = capsys.readouterr().out.splitlines(), env.num_steps
    assert len(lines) == {False: 0, True: steps + 1, "episodes": 1}[choice]
    if choice:
        assert lines[-1].startswith("env-0 episode 0: episode_reward{agent=seller}=")
        assert lines[-1].endswith(f"  clock={steps * (steps + 1) // 2}")
    if choice is True:
        reward = env.journal[0]["steps"][1]["reward{agent=buyer,policy=bids}"]
        assert lines[1] == f"env-0 episode 0 step 1: reward{{agent=buyer}}={reward:g}  clock=2"


FAULTY = {
    "property": (SimpleAgentMetric("seller", "till.csh"), "Did you mean 'cash'"),
    "agent": (SimpleAgentMetric("seler", "till.cash"), "Did you mean 'seller'"),
    "raises": (lambda env: 1 / 0, "ZeroDivisionError"),
    "text": (SimpleEnvMetric("current_stage"), "not numeric"),
}


def test_each_faulty_metric_warns_once_and_the_rest_is_stored(path, run):
    env = Bazaar()
    metrics = bazaar_metrics() | {name: metric for name, (metric, _) in FAULTY.items()}
    with pytest.warns(MetranaWarning) as caught, record(env, metrics, run, **OPTIONS | {"strict": False}):
        play(env, 3)
    for warning, (name, (_, cause)) in zip(caught, FAULTY.items(), strict=True):
        assert f"metric {name!r}" in str(warning.message)
        assert cause in str(warning.message)
    assert stored_points(path, "run") == exactly(expected_points(env, "env-0"))


@pytest.mark.parametrize("name", FAULTY)
def test_a_faulty_metric_raises_under_strict(run, name):
    with pytest.raises(MetranaValidationError, match=name), record(Bazaar, {name: FAULTY[name][0]}, run, strict=True):
        play(Bazaar())


def test_a_single_agent_environment_is_sent_to_the_gymnasium_wrapper(run):
    class Single(Bazaar):
        def step(self, action):
            return 0, 1.0, False, False, {}

    with pytest.raises(MetranaValidationError, match="gymnasium"), record(Single, None, run, strict=True):
        play(Single())


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda run: record("Bazaar", None, run), "env must"),
        (lambda run: record(Bazaar, run, None), "metrics must"),
        (lambda run: record(Bazaar, None, "run"), "run must"),
        (lambda run: record(Bazaar, None, run, trainer=Trainer), "trainer must"),
        (lambda run: record(Bazaar, None, run, trainer=Trainer(), steps_per_rl_step=2), "not both"),
        (lambda run: record(Bazaar, None, run, policies={"bids": ["buyer"]}), "policies must"),
        (lambda run: record(Bazaar, None, run, print_metrics="steps"), "print_metrics must"),
        (lambda run: export_rollouts(3, run), "rollouts must"),
        (lambda run: export_rollouts([{}], run), "Item 0 of rollouts"),
        (lambda run: export_rollouts([], run, rl_step=-1), "rl_step must"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with metrana.init(disabled=True) as run, pytest.raises(MetranaValidationError, match=message):
        call(run)


def test_a_disabled_run_touches_nothing():
    step = Bazaar.step
    with warnings.catch_warnings(), metrana.init(disabled=True) as run:
        warnings.simplefilter("error")
        with record(Bazaar, {"raises": lambda env: 1 / 0}, run) as recording:
            recording.rl_step = 3
            assert Bazaar.step is step
        assert export_rollouts([rollout(0)], run) == []


def rollout(rollout_id, *, params=None, metrics=None, rewards=(1.0, None, 2.0), ends_at=None, **env_config):
    steps = [
        SimpleNamespace(
            observations={"seller": [i, -i]},
            actions={"seller": 10 + i},
            rewards={"seller": reward},
            infos={"seller": {"fee": i}},
            terminations={"__all__": ends_at is not None and i >= ends_at},
            truncations={"__all__": i == len(rewards) - 1},
        )
        for i, reward in enumerate(rewards)
    ]
    fields = {"env_config": env_config, "rollout_params": params or {}, "steps": steps, "metrics": metrics or {}}
    return SimpleNamespace(rollout_id=rollout_id, repeat_id=rollout_id % 2, **fields)


def points_of(store, env_id):
    return {(key, step): value for (env, key, _, step), value in evaluation_points(store).items() if env == env_id}


def test_a_rollout_is_an_evaluation_environment(store):
    values = {"price": np.array([4.0, None, 6.0]), "cash": np.float32(7.5), "quote": {"low": 1}, "never": None}
    config = {"env_supertype": Season(0.25), "agent_supertypes": {"seller": Temper(2)}, "stalls": 3}
    one = rollout(4, params={"tax": np.float64(0.25)}, metrics=values, **config)
    with metrana.init("run", store=store) as run:
        assert export_rollouts(iter([one]), run, 9, metrics=bazaar_metrics(), **OPTIONS) == ["rollout-4"]
    seller = "{agent=seller,policy=asks}"
    assert points_of(store, "rollout-4") == {
        (f"reward{seller}", 0): 1,
        (f"reward{seller}", 2): 2,
        **{(f"info/fee{seller}", i): i for i in range(3)},
        (f"episode_reward{seller}", None): 3,
        ("episode_length", None): 3,
        ("episode_truncated", None): 1,
        ("price", 0): 4,
        ("price", 2): 6,
        ("cash{agent=seller}", None): 7.5,
        ("quote/low", None): 1,
    }
    assert {row.rl_step for row in stored_rows(store, "run", evaluation=True).values()} == {9}
    assert stored_points(store, "run") == {}
    assert descriptions(store) == {"cash": "The seller's till"}
    with QueryClient(store) as client:
        assert client.list_rl_env_attributes("run", "rollout-4") == {
            "rollout_id": 4,
            "repeat_id": 0,
            "params/tax": 0.25,
            "env_type/tax": 0.25,
            "agent_type/seller/greed": 2,
            "env_config/stalls": 3,
        }


def test_a_rollouts_traces_and_summaries(path, run):
    export_rollouts([rollout(0), rollout(1)], run, record=["observation", "action"], terms=["fee"], strict=True)
    run.close()
    with QueryClient(path) as client:
        traces = client.fetch_episode("run", "rollout-1", 0).traces
        assert summaries_of(client, "observation[1]", "seller", evaluation=True) == [-2, 0, -1]
        assert summaries_of(client, "action", "seller", evaluation=True) == [10, 12, 11]
    assert {name.partition("{")[0]: array.tolist() for name, array in traces.items()} == {
        "observation": [[0, 0], [1, -1], [2, -2]],
        "action": [10, 11, 12],
        "terms/fee": [0, 1, 2],
    }


def test_a_sweep_is_one_group_by(path, run):
    rollouts = [rollout(i, params={"tax": i // 2}, rewards=[i, 10]) for i in range(4)]
    export_rollouts(rollouts, run)
    with QueryClient(path) as client:
        series = 'episode_reward(scale=EPISODE, filter=(evaluation="true")):sum'
        table = client.aggregate_rl_episodes("run", series, group_by="params/tax")
    assert table["avg"].to_dict() == {0: 10.5, 1: 12.5}


def test_a_later_export_shares_nothing_with_an_earlier_one(path, run):
    assert export_rollouts(rollout(0, params={"tax": 1}), run, rl_step=5) == ["rollout-0"]
    assert export_rollouts([rollout(0, params={"greed": 2}), rollout(0)], run, 2) == ["rollout-0.2", "rollout-0.3"]
    with QueryClient(path) as client:
        assert client.list_rl_env_attributes("run", "rollout-0.2").keys() == {"rollout_id", "repeat_id", "params/greed"}


def test_steps_after_a_termination_are_left_out(path, run):
    export_rollouts(rollout(0, rewards=[1, 2, 2], ends_at=1, metrics={"price": [4, 5, 5]}), run)
    points = points_of(path, "rollout-0")
    assert [points[key, None] for key in ("episode_reward{agent=seller}", "episode_length")] == [3, 2]
    assert points["episode_truncated", None] == 0
    assert [step for key, step in points if key == "price"] == [0, 1]


def test_given_metrics_tell_a_reduced_array_from_steps(path, run):
    metrics = {"stalls": SimpleEnvMetric("stalls", eval_reduce_action="last")}
    export_rollouts(rollout(0, metrics={"stalls": np.array([4, 5, 6])}), run, metrics=metrics)
    stalls = {key: value for key, value in points_of(path, "rollout-0").items() if key[0].startswith("stalls")}
    assert stalls == {("stalls/0", None): 4, ("stalls/1", None): 5, ("stalls/2", None): 6}


def test_step_every_keeps_the_steps_of_some_rollouts(path, run):
    export_rollouts([rollout(i, metrics={"price": [4, 5, 6], "cash": 1}) for i in range(3)], run, step_every=2)
    points = evaluation_points(path)
    assert {key[0] for key in points if key[3] is not None} == {"rollout-0", "rollout-2"}
    assert len([key for key in points if key[1] == "cash"]) == 3


def test_a_rollouts_faulty_metrics_warn_once_each(path, run):
    values = {"stage": ["bid", "ask", "bid"], "reward": [1, 1, 1], "cash": 2}
    with pytest.warns(MetranaWarning) as caught:
        export_rollouts([rollout(i, metrics=values) for i in range(2)], run)
    assert ["'stage'" in str(caught[0].message), "'reward'" in str(caught[1].message), len(caught)] == [True, True, 2]
    points = points_of(path, "rollout-1")
    assert (points["cash", None], ("reward", 0) in points) == (2, False)


def test_a_spent_generator_is_pointed_out(run):
    with pytest.warns(MetranaWarning, match="only once"):
        assert export_rollouts(iter([]), run) == []


def test_train_says_where_phantom_is_to_be_had(monkeypatch):
    for name in ("phantom", "phantom.utils.rllib"):
        monkeypatch.setitem(sys.modules, name, None)
    with metrana.init(disabled=True) as run, pytest.raises(MetranaMissingExtraError, match="not on PyPI"):
        train("PPO", run=run)


def test_the_adapter_imports_no_framework():
    code = "import sys, metrana.integrations.phantom; print({'phantom', 'ray', 'gymnasium'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
