"""JAX's `log_rollout` against the script under each transformation, and against Brax's own counts."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient
from tests.conformance import script
from tests.conformance.comparison import assert_stored, assert_total_env_steps, run_series
from tests.conformance.script import expected
from tests.docs.pages import ROOT
from tests.support.in_process import assert_docstrings_run, run_example

pytestmark = pytest.mark.training

GIVEN = script.options(metrics=None, info_keys=["energy"])


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global ITERATIONS, SIZE, history, jax, jnp, log, log_rollout, train
    import jax
    import jax.numpy as jnp

    from metrana.integrations.jax import log, log_rollout
    from tests.conformance.jax_loops import ITERATIONS, SIZE, history, train


@pytest.fixture
def run(store):
    with metrana.init("run", store=store) as run:
        yield run


def histories(first_slot=0, prefix="env", **arguments):
    return {f"{prefix}-{at}": history(first_slot + at, **arguments) for at in range(SIZE)}


def returns(store, run="run"):
    jax.effects_barrier()
    run.flush()
    with QueryClient(store) as client:
        return client.fetch_rl_env_points(run.name, "episode_reward")["value"].tolist()


def one_step(run, reward, rl_step=0, **options):
    log_rollout(run, reward[None], jnp.ones(1, bool), rl_step=rl_step, time_axis=None, **options)
    return reward


def test_each_seed_reaches_its_own_run_with_its_evaluation(store):
    runs = [metrana.init(f"seed-{seed}", store=store) for seed in range(2)]

    def train_and_evaluate(slots, seed):
        return train(runs, slots, seed), train(runs, slots + 1, seed, evaluation=True)

    jax.jit(jax.vmap(train_and_evaluate))(jnp.arange(2 * SIZE).reshape(2, SIZE), jnp.arange(2))
    for run in runs:  # with no waiting for the results
        run.close()
    for seed, run in enumerate(runs):
        assert_stored(store, expected(histories(seed * SIZE), GIVEN), run=run.name)
        assert_stored(store, expected(histories(seed * SIZE + 1, "eval"), GIVEN), run=run.name, evaluation=True)
        assert_total_env_steps(store, histories(), run=run.name)


def test_several_devices(store):
    subprocess.run([sys.executable, "-m", "tests.conformance.jax_loops", store], cwd=ROOT, check=True, timeout=600)
    for run in ("jit", "shard_map", "pmap", "seed-0", "seed-1"):
        assert_stored(store, expected(histories(), GIVEN), run=run)
        assert_total_env_steps(store, histories(), run=run)
        assert run_series(store, "slot", run=run) == dict.fromkeys(range(ITERATIONS), (SIZE - 1) / 2)


@pytest.mark.parametrize("checkpoint", [1, -1])
def test_a_resume_from_an_earlier_checkpoint_and_a_restart(store, checkpoint):
    for first, rewind in ((0, None), (checkpoint + 1, checkpoint)):
        with metrana.init("run", store=store, rewind_to_rl_step=rewind) as run:
            jax.jit(partial(train, run, first=first))(jnp.arange(SIZE))
    kept, resumed = histories(iterations=checkpoint + 1), histories(first=checkpoint + 1)
    played = {env_id: kept[env_id] + resumed[env_id] for env_id in kept}
    assert_stored(store, expected(played, GIVEN))
    assert_total_env_steps(store, played, series="total_env_steps" + "{first_env=env-0}" * (checkpoint < 0))


def test_brax_time_limits_falls_and_terms(run, store):
    from brax import envs
    from brax.envs.wrappers import training

    class Falling(envs.Wrapper):
        """Brax's cheapest environment, in which going fast is a fall."""

        def step(self, state, action):
            state = self.env.step(state, action)
            return state.replace(done=(state.pipeline_state.xd.vel[0] > 0.05).astype(float))

    env, actions = (
        training.wrap(Falling(envs.get_environment("fast")), episode_length=5),
        jnp.array([[1.0], [-1.0]]),
    )

    def step(state, _):
        state = env.step(state, actions)
        return state, (state.reward, state.done, state.info["truncation"], state.info["episode_metrics"])

    @jax.jit
    def iteration(state):
        _, (rewards, done, truncation, counts) = jax.lax.scan(step, state, length=15)
        log_rollout(run, rewards, done=done, truncated=truncation, rl_step=0, time_axis=0, strict=True)
        return done, counts

    done, counts = jax.tree.map(np.asarray, iteration(env.reset(jax.random.split(jax.random.PRNGKey(0), 2))))
    run.close()
    with QueryClient(store) as client:
        for slot, (length, truncated) in enumerate([(3, 0), (5, 1)]):
            ends = np.flatnonzero(done[:, slot])
            assert counts["length"][ends, slot].tolist() == [length] * (15 // length)
            for number, end in enumerate(ends):
                assert client.fetch_episode("run", f"env-{slot}", number).results == {
                    "episode_reward": pytest.approx(counts["sum_reward"][end, slot]),
                    "episode_length": length,
                    "episode_truncated": truncated,
                }


def test_observations_of_every_structure(run, store):
    from flax import struct

    @struct.dataclass
    class Seen:
        pair: tuple
        parts: dict
        absent: None = None

    seen = Seen((jnp.ones((1, 2)), jnp.full((1, 3), 2)), {"image": jnp.full((1, 2, 2), 3, jnp.uint8)})
    jax.jit(lambda seen: one_step(run, jnp.ones(()), traces={"observation": seen}, strict=True))(seen)
    run.close()
    traces = QueryClient(store).fetch_episode("run", "env-0", 0).traces
    assert {name: array.tolist() for name, array in traces.items()} == {
        "observation/pair/0": [[1, 1]],
        "observation/pair/1": [[2, 2, 2]],
        "observation/parts/image": [[[3, 3], [3, 3]]],
    }


@pytest.mark.parametrize("time_axis", [0, 1])
def test_images_are_reduced_before_they_leave_the_device(run, store, time_axis):
    rng, done, valid = np.random.default_rng(0), np.zeros((5, 2), bool), np.ones((5, 2), bool)
    done[[1, 4], 0], done[4, 1], valid[2, 1] = True, True, False
    images, speeds = rng.integers(0, 256, (5, 2, 3, 3, 1), np.uint8), rng.normal(size=(5, 2, 2)).astype(np.float32)

    def logged(images, speeds, done, valid):
        given = {"summaries": {"observation": (images, speeds)}, "valid": valid, "labels": {"agent": "a"}}
        log_rollout(run, done, done, rl_step=0, time_axis=time_axis, strict=True, **given)

    arrays = [one.swapaxes(0, time_axis) for one in (images, speeds, done, valid)]
    assert max(operand.aval.size for operand in jax.make_jaxpr(logged)(*arrays).eqns[-1].invars) == 5 * 2 * 3
    jax.jit(logged)(*arrays)
    run.close()
    episodes = [([0, 1], 0), ([2, 3, 4], 0), ([0, 1, 3, 4], 1)]
    with QueryClient(store) as client:
        for name, values in (("observation/0", images), ("observation/1[1]", speeds[..., 1])):
            for statistic in ("min", "max", "mean"):
                points = client.fetch_rl_env_points("run", f"{name}/{statistic}(scale=EPISODE)")
                assert set(points["series"]) == {f"{name}/{statistic}{{agent=a}}"}
                assert list(points["value"]) == pytest.approx([getattr(values[at], statistic)() for at in episodes])


def test_braxs_flags_in_the_place_of_gymnasiums_are_named(run):
    done = jnp.ones((2, 4))
    with pytest.warns(MetranaWarning, match="done="):
        log_rollout(run, done, done, done, rl_step=0, time_axis=0)


@pytest.mark.parametrize("inside", ["grad", "checkpoint", "checkpoint in a scan", "scan in a checkpoint"])
def test_a_differentiated_call_is_made_once(run, store, inside):
    def square(reward):
        return one_step(run, reward) ** 2

    def twice(function):
        return lambda reward: jax.lax.scan(lambda carry, _: (function(carry), None), reward, length=2)[0]

    function = {
        "grad": twice(square),
        "checkpoint": jax.checkpoint(lambda reward: square(square(reward))),
        "checkpoint in a scan": twice(jax.checkpoint(square)),
        "scan in a checkpoint": jax.checkpoint(twice(square)),
    }[inside]
    assert jax.jit(jax.grad(function))(3.0) == 4 * 3**3
    assert returns(store, run) == [3, 9]


@pytest.mark.parametrize("construct", ["while_loop", "cond"])
def test_a_seed_that_has_stopped_logs_no_more(store, construct):
    runs = [metrana.init(f"seed-{seed}", store=store) for seed in range(2)]

    def loop(says_when, seed, iterations):
        def iteration(at):
            when = at < iterations if says_when else None
            return jax.jit(partial(one_step, runs))(at, at, run_index=seed, when=when) + 1

        if construct == "while_loop":
            return jax.lax.while_loop(lambda at: at < iterations, iteration, 0)
        return jax.lax.map(lambda at: jax.lax.cond(at < iterations, iteration, jnp.abs, at), jnp.arange(3))

    with pytest.raises(MetranaValidationError, match="condition as when="):
        jax.vmap(partial(loop, False))(jnp.arange(2), jnp.array([1, 3]))
    jax.make_jaxpr(jax.vmap(partial(loop, False), (0, None)))(jnp.arange(2), 3)  # a shared condition needs nothing
    jax.jit(jax.vmap(partial(loop, True)))(jnp.arange(2), jnp.array([1, 3]))
    assert [returns(store, run) for run in runs] == [[0], [0, 1, 2]]
    for run in runs:
        run.close()


def test_seeds_that_would_share_a_run_are_refused(run):
    def in_a_scan(seed):
        return jax.lax.scan(lambda carry, _: (one_step(run, carry), None), seed, length=2)

    for function in (in_a_scan, jax.jit(in_a_scan), lambda seed: one_step(run, seed)):
        with pytest.raises(MetranaValidationError, match="vmap of size 3"):
            jax.vmap(function)(jnp.arange(3.0))
    with pytest.raises(MetranaValidationError, match="vmap of size 3"):  # only the inner one has its runs
        inner = jax.vmap(lambda reward, index: one_step([run, run], reward, run_index=index))
        jax.vmap(inner, (0, None))(jnp.ones((3, 2)), jnp.arange(2))
    with pytest.raises(MetranaValidationError, match="run_index must say"):
        one_step([run, run], jnp.ones(()))


def test_a_misfit_is_refused_before_anything_runs(run):
    with pytest.raises(MetranaValidationError, match=r"terms\['effort'\] has shape \[2\]"):
        jax.make_jaxpr(lambda reward: one_step(run, reward, terms={"effort": jnp.ones(2)}))(1.0)


def test_a_fault_warns_once_and_training_goes_on(run, store):
    def count(total, rl_step):
        return one_step(run, (total + 1).astype(jnp.bfloat16), rl_step).astype(float), None

    with pytest.warns(MetranaWarning, match="cannot go back") as caught:
        assert jax.lax.scan(count, 0.0, jnp.array([5, 1, 2, 6]))[0] == 4
        assert returns(store, run) == [1, 4]
    assert len(caught) == 1


def test_an_index_beyond_the_runs_reaches_none(run):
    with pytest.warns(MetranaWarning, match="run_index is -1"):
        one_step([run], jnp.ones(()), run_index=-1)
    assert run.get_last_step("total_env_steps") is None


def test_a_disabled_run_adds_nothing_to_the_program(run):
    programs = (jax.make_jaxpr(partial(one_step, one))(1.0) for one in (run, metrana.init(disabled=True)))
    assert [bool(program.effects) for program in programs] == [True, False]


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.jax", tmp_path, monkeypatch)
    run_example("jax_gymnax.py", tmp_path, monkeypatch, "--iterations", 2)
    assert capsys.readouterr().out.count("episodes") == 3
