"""TorchRL's hook against the script, in each layout that a batch can have."""

import pickle
from functools import partial

import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from metrana.metrics import SimpleEnvMetric
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series
from tests.conformance.script import expected
from tests.support.in_process import assert_docstrings_run, run_example

pytestmark = pytest.mark.training

SIZE, STEPS, BATCHES = 3, 4, 5


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global MetranaCollectorHook, MultiStep, ScriptedEnv, Team, collectors, envs, policy, torch
    import torch
    from torchrl import collectors, envs
    from torchrl.data.postprocs import MultiStep

    from metrana.integrations.torchrl import MetranaCollectorHook
    from tests.conformance.torchrl_envs import ScriptedEnv, Team, policy


def options(**changes):
    functions = {
        "metrics": {"height": lambda batch: batch["next", "height"]},
        "env_attributes": lambda batch: {"level": batch["level"].long()},
    }
    return script.options(**functions | changes)


def batched(size=SIZE):
    return envs.SerialEnv(size, [partial(ScriptedEnv, slot) for slot in range(size)])


def collector(env, batches=BATCHES, **settings):
    frames = STEPS * env.batch_size.numel()
    return collectors.Collector(env, policy(), frames_per_batch=frames, total_frames=batches * frames, **settings)


def history(slot, rl_steps=range(BATCHES), steps=STEPS, resets=False):
    """That of an environment which took `steps` steps at each of these RL steps."""
    env = script.Scripted(slot)
    for env.rl_step in rl_steps:
        for step in range(steps):
            if not env.history or env.history[-1].ended or (resets and step == 0):
                env.reset()
            env.step(np.float32([env.steps]))
    return env.history


def histories(size=SIZE, prefix="env", **arguments):
    return {f"{prefix}-{slot}": history(slot, **arguments) for slot in range(size)}


def record(store, batches, given, **arguments):
    with metrana.init("run", store=store) as run:
        hook = MetranaCollectorHook(run, **given, **arguments)
        for batch in batches:
            hook(batch)


def workers(count=SIZE, **settings):
    """Collectors that draw their trajectory ids from one pool, as the workers of one collector do."""
    pool = collectors.utils._TrajectoryPool()
    return [collector(ScriptedEnv(slot), traj_pool=pool, **settings) for slot in range(count)]


@pytest.mark.parametrize(
    "layout",
    ["rows", "single", "reset_at_each_iter", "split_trajs", "set_truncated", "multi_step", "step_every", "split+reset"],
)
def test_a_collector(store, layout):
    settings = {name: layout == name for name in ("reset_at_each_iter", "split_trajs", "set_truncated")}
    settings |= {"reset_at_each_iter": True, "split_trajs": True} if layout == "split+reset" else {}
    settings |= {"postproc": MultiStep(0.9, 3)} if layout == "multi_step" else {}
    given = options(step_every=2 if layout == "step_every" else None)
    if layout == "multi_step":  # a function of the batch sees what `MultiStep` has made of it
        del given["metrics"]
    with metrana.init("run", store=store) as run:
        env = ScriptedEnv() if layout == "single" else batched()
        list(collector(env, post_collect_hook=MetranaCollectorHook(run, **given), **settings))
    played = histories(1 if layout == "single" else SIZE, resets=settings["reset_at_each_iter"])
    episodes = expected(played, given)
    if layout == "set_truncated":  # with no further batch, a true time limit at the very end looks like the false ones
        for env_id, plays in played.items():
            last = episodes[env_id, len(plays) - 1]
            if last.results.get("episode_truncated"):
                last.results, last.final, last.summaries = {}, {}, {}
    assert_stored(store, episodes)
    assert_total_env_steps(store, played)


@pytest.mark.parametrize("layout", ["end_to_end", "time_first", "two_axes"])
def test_workers_whose_batches_are_joined(store, layout):
    def joined(batches):
        if layout == "end_to_end":
            return torch.cat(batches, -1)
        stacked = torch.stack([batch.rename(None) for batch in batches])
        return stacked.permute(1, 0).refine_names("time", None) if layout == "time_first" else stacked.unsqueeze(0)

    record(store, map(joined, zip(*workers(), strict=True)), options())
    assert_stored(store, expected(histories(), options()))


def test_worker_processes_whose_trajectories_are_split_and_renumbered(store):
    makers, frames = [partial(ScriptedEnv, slot) for slot in range(2)], 2 * STEPS
    batches = collectors.MultiSyncCollector(
        makers, policy(), frames_per_batch=frames, total_frames=BATCHES * frames, split_trajs=True
    )
    try:
        record(store, batches, options())
    finally:
        batches.shutdown()
    assert stored_returns(store) == returns(histories(2))  # the first batch does not show where worker 0 stops


