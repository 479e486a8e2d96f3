"""The call around the checks: peers, signals, what is unchecked, the timeline, and checks of one's own."""

import json

import numpy as np
import pytest

import metrana
from metrana.diagnose import Finding, Unchecked, signals
from metrana.diagnose.checks import CHECKS
from metrana.query import QueryClient, QueryNotFoundError, QueryTypeError, QueryValueError
from tests.diagnose import cases
from tests.diagnose.runs import ONSET, Training

IDS = [f"env-{slot}" for slot in range(8)]


def log_collapse(name, store, *, kl="approx_kl", per_step=1, labels=(None,), **options):
    """The returns rise, and fall for good after a huge update in RL step 25."""
    with metrana.init(name, store=store, **options) as run:
        for step, noise in enumerate(np.random.default_rng(0).normal(size=(40, 8))):
            returns = noise + 10 * min(step, 10) * (step <= 25)
            for agent in labels:
                run.log_rl_episode("episode_reward", returns, rl_step=step, episode=step, env_id=IDS, labels=agent)
            run.log({kl: 12.0 if step == 25 else 0.01}, step=step * per_step)


def first(found):
    return found.findings[["severity", "check", "subject", "from_rl_step"]].to_numpy().tolist()[0]


def test_a_diagnosis_on_each_database(store):
    cases.config_changed_at_resume(training := Training())
    training.signals["train/value_loss"][50:] = np.inf
    training.log("ppo", store, experiment="poles", config={"seed": 0})
    Training(1).log("twin", store, experiment="poles", config={"seed": 1})
    with QueryClient(store) as client:
        found = client.diagnose("ppo")
    assert first(found) == ["fault", "resume", "config/lr", ONSET] and len(found.findings) == 1
    assert "train/value_loss was first infinite in RL step 50." in found.findings["text"][0]
    assert (found.against, found.has_fault, len(found.unchecked)) == (("twin",), True, 0)
    timeline = found.timeline.set_index(["kind", "subject"])
    assert timeline.loc[("config", "config/lr"), ["rl_step", "before", "after"]].tolist() == [ONSET - 1, 3e-4, 0.03]
    assert timeline.loc[("series", "train/learning_rate"), "rl_step"] == ONSET
    assert timeline.loc[("series", "episode_reward"), "rl_step"] == ONSET + 1
    assert json.loads(json.dumps(found.to_dict(), allow_nan=False))["sentences"] == str(found).splitlines()


@pytest.fixture
def path(tmp_path):
    return str(tmp_path / "metrana.db")


def test_peers_are_the_seeds_of_one_config(path):
    config = {"lr": 0.1, "seed": 0, "trainer": {"seed": 0, "output_dir": "out/0"}}
    log_collapse("own", path, experiment_name="a", config=config)
    log_collapse("seed", path, experiment_name="a", config={**config, "seed": 1, "trainer": {"output_dir": "out/1"}})
    log_collapse("faster", path, experiment_name="a", config={**config, "lr": 0.2})
    log_collapse("elsewhere", path, experiment_name="b", config=config)
    log_collapse("alone", path, config=config)
    log_collapse("alone too", path, config=config)
    with QueryClient(path) as client:
        assert client.diagnose("own").against == ("seed",)
        assert client.diagnose("own", against=["faster", "own"]).against == ("faster",)
        assert client.diagnose("own", against=[]).against == client.diagnose("alone").against == ()
        with pytest.raises(QueryNotFoundError, match="nobody"):
            client.diagnose("own", against="nobody")


def test_a_signal_is_found_by_its_role(path):
    log_collapse("odd", path, kl="my/{movement}", per_step=2048)
    with QueryClient(path) as client:
        unnamed = client.diagnose("odd")
        assert first(unnamed)[1] == "change" and "unstable_updates" in unnamed.unchecked["check"].tolist()
        named = client.diagnose("odd", signals={"kl": "my/{movement}"})
        assert first(named) == ["fault", "unstable_updates", "my/{movement}", 25]
        with pytest.raises(QueryValueError, match="no role 'KL'"):
            client.diagnose("odd", signals={"KL": "my/{movement}"})
        with pytest.raises(QueryValueError, match="'my/kl', which the run 'odd' lacks"):
            client.diagnose("odd", signals={"kl": "my/kl"})
        with pytest.raises(QueryTypeError, match="a mapping"):
            client.diagnose("odd", signals=["kl"])


