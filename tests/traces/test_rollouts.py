import itertools
import pickle

import numpy as np
import pytest

import metrana
from metrana.query import QueryClient
from tests.support.parts import missing_part
from tests.traces.buffers import (
    added,
    cut,
    each_array,
    episodes_of,
    fetch,
    listed,
    random_steps,
    same_bits,
    total_steps,
)
from tests.write.stored import wait_until

RED, BLUE = {"agent": "red"}, {"agent": "blue"}


@pytest.mark.parametrize(("seed", "autoreset"), [*enumerate(["SameStep", "NextStep"] * 2)])
def test_any_cutting_gives_what_a_loop_counts(store, seed, autoreset):
    rng = np.random.default_rng(seed)
    steps = random_steps(rng, length=30)
    if seed > 1:
        steps["valid"] = rng.random((30, 3)) < 0.8
    cuts = [0, *sorted(rng.integers(0, 30, 8)), 30]
    with metrana.init("run", store=store) as run:
        for rl_step, (start, end) in enumerate(itertools.pairwise(cuts)):
            piece, time_axis = each_array(cut(steps, start, end), np.copy), int(rng.integers(2))
            if end - start == 1:
                piece, time_axis = each_array(piece, lambda array: array[0]), None
            elif time_axis:
                piece = each_array(piece, lambda array: array.swapaxes(0, 1))
            run.log_rollout(**piece, rl_step=rl_step, time_axis=time_axis, autoreset=autoreset)
            each_array(piece, lambda array: array.fill(0))  # the trainer uses its buffer again

    expected = episodes_of(steps, autoreset)
    assert listed(store, None) == {(f"env-{column}", number) for column, number in expected}
    assert max(total_steps(store).values()) == sum(len(rows) for rows, _ in expected.values())
    with QueryClient(store) as client:
        for (column, number), (rows, ended) in expected.items():
            episode = client.fetch_episode("run", f"env-{column}", number)
            own = each_array(steps, lambda array, at=(rows, column): array[at])
            terms = {f"terms/{name}": values for name, values in own["terms"].items()}
            assert episode.steps.to_dict("list") == {"reward": [*own["rewards"]], "value": [*own["series"]["value"]]}
            assert episode.steps.index.tolist() == list(range(len(rows)))
            assert episode.attributes == {name: values[0] for name, values in own["attributes"].items()}
            assert episode.traces.keys() == {*terms, *own["traces"]}
            assert all(same_bits(episode.traces[name], values) for name, values in {**terms, **own["traces"]}.items())
            results = {name: added(values) for name, values in {"episode_reward": own["rewards"], **terms}.items()}
            results |= {"episode_length": len(rows), "episode_truncated": not own["terminated"][-1]}
            assert episode.results == (results if ended else {})


def log(run, rewards, done=(), rl_step=0, **options):
    """One environment's rewards, with the rows at which it is done."""
    flags = np.isin(np.arange(len(rewards)), done)
    lists = {name: np.array(options.pop(name))[:, None] for name in ("valid",) if name in options}
    run.log_rollout(np.array(rewards)[:, None], flags[:, None], rl_step=rl_step, time_axis=0, **lists, **options)


def test_agents_share_a_clock_whoever_comes_first(store):
    with metrana.init("run", store=store) as run:
        for rl_step in range(2):
            # Red falls early, and blue joins late. The last row is padding for both.
            calls = [
                ([1, 2, 0, 0, 0], [1], [True, True, False, False, False], RED),
                ([0, 10, 20, 30, 0], [3], [False, True, True, True, False], BLUE),
            ]
            for rewards, done, valid, labels in calls[:: 1 - 2 * rl_step]:
                log(run, rewards, done, rl_step, valid=valid, labels=labels, traces={"seen": np.array([rewards]).T})

    assert total_steps(store) == {0: 4, 1: 8}
    for episode in (fetch(store, episode=0), fetch(store, episode=1)):
        assert episode.steps.fillna(-1).to_dict("list") == {
            "reward{agent=blue}": [-1, 10, 20, 30],
            "reward{agent=red}": [1, 2, -1, -1],
        }
        assert episode.results == {
            "episode_length": 4,
            "episode_reward{agent=blue}": 60,
            "episode_reward{agent=red}": 3,
            "episode_truncated": 0,
        }
        assert episode.traces["seen{agent=blue}"].tolist() == [10, 20, 30]
        assert episode.traced_steps["seen{agent=blue}"].tolist() == [1, 2, 3]