def test_workers_that_were_stopped_early(store):
    """`preemptive_threshold` pads with the trajectory id -1."""

    def padded(batches):
        stacked = torch.stack([torch.cat([batch, batch[:2]]) for batch in batches])
        stacked["collector", "traj_ids"][:, STEPS:] = -1
        return stacked.set(("collector", "mask"), stacked["collector", "traj_ids"] != -1)

    record(store, map(padded, zip(*workers(), strict=True)), options())
    assert_stored(store, expected(histories(), options()))


def in_turns(count):
    return [batch for turn in zip(*workers(count), strict=True) for batch in turn]


def stored_returns(store):
    with metrana.query.QueryClient(store) as client:
        return sorted(client.fetch_rl_env_points("run", "episode_reward", evaluation=False)["value"])


def returns(played):
    results = (episode.results for episode in expected(played, {}).values())
    return sorted(result["episode_reward"] for result in results if result)


def test_workers_that_take_turns(store):
    """Which worker begins a new trajectory is not in the batch, so the ids are not compared."""
    record(store, in_turns(SIZE), options(), asynchronous=True)
    assert stored_returns(store) == returns(histories())


def test_workers_that_take_turns_unannounced_cost_episodes_but_give_no_wrong_one(store):
    with pytest.warns(MetranaWarning, match="asynchronous=True"):
        record(store, in_turns(SIZE), options())
    stored, true = stored_returns(store), returns(histories())
    assert set(stored) < set(true) and len(stored) >= len(true) - SIZE


def test_steps_that_name_their_environment(store):
    makers = [partial(ScriptedEnv, slot) for slot in range(SIZE)]
    source = collectors.AsyncBatchedCollector(makers, policy=policy(), frames_per_batch=12, total_frames=36)
    try:
        batches = list(source)
    finally:
        source.shutdown()
    record(store, batches, options())
    played = {}
    for slot in range(SIZE):
        rl_steps = [at for at, batch in enumerate(batches) for seen in batch["observation"] if seen[0] == slot]
        played[f"env-{slot}"] = history(slot, rl_steps, steps=1)
    assert_stored(store, expected(played, options()))


def test_evaluation_leaves_out_the_padding_after_an_early_end(store):
    with metrana.init("run", store=store) as run:
        list(collector(batched(), post_collect_hook=MetranaCollectorHook(run, **options())))
        batch = batched().rollout(9, policy(), break_when_any_done=False, break_when_all_done=True)
        MetranaCollectorHook(run, **options(evaluation=True))(batch, after_reset=True)
    assert len({script.length(slot, 0) for slot in range(SIZE)}) == SIZE
    played = {f"eval-{slot}": history(slot, [BATCHES - 1], script.length(slot, 0)) for slot in range(SIZE)}
    assert_stored(store, expected(played, options()), evaluation=True)
    assert_total_env_steps(store, histories())


def test_the_collectors_environment_gives_the_bounds_and_the_normaliser(store):
    from torchrl.data import Bounded

    base = ScriptedEnv()
    base.action_spec = Bounded(0, 3, (1,))
    env = base.append_transform(normaliser := envs.VecNormV2(["height"], decay=1.0))
    with metrana.init("run", store=store) as run:
        list(collector(env, post_collect_hook=MetranaCollectorHook(run, strict=True)))
    assert_stored(store, expected(histories(1), {}, bounds={"action": (0, 3)}))
    assert run_series(store, "height/normaliser/mean")[BATCHES - 1] == pytest.approx(normaliser.loc["height"].item())
    counts = run_series(store, "height/normaliser/count")
    assert min(np.diff([0, *counts.values()])) >= STEPS and len(counts) == BATCHES


def test_equal_episodes_of_one_step_are_no_padding(store):
    batch = ScriptedEnv(1).rollout(1, policy())
    with metrana.init("run", store=store) as run:
        MetranaCollectorHook(run, strict=True)(torch.cat([batch] * 3), after_reset=True)
    assert stored_returns(store) == [script.reward(1, 0, 0)] * 3


@pytest.mark.parametrize("resets", [False, True])
def test_agents_that_die(store, resets):
    teams, given = [Team(slot) for slot in range(2)], {"record": ["observation"], "keep": "all", "strict": True}
    wrap = partial(envs.PettingZooWrapper, use_mask=True, done_on_any=False, group_map={"team": ["red", "green"]})
    env = envs.SerialEnv(2, [partial(wrap, team) for team in teams])
    source = collectors.Collector(env, frames_per_batch=6, total_frames=48, reset_at_each_iter=resets)
    record(store, source, given)
    episodes = expected({f"env-{team.slot}": team.history for team in teams}, given, successes=False)
    for episode in episodes.values():
        for part in ("steps", "results", "traces", "final", "summaries"):
            named = getattr(episode, part).items()
            setattr(episode, part, {as_in_group(name): value for name, value in named})
    assert_stored(store, episodes)