@pytest.mark.parametrize(
    ("metric", "role", "sign"),
    [
        ("train/entropy_loss", "entropy", -1),
        ("train/actor_loss", "value", -1),
        ("losses/clipfrac", "clip_fraction", 1),
        ("train/kl", "reference_kl", 1),
        ("info/learner/default_policy/learner_stats/kl", "kl", 1),
        ("learners/default_policy/vf_explained_var", "explained_variance", 1),
        ("Loss/value_function", "value_loss", 1),
        ("actor/ppo_kl", "kl", 1),
    ],
)
def test_the_names_of_trainers(metric, role, sign):
    assert signals.assign([metric, "terms/success", "eval/success_rate", "my_lr"], {}) == {role: {metric: sign}}


def test_a_given_signal_keeps_or_takes_a_sign():
    assert signals.assign(["train/entropy_loss"], {"entropy": "train/entropy_loss"})["entropy"] == {
        "train/entropy_loss": -1
    }
    assert signals.assign(["entropy", "bonus"], {"entropy": "-bonus"}) == {"entropy": {"bonus": -1}}


def test_a_gap_between_agents_does_not_hide_a_fall(path):
    random = np.random.default_rng(0)
    with metrana.init("unequal", store=path) as run:
        for step in range(60):
            for agent, level, is_broken in (("red", 10, step >= 40), ("blue", -10, False)):
                returns, labels = random.normal(level - 8 * is_broken, 1, len(IDS)), {"agent": agent}
                run.log_rl_episode("episode_reward", returns, rl_step=step, episode=step, env_id=IDS, labels=labels)
                run.log("approx_kl", (0.5 if is_broken else 0.01) * random.uniform(0.9, 1.1), step=step, labels=labels)
    found = QueryClient(path).diagnose("unequal")
    first = found.findings.loc[0, ["check", "severity", "subject", "from_rl_step"]].tolist()
    assert first == ["unstable_updates", "fault", "approx_kl{agent=red}", 40] and "flat" not in str(found)


def test_several_agents(path):
    log_collapse("team", path, labels=[{"agent": "red"}, {"agent": "blue"}])
    assert first(QueryClient(path).diagnose("team")) == ["fault", "unstable_updates", "approx_kl", 25]


@pytest.mark.parametrize(("sign", "has_fault"), [(-1, False), (1, True)])
def test_a_flat_mean_is_no_harm_where_agents_are_opposed(path, sign, has_fault):
    with metrana.init("game", store=path) as run:
        for step, won in enumerate(np.random.default_rng(0).normal(size=(40, 8))):
            for agent, returns in (("red", won), ("blue", sign * won)):
                where = {"rl_step": step, "episode": step, "env_id": IDS, "labels": {"agent": agent}}
                run.log_rl_episode("episode_reward", returns, **where)
            run.log({"entropy": 0.7**step}, step=step)
    assert QueryClient(path).diagnose("game").has_fault == has_fault


@pytest.mark.parametrize(("learned", "expected"), [(0, [["fault", "weak_slice", "evaluation"]]), (1, [])])
def test_evaluation_is_compared_with_training(path, learned, expected):
    with metrana.init("judged", store=path) as run:
        for step, noise in enumerate(np.random.default_rng(0).normal(size=(40, 2, 8))):
            level, where = 100 - 100 * 0.8**step, {"rl_step": step, "episode": step}
            run.log_rl_episode("episode_reward", noise[0] + level, env_id=IDS, **where)
            ids = [f"eval-{slot}" for slot in range(8)]
            run.log_rl_episode("episode_reward", noise[1] + learned * level, env_id=ids, evaluation=True, **where)
    found = QueryClient(path).diagnose("judged").findings
    assert found[["severity", "check", "subject"]].to_numpy().tolist() == expected