def test_an_agent_may_come_and_go_between_rollouts(file):
    with metrana.init("run", store=file) as run:
        log(run, [1, 1], labels=RED)
        log(run, [2, 2], [1], rl_step=1, labels=RED, traces={"seen": [[1], [2]]})
        log(run, [5, 6], [1], rl_step=1, labels=BLUE, traces={"seen": [[3], [4]]})
        log(run, [3, 3], rl_step=2, labels=RED)
        log(run, [7, 7], rl_step=2, labels=BLUE)
        log(run, [4], [0], rl_step=3, labels=RED)
        run.flush()
        first, second = fetch(file), fetch(file, episode=1)

    assert first.steps["reward{agent=blue}"].dropna().to_dict() == {2: 5, 3: 6}
    assert {name: values.tolist() for name, values in first.traces.items()} == {
        "seen{agent=red}": [1, 2],
        "seen{agent=blue}": [3, 4],
    }
    assert (first.results["episode_reward{agent=blue}"], second.results["episode_reward{agent=blue}"]) == (11, 14)
    assert total_steps(file) == {0: 2, 1: 4, 2: 6, 3: 7}


def test_a_late_agent_that_contradicts_the_clock_is_refused(file):
    with metrana.init("run", store=file) as run:
        log(run, [1, 1], [0], labels=RED)
        run.flush()
        with pytest.raises(metrana.MetranaValidationError, match="Log every agent in every rollout"):
            log(run, [1, 1], [1], labels=BLUE)
    assert list(fetch(file).steps) == ["reward{agent=red}"]


@pytest.mark.parametrize("blue_ends", [True, False])
def test_an_agent_that_outlives_the_others_may_come_after_a_flush(store, blue_ends):
    with metrana.init("run", store=store) as run:
        log(run, [1, -5, 0], [1], valid=[True, True, False], labels=RED)
        run.flush()
        log(run, [1, 5, 1], [2] * blue_ends, labels=BLUE)
        if not blue_ends:
            log(run, [0], rl_step=1, valid=[False], labels=RED)
            log(run, [2], [0], rl_step=1, labels=BLUE)
    length = 3 if blue_ends else 4
    assert fetch(store).results == {
        "episode_length": length,
        "episode_reward{agent=blue}": 7 if blue_ends else 9,
        "episode_reward{agent=red}": -4,
        "episode_truncated": 0,
    }
    assert (listed(store, None), max(total_steps(store).values())) == ({("env-0", 0)}, length)


@pytest.fixture
def quick_timer(monkeypatch):
    monkeypatch.setattr("metrana.write.sending.flusher.FLUSH_INTERVAL_SECS", 0.01)
    monkeypatch.setattr("metrana.write.episodes.rollouts._PATIENCE_SECS", 0.01)


@pytest.mark.filterwarnings("ignore::metrana.EmptyResultWarning")
def test_the_timed_flush_stores_labelled_rollouts_and_their_text(file, quick_timer):
    with metrana.init("run", store=file) as run:
        for name in "ab":
            log(run, [1, 2], [1], env_id=[name], labels=RED)
            run.log_text("completion", name, env_id=name)
        wait_until(lambda: len(listed(file, "has(text)")) == 2)
        assert fetch(file, "b").results["episode_reward{agent=red}"] == 3


