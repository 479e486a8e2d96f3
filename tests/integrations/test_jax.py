"""`log_rollout` from inside jitted loops, against what gymnax's own `LogWrapper` counted."""

import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.whole_episodes import run_series, stored_episodes

pytestmark = pytest.mark.training

ITERATIONS, STEPS, ENVIRONMENTS = 4, 10, 3


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global gymnax, jax, jnp, log, log_rollout
    import gymnax
    import gymnax.wrappers
    import jax
    import jax.numpy as jnp

    from metrana.integrations.jax import log, log_rollout


def trainer(runs):
    env, params = gymnax.make("CartPole-v1")
    env, params = gymnax.wrappers.LogWrapper(env), params.replace(max_steps_in_episode=14)

    def step(carry, key):
        observations, states = carry
        actions = jax.random.randint(key, [ENVIRONMENTS], 0, 2)
        keys = jax.random.split(key, ENVIRONMENTS)
        following, states, *outcome = jax.vmap(env.step, (0, 0, 0, None))(keys, states, actions, params)
        return (following, states), (observations, *outcome)

    def train(seed):
        def iteration(carry, rl_step):
            keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), rl_step), STEPS)
            carry, (observations, rewards, ended, cut, info) = jax.lax.scan(step, carry, keys)
            log_rollout(
                runs,
                rewards,
                ended,
                cut,
                rl_step=rl_step,
                time_axis=0,
                run_index=seed,
                traces={"observation": observations},
                finals={"observation": info["final_observation"]},
                terms={"angle": observations[..., 2].astype(jnp.bfloat16)},
                attributes={"start": observations[..., 0], "task": "pole"},
                strict=True,
            )
            log(runs, {"loss": rl_step * 10.0 + seed}, step=rl_step, run_index=seed, strict=True)
            return carry, (observations, rewards, ended, cut, info)

        start = jax.vmap(env.reset, (0, None))(jax.random.split(jax.random.key(seed), ENVIRONMENTS), params)
        return jax.lax.scan(iteration, start, jnp.arange(ITERATIONS))[1]

    return train


def test_each_seed_reaches_its_own_run_in_order(store):
    runs = [metrana.init(f"seed-{seed}", store=store) for seed in range(2)]
    results = jax.jit(jax.vmap(trainer(runs)))(jnp.arange(2))
    for run in runs:  # with no waiting for the results
        run.close()
    kinds = set()
    for seed, run in enumerate(runs):
        observations, rewards, ended, cut, info = jax.tree.map(lambda x, at=seed: np.concatenate(x[at]), results)
        stored = stored_episodes(store, run.name)
        for slot in range(ENVIRONMENTS):
            ends = np.flatnonzero(info["returned_episode"][:, slot])
            for number, rows in enumerate(filter(len, np.split(np.arange(len(rewards)), ends + 1))):
                episode, rl_steps = stored.pop((f"env-{slot}", number))
                last = rows[-1], slot
                assert rl_steps == (rows[0] // STEPS, rows[-1] // STEPS)
                assert episode.steps["reward"].tolist() == rewards[rows, slot].tolist()
                assert np.array_equal(episode.traces["observation"], observations[rows, slot])
                assert episode.attributes == {"start": observations[rows[0], slot, 0], "task": "pole"}
                if number == len(ends):
                    assert episode.results == {}
                    continue
                assert np.array_equal(episode.final["observation"], info["final_observation"][last])
                assert episode.results == {
                    "episode_reward": info["returned_episode_returns"][last],
                    "episode_length": info["returned_episode_lengths"][last],
                    "episode_truncated": cut[last] and not ended[last],
                    "terms/angle": pytest.approx(observations[rows, slot, 2].astype(jnp.bfloat16).astype(float).sum()),
                }
                kinds.add(episode.results["episode_truncated"])
        assert not stored
        assert run_series(store, "loss", run.name) == {step: step * 10 + seed for step in range(ITERATIONS)}
        assert run_series(store, "total_env_steps", run.name)[ITERATIONS - 1] == rewards.size
    assert kinds == {0, 1}


@pytest.fixture
def run(tmp_path):
    with metrana.init("run", store=tmp_path / "metrana.db") as run:
        yield run


def one_step(run, reward, rl_step=0, **options):
    log_rollout(run, reward[None], jnp.ones(1, bool), rl_step=rl_step, time_axis=None, **options)
    return reward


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


def test_a_fault_warns_once_and_training_goes_on(run, tmp_path):
    def train(rl_steps):
        return jax.lax.scan(lambda total, rl_step: (one_step(run, total + 1, rl_step), None), 0.0, rl_steps)[0]

    with pytest.warns(MetranaWarning, match="cannot go back") as caught:
        assert train(jnp.array([5, 1, 2, 6])) == 4
        run.close()
    assert len(caught) == 1
    rewards = [episode.results["episode_reward"] for episode, _ in stored_episodes(tmp_path / "metrana.db").values()]
    assert rewards == [1, 4]


def test_an_index_beyond_the_runs_reaches_none(run):
    with pytest.warns(MetranaWarning, match="run_index is -1"):
        one_step([run], jnp.ones(()), run_index=-1)
        jax.effects_barrier()
    assert run.get_last_step("total_env_steps") is None


def test_it_may_stand_in_a_differentiated_function(run, tmp_path):
    assert jax.jit(jax.grad(lambda reward: one_step(run, reward) ** 2))(3.0) == 6
    run.close()
    assert [episode.results["episode_reward"] for episode, _ in stored_episodes(tmp_path / "metrana.db").values()] == [
        3
    ]


def test_a_disabled_run_adds_nothing_to_the_program():
    run = metrana.init(disabled=True)
    assert "callback" not in str(jax.make_jaxpr(lambda reward: one_step(run, reward))(1.0))


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.integrations.jax", tmp_path, monkeypatch)
    run_example("jax_gymnax.py", tmp_path, monkeypatch, "--iterations", 2)
    assert capsys.readouterr().out.count("episodes") == 3