def test_a_discount_above_one_comes_before_its_effects(path):
    log_collapse("greedy", path, config={"algo": {"gamma": 1.01}})
    assert first(QueryClient(path).diagnose("greedy")) == ["fault", "value_function", "config/algo/gamma", 0]


def test_a_run_of_only_run_level_series_goes_by_their_steps(path):
    with metrana.init("imported", store=path) as run:
        for step, noise in enumerate(np.random.default_rng(0).normal(size=200)):
            values = {"charts/episodic_return": noise + min(step, 50) * (step <= 120)}
            run.log(values | {"losses/approx_kl": 5.0 if step == 120 else 0.01}, step=1000 * step)
    found = QueryClient(path).diagnose("imported")
    assert first(found) == ["fault", "unstable_updates", "losses/approx_kl", 120_000]
    assert "RL step" not in found.findings["text"][0] and found.to_dict()["findings"][0]["episode"] is None


def test_no_fault_comes_with_what_could_not_be_checked(path):
    metrana.init("empty", store=path).close()
    found = QueryClient(path).diagnose("empty")
    assert set(found.unchecked["check"]) == {check.__name__ for check in CHECKS} - {"non_finite", "resume"}
    assert found.sentences[0] == "No fault found." and len(found.sentences) == 1 + len(found.unchecked)


def test_a_sample_is_said_to_be_one(path):
    with metrana.init("large", store=path) as run:
        for step in range(30):
            run.log_rl_episode("episode_reward", np.arange(100.0), rl_step=step, env_id=list(map(str, range(100))))
    found = QueryClient(path).diagnose("large", max_episodes=1500)
    assert found.sampled == 0.5 and "a sample of 50%" in str(found)


def test_a_check_of_ones_own(path):
    def too_much_kl(run):
        kl = run.signal("kl")
        yield Finding(True, (25, 25), kl.name, f"<b>It reached {kl.values.max():g}.", "Less.")

    def needs_more(run):
        raise Unchecked("Log more.")

    log_collapse("own", path)
    with QueryClient(path) as client:
        found = client.diagnose("own", checks=[too_much_kl, needs_more])
        with pytest.raises(QueryTypeError, match="a function"):
            client.diagnose("own", checks=["observation"])
    assert first(found) == ["fault", "too_much_kl", "approx_kl", 25] and len(found.findings) == 1
    assert found.unchecked.to_numpy().tolist()[-1] == ["needs_more", "Log more."]
    assert "&lt;b&gt;It reached 12." in found._repr_html_() and "<b>" not in found._repr_html_()


def log_returns(name, store, returns, **options):
    """`returns` is `[RL step, environment]`."""
    with metrana.init(name, store=store, **options) as run:
        for step, values in enumerate(returns):
            ids = [f"env-{slot}" for slot in range(len(values))]
            run.log_rl_episode("episode_reward", values, rl_step=step, episode=step, env_id=ids)


def test_little_was_learned_is_said_only_of_a_run_that_gained_little(path):
    random, step = np.random.default_rng(0), np.arange(40)[:, None]
    noise = random.normal(size=(40, 64))
    log_returns("flat", path, noise)
    log_returns("full", path, 500 + 0 * noise)
    log_returns("slow", path, random.normal(size=(20, 512)) + step[:20] / 50)
    log_returns("lucky", path, noise + (step >= 20) * random.lognormal(1.2, 1.05, noise.shape))
    log_returns("forgot", path, noise + 20 * (((step >= 5) & (step < 15)) | (step == 39)))
    with QueryClient(path) as client:
        flat, full, slow, lucky, forgot = (
            str(client.diagnose(name)) for name in ("flat", "full", "slow", "lucky", "forgot")
        )
    assert "Little was learned" in slow and "Little was learned" not in flat + full + lucky + forgot
    assert all("flat from the start" in one and "solved already" in one for one in (flat, full))
    assert "What was learned did not last: the return fell from 20" in forgot