@pytest.mark.filterwarnings("ignore::metrana.EmptyResultWarning")
def test_an_agent_that_the_timed_flush_did_not_wait_for_is_kept_apart(file, quick_timer, caplog):
    with metrana.init("run", store=file) as run:
        log(run, [1, 2, 3], [0], labels=RED)
        wait_until(lambda: listed(file, None))
        log(run, [10, 20, 30], [1], labels=BLUE)
        for labels in (RED, BLUE):
            log(run, [4, 5], [0, 1], rl_step=1, labels=labels)
    assert "gets episodes of its own" in caplog.text
    episodes = [fetch(file, episode=number) for number in range(5)]
    assert [one.steps.sum().sum() for one in episodes] == [1, 5, 30, 38, 10]
    assert [one.results.get("episode_length") for one in episodes] == [1, None, 2, None, 1]
    assert total_steps(file) == {0: 3, 1: 5}


def test_video_and_attributes_wait_with_the_agents_for_their_episode(file):
    with metrana.init("run", store=file) as run:
        log(run, [1, 1, 1], [0], labels=RED)  # alone, red would be in its second episode
        run.log_video("camera", np.zeros((2, 16, 16, 3), np.uint8), env_id="env-0")
        run.log_env_attributes("env-0", {"map": "maze"})
        log(run, [1, 1, 1], labels=BLUE)
    episode = fetch(file)
    assert (listed(file, None), list(episode.videos), episode.attributes) == (
        {("env-0", 0)},
        ["camera"],
        {"map": "maze"},
    )


def test_a_term_is_zero_in_the_episodes_that_lack_it(store, monkeypatch):
    monkeypatch.setattr("metrana.write.episodes.late_terms._BYTES_IN_MEMORY", 1)
    with metrana.init("run", store=store) as run:
        run.log_rl_episode({"episode_reward": 1, "terms/format": 1}, rl_step=0, env_id="by-hand")
        for rl_step, terms in enumerate([{}, {"pace": [[1]]}, {"pace": [[2]], "goal": [[8]]}, {"pace": [[1]]}]):
            log(run, [1], [0], rl_step, terms=terms)
    with QueryClient(store) as client:
        points = client.fetch_rl_env_points("run", ["terms/goal", "terms/pace", "terms/format"])
    assert points.groupby("series", observed=True)["value"].agg(list).to_dict() == {
        "terms/format": [1],
        "terms/goal": [0, 0, 8, 0],
        "terms/pace": [0, 1, 2, 1],
    }
    assert points[points["series"] == "terms/goal"]["rl_step"].tolist() == [0, 1, 2, 3]


def test_a_term_that_only_another_writer_has_met_is_zero_too(store):
    with metrana.init("run", store=store) as run, pickle.loads(pickle.dumps(run)) as worker:
        log(worker, [1], [0], env_id=["worker"], terms={})
        log(run, [1], [0], terms={"goal": [[6]]})
        run.flush()
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        log(run, [1], [0], rl_step=1, terms={})
    assert [fetch(store, *at).results["terms/goal"] for at in (("worker", 0), ("env-0", 0), ("env-0", 1))] == [0, 6, 0]


def test_done_includes_time_limits(file):
    done, truncated = np.ones((5, 1)), np.array([[0], [1], [1], [1], [1]])
    with metrana.init("run", store=file) as run:
        run.log_rollout(done, truncated=truncated, done=done, rl_step=0, time_axis=0)
        with pytest.warns(metrana.MetranaWarning, match="pass it as done="):
            run.log_rollout(done, done, truncated, rl_step=0, time_axis=0, env_id=["as-terminated"])
    assert [fetch(file, episode=number).results["episode_truncated"] for number in range(5)] == [0, 1, 1, 1, 1]


@pytest.mark.parametrize("cuts", [[0, 4], [0, 2, 3, 4]])
def test_an_agents_final_values_are_those_of_its_own_last_step(file, cuts):
    seen = np.arange(4.0)[:, None]
    with metrana.init("run", store=file) as run:
        for rl_step, rows in enumerate(itertools.starmap(slice, itertools.pairwise(cuts))):
            for labels, last in ((RED, 1), (BLUE, 3)):
                values = {"traces": {"seen": seen[rows]}, "finals": {"seen": seen[rows] + 1}, "labels": labels}
                run.log_rollout(
                    seen[rows], seen[rows] == last, valid=seen[rows] <= last, rl_step=rl_step, time_axis=0, **values
                )
    assert fetch(file).final == {"seen{agent=red}": 2, "seen{agent=blue}": 4}