def test_agents_that_take_turns_are_paid_on_each_others_moves(store):
    from pettingzoo.classic.tictactoe import tictactoe

    env, moves = envs.PettingZooWrapper(tictactoe.env(), use_mask=True, categorical_actions=True), iter([0, 3, 1, 4, 2])

    def play(batch):
        return batch.update(dict.fromkeys([(name, "action") for name in env.group_map], torch.tensor([next(moves)])))

    with metrana.init("run", store=store) as run:
        MetranaCollectorHook(run, strict=True)(env.rollout(9, play, trust_policy=True), after_reset=True)
    with metrana.query.QueryClient(store) as client:
        episode = client.fetch_episode("run", "env-0", 0)
    winner, loser = (f"reward{{agent=player_{at}_0,policy=player_{at}}}" for at in (1, 2))
    assert episode.results == {
        f"episode_{winner}": 1,
        f"episode_{loser}": -1,
        "episode_length": 5,
        "episode_truncated": 0,
    }
    assert episode.steps[loser].dropna().to_dict() == {1: 0, 3: 0, 4: -1}


def test_a_nested_observation_with_a_text_part(store):
    def structure(array):
        return {"where": array[..., :2], "when": {"step": array[..., 2:]}}

    def nested(collected):
        batch = collected.clone()
        for place in (batch, batch["next"]):
            place["observation"] = structure(place.pop("observation"))
            place["observation", "mission"] = "reach the goal"
        return batch

    record(store, collector(batched(), postproc=nested), options())
    assert_stored(store, expected(histories(), options(), structure=structure))


def as_in_group(name):
    return name.replace("red", "team_0,policy=team").replace("green", "team_1,policy=team")


@pytest.mark.parametrize("rewind", [None, 1, -1])
def test_a_resume_and_a_restart(store, rewind):
    kept = 4 if rewind is None else rewind + 1
    for arguments in ({}, {"resume_strategy": "allow", "rewind_to_rl_step": rewind}):
        with metrana.init("run", store=store, **arguments) as run:
            list(collector(batched(), 4, post_collect_hook=MetranaCollectorHook(run, **options(record=None))))
            MetranaCollectorHook(run, evaluation=True)(ScriptedEnv().rollout(9, policy()), after_reset=True)
    first, second = histories(rl_steps=range(kept)), histories(rl_steps=range(kept, kept + 4))
    played = {env_id: first[env_id] + second[env_id] for env_id in first}
    assert stored_returns(store) == returns(played)
    assert_total_env_steps(store, played, series="total_env_steps" + "{first_env=env-0}" * (not kept))
    with metrana.query.QueryClient(store) as client:
        assert client.fetch_rl_episodes("run", evaluation=True)["last_rl_step"].max() == kept + 3


def test_ranks_share_a_run(store):
    with metrana.init("run", store=store) as first, metrana.init("run", store=store, resume_strategy="allow") as second:
        hooks = [MetranaCollectorHook(run, **options(env_prefix=name)) for run, name in ((first, "a"), (second, "b"))]
        for batch in collector(batched()):
            for hook in hooks:
                hook(batch)
    assert_stored(store, expected(histories(prefix="a") | histories(prefix="b"), options()))


def test_a_part_that_cannot_be_read_costs_only_itself(store):
    def with_bonus(batch):
        return MultiStep(0.9, 3)(batch.set(("next", "bonus"), batch["next", "reward"].clone()))

    given = options(metrics=None, strict=False)
    with pytest.warns(MetranaWarning) as caught:
        faulty = {"terms": ["parts", "bonus"], "info_keys": {"energy": "sum", "sped": "sum"}}
        record(store, collector(batched(), postproc=with_bonus), given | faulty)
    missing, overwritten = (str(warning.message) for warning in caught if warning.category is MetranaWarning)
    assert "info key 'sped'" in missing and "MultiStep has overwritten ('next', 'bonus')" in overwritten
    assert_stored(store, expected(histories(), given))


def test_a_batch_that_cannot_be_read_leaves_no_wrong_return(store):
    batches = list(collector(batched()))
    del batches[1]["next", "reward"]
    with pytest.warns(MetranaWarning, match="no reward"):
        record(store, batches, {})
    untouched = {name: [play for play in plays if 1 not in play.rl_steps] for name, plays in histories().items()}
    assert stored_returns(store) == returns(untouched)


def test_misuse_is_refused(store):
    with metrana.init("run", store=store) as run:
        hook = MetranaCollectorHook(run)
        with pytest.raises(MetranaValidationError, match=r"call hook\(batch\) in your loop"):
            pickle.dumps(hook)
        with pytest.raises(MetranaValidationError, match="after_reset=True"):
            hook(ScriptedEnv().rollout(3))
        with pytest.raises(MetranaValidationError, match="takes a TensorDict"):
            hook(ScriptedEnv())
        with pytest.raises(MetranaValidationError, match="function of the batch"):
            MetranaCollectorHook(run, metrics={"height": SimpleEnvMetric("height", "sum")})


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.torchrl", tmp_path, monkeypatch)
    run_example("torchrl_collector.py", tmp_path, monkeypatch, "--frames", 500)
    assert "episodes" in capsys.readouterr().out