def test_a_check_that_found_something_is_not_called_unchecked(path):
    returns = np.random.default_rng(0).normal(size=(40, 8)) + np.minimum(np.arange(40), 20)[:, None]
    returns[:, 0] = 0
    log_returns("weak", path, returns)
    with QueryClient(path) as client:
        found = client.diagnose("weak")
    assert first(found)[1] == "weak_slice" and "weak_slice" in found.unchecked["check"].tolist()
    assert str(found).count("weak_slice") == 1


def test_all_peers_are_named_and_given_to_a_check_though_one_may_settle_the_comparison(path):
    random, seen = np.random.default_rng(0), []
    for seed, gain in enumerate([0.3, 1, 1, 1]):
        returns = random.normal(size=(40, 8)) + gain * np.minimum(np.arange(40), 20)[:, None]
        log_returns(f"seed-{seed}", path, returns, experiment_name="a", config={"seed": seed})
    with QueryClient(path) as client:
        healthy, behind = client.diagnose("seed-3"), client.diagnose("seed-0")
        client.diagnose("seed-3", checks=[lambda run: seen.extend(run.peers) or ()])
    assert healthy.against == tuple(one.name for one in seen) == ("seed-2", "seed-1", "seed-0")
    assert not healthy.has_fault and first(behind)[:2] == ["fault", "odd_run"]


def test_a_change_in_one_agents_few_episodes_selects_them_and_its_example_is_one(path):
    ids, random = [f"env-{slot}" for slot in range(100)], np.random.default_rng(0)
    is_icy = np.arange(100) < 4
    with metrana.init("duel", store=path) as run:
        run.log_env_attributes(ids, {"icy": is_icy}, episode=0)
        for step in range(40):
            for agent in ("blue", "red"):
                returns = random.normal(10, 0.5, 100) - 20 * (is_icy & (agent == "blue") & (20 <= step < 26))
                run.log_rl_episode("episode_reward", returns, step, episode=step, env_id=ids, labels={"agent": agent})
    with QueryClient(path) as client:
        (finding,) = client.diagnose("duel").findings.query("from_rl_step == 20").itertuples()
        (change,) = client.find_changes("duel").itertuples()
    assert (finding.series, finding.condition) == (change.series, change.condition)
    assert "blue" in finding.series and finding.environment_id in ids[:4]


def test_a_nan_reward_comes_before_the_return_that_it_spoils(path):
    rewards = np.ones((3, 2))
    rewards[1, 0] = np.nan
    with metrana.init("spoilt", store=path) as run:
        run.log_rollout(rewards, [[0, 0], [0, 0], [1, 1]], rl_step=0, time_axis=0)
    with QueryClient(path) as client:
        assert client.find_first_non_finite("spoilt")["series"].tolist() == ["reward", "episode_reward"]
        assert client.diagnose("spoilt").findings["text"][0].startswith("reward was first NaN")


@pytest.mark.parametrize(("last_bad_step", "faults"), [(25, []), (31, ["weak_slice"])])
def test_a_slice_that_has_recovered_is_no_lasting_fault(tmp_path, last_bad_step, faults):
    store, ids, random = tmp_path / "metrana.db", [f"env-{slot}" for slot in range(16)], np.random.default_rng(0)
    zeta = np.arange(16) / 16
    with metrana.init("run", store=store) as run:
        run.log_env_attributes(ids, {"zeta": zeta}, episode=0)
        for step in range(32):
            returns = random.normal(10, 0.5, 16) - 10 * ((20 <= step <= last_bad_step) & (zeta < 0.5))
            run.log_rl_episode("episode_reward", returns, step, episode=step, env_id=ids)
    findings = QueryClient(store).diagnose("run").findings
    assert findings.loc[findings["severity"] == "fault", "check"].tolist() == faults
    assert [20, last_bad_step] in findings[["from_rl_step", "to_rl_step"]].to_numpy().tolist(), list(findings["text"])