def test_evaluation_has_its_own_episodes_and_is_not_counted(store):
    with metrana.init("run", store=store) as run:
        log(run, [1, 2], [1])
        log(run, [5, 5], evaluation=True)
        log(run, [7, 8], [1], evaluation=True, after_reset=True, traces={"action": [[1], [2]]})
        log(run, [9], [0], evaluation=True, env_id=["env-0"])

    assert total_steps(store) == {0: 2}
    assert fetch(store, "eval-0").results == {}
    episode = fetch(store, "eval-0", 1)
    assert (episode.evaluation, episode.results["episode_reward"], list(episode.traces)) == (True, 15, ["action"])
    with pytest.raises(metrana.QueryNotFoundError, match="no training episode 1"):
        fetch(store, "eval-0", 1, evaluation=False)


def test_an_episode_of_both_kinds_is_told_apart(file):
    with metrana.init("run", store=file) as run:
        for evaluation in (False, True):
            run.log_rl_environment_step("reward", 1 + evaluation, 0, episode=0, env_id="env-0", evaluation=evaluation)
            run.log_text("note", str(evaluation), episode=0, env_id="env-0", evaluation=evaluation)
    with pytest.warns(metrana.MixedEvaluationWarning):
        assert fetch(file).texts == {"note": "False"}
    episode = fetch(file, evaluation=True)
    assert (episode.texts, episode.steps["reward"].tolist()) == ({"note": "True"}, [2])


def test_resuming_carries_on_with_a_new_episode(store):
    with metrana.init("run", store=store) as run:
        log(run, [1, 1, 5], [1])
    with metrana.init("run", store=store, resume_strategy="allow") as run:
        log(run, [2, 2], [1], rl_step=1)

    assert [fetch(store, episode=number).results.get("episode_reward") for number in range(3)] == [2, None, 4]
    assert total_steps(store) == {0: 3, 1: 5}


def test_a_process_that_joins_counts_its_own_steps(file):
    with metrana.init("run", store=file) as run, pickle.loads(pickle.dumps(run)) as handle:
        log(run, [1, 1], env_id=["a"])
        log(handle, [1, 1, 1], env_id=["b"])
    with metrana.init("run", store=file, resume_strategy="allow") as run:
        log(run, [1], rl_step=1, env_id=["b"])
    assert total_steps(file) == {0: 5, 1: 6}


def test_environments_may_differ_from_call_to_call(file):
    with metrana.init("run", store=file) as run:
        for ids, done in ((["a", "b"], [False, True]), (["c", "a"], [True, True]), (["b", "a"], [True, True])):
            run.log_rollout([1, 2], done, rl_step=0, time_axis=None, env_id=ids, attributes={"set": ["x", 7], "n": 1})
    found = {place: fetch(file, *place) for place in listed(file, None)}
    assert {place: (one.results["episode_reward"], one.attributes["set"]) for place, one in found.items()} == {
        ("a", 0): (3, "x"),
        ("a", 1): (2, 7),
        ("b", 0): (2, 7),
        ("b", 1): (1, "x"),
        ("c", 0): (1, "x"),
    }


def test_final_values_and_nested_traces(file):
    seen = {"observation": {"arm": np.arange(6.0).reshape(3, 1, 2)}}
    with metrana.init("run", store=file) as run:
        log(run, [1, 1, 1], [1], traces=seen, finals={"observation": {"arm": seen["observation"]["arm"] + 0.5}})
    episode = fetch(file)
    assert episode.traces["observation/arm"].tolist() == [[0, 1], [2, 3]]
    assert episode.final["observation/arm"].tolist() == [2.5, 3.5]
    assert fetch(file, episode=1).final == {}


@pytest.mark.training
@pytest.mark.parametrize("library", ["torch", "jax"])
def test_tensors(file, library):
    try:
        module = __import__(library)
    except ImportError:
        missing_part(f"{library} is not installed")
    numbers = module if library == "torch" else __import__("jax.numpy").numpy
    rewards = numbers.asarray([[1.5], [2.5]], dtype=numbers.bfloat16)
    traces = {
        "half": numbers.ones((2, 1, 3), dtype=numbers.float16),
        "brain": rewards,
        "whole": numbers.asarray([[1], [2]], dtype=numbers.int16),
    }
    with metrana.init("run", store=file) as run:
        run.log_rollout(rewards, rewards > 2, rl_step=0, time_axis=0, traces=traces, attributes={"mass": rewards[0]})
    episode = fetch(file)
    assert (episode.results["episode_reward"], episode.attributes) == (4, {"mass": 1.5})
    assert {name: values.dtype.name for name, values in episode.traces.items()} == {
        "half": "float16",
        "brain": "float32",
        "whole": "int16",
    }


ONES = np.ones((4, 2))


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"terminated": np.zeros((2, 4))}, r"terminated has shape \[2, 4\].*\[4, 2\]"),
        ({"valid": np.ones(4)}, r"valid has shape \[4\].*\[4, 2\]"),
        ({"truncated": ONES / 2}, "truncated must hold only True and False"),
        ({"series": {"v": np.ones((4, 2, 1))}}, r"series\['v'\] has shape \[4, 2, 1\].*\[4, 2\]"),
        ({"terms": {"t": ONES * 1j}}, "real numbers"),
        ({"traces": {"o": np.ones((5, 2, 3))}}, r"traces\['o'\] has shape \[5, 2, 3\].*\[4, 2\]"),
        ({"traces": {"o": ONES.astype(str)}}, "array of numbers"),
        ({"traces": {"o": [[1, [2]]] * 4}}, "rectangular"),
        ({"traces": {"o": np.broadcast_to(0.0, (4, 2, 10**8))}}, "the limit is 64,000,000"),
        ({"traces": {"terms/t": ONES}, "terms": {"t": ONES}}, "under which a term is stored"),
        ({"traces": ONES}, "traces must be a mapping"),
        ({"attributes": {"a": [1, 2, 3]}}, r"attributes\['a'\] has shape \[3\].*\[4, 2\]"),
        ({"series": {"reward": ONES}}, "cannot use the name 'reward'"),
        ({"series": {"": ONES}}, "must not be empty"),
        ({"series": {"loose": ONES}}, "loose"),
        ({"env_id": ["a"]}, r"env_id has shape \[1\].*\[4, 2\]"),
        ({"env_id": ["a", "a"]}, "more than once"),
        ({"time_axis": None}, r"rewards has shape \[4, 2\].*\[N\]"),
        ({"time_axis": True}, "time_axis must be"),
        ({"done": ONES}, "either terminated"),
        ({"terminated": None}, "either terminated"),
        ({"autoreset": "Often"}, "autoreset must be"),
        ({"rl_step": 0}, "cannot go back"),
        ({"labels": {"agent": [1]}}, r"labels\['agent'\] must be"),
    ],
)
def test_bad_input_names_its_cause_and_stores_nothing(file, wrong, message):
    good = {"rewards": ONES, "terminated": ONES < 0, "rl_step": 1, "time_axis": 0, "traces": {"o": ONES}}
    with metrana.init("run", store=file) as run:
        run.log_rl_environment_step("loose", 1, 0, episode=None, env_id="env-0")
        run.log_rollout(**good)
        with pytest.raises(metrana.MetranaValidationError, match=message):
            run.log_rollout(**{**good, **wrong})
        run.log_rollout(**{**good, "terminated": np.arange(8).reshape(4, 2) > 5})
    episode = fetch(file)
    assert (episode.results["episode_reward"], len(episode.steps), len(episode.traces["o"])) == (8, 8, 8)
    assert total_steps(file) == {1: 16}


def test_a_disabled_run_does_nothing():
    def frames():
        yield pytest.fail("a frame was rendered")

    with metrana.init(disabled=True) as run, run.open_video("camera") as video:
        run.log_rollout(None, None, rl_step=0, time_axis=0)
        run.log_text("note", None)
        run.log_video("camera", frames())
        video.add(None)
