"""The callback under the real `GRPOTrainer`, against what its reward functions were shown and returned."""

import json
import os
import statistics
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest

import metrana
from metrana import MetranaValidationError, MetranaWarning
from metrana.query import QueryClient, RLStepRange
from tests.callbacks.grpo import ROWS, trainer_of
from tests.docs.pages import ROOT
from tests.support import language_model
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.whole_episodes import run_series, stored_episodes

pytestmark = pytest.mark.training

END_OF_TEXT = 50256


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global MetranaGRPOCallback, prompt_id
    from metrana.callbacks.trl import MetranaGRPOCallback, prompt_id


@pytest.fixture
def path(tmp_path):
    return tmp_path / "metrana.db"


def recorded(folder, store, options=(), **settings):
    trainer, noted = trainer_of(folder, **settings)
    trainer.add_callback(MetranaGRPOCallback(trainer, run_name="run", store=store, **{"strict": True, **dict(options)}))
    return trainer, noted


def assert_stored(store, noted, group_size):
    stored, counts = stored_episodes(store), Counter()
    if any(one["evaluation"] for one in noted):
        stored |= stored_episodes(store, evaluation=True)
    for at, one in enumerate(noted):
        episode, rl_steps = stored.pop((prompt_id(one["prompt"]), counts[one["prompt"]]))
        counts[one["prompt"]] += 1
        assert episode.evaluation == one["evaluation"]
        assert set(rl_steps) == {one["step"] + (not one["evaluation"])}
        assert episode.texts == {"prompt": one["prompt"], "completion": one["text"]}
        (row,) = (row for row in ROWS if row["prompt"] == one["prompt"])
        assert episode.attributes == {key: row[key] for key in ("source", "level") if row[key] is not None}
        expected = {"episode_length": 1, "completion_length": len(one["ids"])}
        expected["episode_truncated"] = one["ids"][-1] != END_OF_TEXT
        if one["letters"] is not None:
            expected["terms/letters"] = expected["episode_reward"] = one["letters"]
            if at % group_size == 0:
                spread = statistics.stdev(other["letters"] for other in noted[at : at + group_size])
                expected["group_reward_std"] = pytest.approx(spread) if spread else 0
        if one["source"] == "sums":
            expected |= {"terms/judge": 0.2, "unweighted/judge": 2, "episode_reward": one["letters"] + 0.2}
        assert episode.results == expected
        scored = "episode_reward" in expected
        assert episode.steps.to_dict("list") == ({"reward": [expected["episode_reward"]]} if scored else {})
    assert not stored


def test_every_completion_is_stored_and_the_questions_are_one_call(store, tmp_path):
    trainer, noted = recorded(tmp_path, store, max_steps=4, eval_strategy="steps", eval_steps=3, logging_steps=2)
    trainer.train()
    trainer.evaluate()  # after the run has been closed
    assert len(noted) == 4 * 4 + 3 * 8
    assert_stored(store, noted, 2)
    assert run_series(store, "total_env_steps") == {step: 4 * step for step in range(1, 5)}
    logged = {entry["step"]: entry["reward"] for entry in trainer.state.log_history if "reward" in entry}
    assert run_series(store, "train/reward") == logged
    assert list(run_series(store, "eval/reward")) == [3, 4]

    training = [one for one in noted if not one["evaluation"]]
    with QueryClient(store) as client:
        assert client.fetch_runs(attributes=["sys/status"])["sys/status"].tolist() == ["finished"]
        answers = client.fetch_rl_episodes(
            "run", environments=prompt_id("2 + 2 ="), texts="completion", evaluation=False
        )
        assert answers["completion"].tolist() == [one["text"] for one in training if one["source"] == "sums"]
        flat = client.fetch_rl_episodes("run", filter="group_reward_std:last == 0", texts="prompt")
        steps = [one["step"] + 1 for one in training[::2] if one["source"] == "flat"]
        assert flat[["prompt", "last_rl_step"]].values.tolist() == [["Anything goes", step] for step in steps]
        pooled = client.fetch_rl_envs("run", at=RLStepRange(steps[0], steps[0]), filter="episode_reward:std == 0")
        assert pooled["environment_id"].tolist() == [prompt_id("Anything goes")]


def test_explain_names_the_source_whose_reward_fell(path, tmp_path):
    random = np.random.default_rng(0)

    def verifier(source, trainer_state, **_):
        broken = (np.array(source) == "code") & (trainer_state.global_step >= 24)
        return (random.normal(1, 0.1, len(source)) - broken).tolist()

    rows = [{"prompt": f"{at}", "source": ("code", "math", "chat")[at % 3]} for at in range(48)]
    sizes = {"max_steps": 30, "per_device_train_batch_size": 24, "max_completion_length": 1}
    trainer, _ = recorded(tmp_path, path, rows=rows, others=[verifier], reward_weights=[0, 0, 1], **sizes)
    trainer.train()
    (finding,) = QueryClient(path).explain("run").findings.itertuples()
    assert (finding.condition, finding.term) == ('attr(source) == "code"', "terms/verifier")


def test_conversations_and_a_reward_model(path, tmp_path, monkeypatch):
    monkeypatch.setenv("MY_API_KEY", "a-secret-value")
    prompt = [{"role": "system", "content": "Be brief\x00 a-secret-value"}, {"role": "user", "content": "2 + 2?"}]
    model = language_model.model(
        "AutoModelForSequenceClassification", num_labels=1, pad_token_id=END_OF_TEXT, **language_model.TINY
    )
    scores = []
    model.register_forward_hook(lambda _, __, output: scores.extend(output.logits[:, 0].tolist()))
    rows = [{"prompt": prompt, "source": "sums", "level": 2}]
    options = {"columns": "level"}
    trainer, noted = recorded(tmp_path, path, options, rows=rows, others=[model], num_generations=4, max_steps=2)
    trainer.train()
    stored = stored_episodes(path)
    assert list(stored) == [(prompt_id(prompt), number) for number in range(8)]
    for (episode, _), one, score in zip(stored.values(), noted, scores, strict=True):
        assert episode.texts["prompt"] == "system: Be brief\ufffd <REDACTED>\n\nuser: 2 + 2?"
        assert (episode.texts["completion"], episode.attributes) == (one["text"][0]["content"], {"level": 2})
        assert episode.results["terms/metrana-test-model"] == score
        assert episode.results["episode_reward"] == pytest.approx(one["letters"] + 0.2 + score)


def test_resuming_from_a_checkpoint_replaces_what_came_after_it(path, tmp_path):
    first, before = recorded(tmp_path, path, max_steps=4, save_strategy="steps", save_steps=2)
    first.train()
    second, after = recorded(tmp_path, path, max_steps=5)
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2"))
    assert_stored(path, before[:8] + after, 2)
    assert run_series(path, "total_env_steps") == {step: 4 * step for step in range(1, 6)}


def test_a_batch_that_is_used_twice_is_stored_once_and_training_is_unchanged(path, tmp_path):
    settings = {"num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 0.1}
    trainer, noted = recorded(tmp_path, path, **settings)
    trainer.train()
    assert_stored(path, noted, 2)
    plain, unrecorded = trainer_of(tmp_path, **settings)
    plain.train()
    assert len(noted) == 16 and noted == unrecorded


def test_two_ranks_are_gathered_into_one_run(path, tmp_path):
    local = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    local |= {"RES_OPTIONS": "attempts:0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.callbacks.grpo", str(tmp_path)]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env={**os.environ, **local, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    parts = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    assert parts[0][0]["prompt"] == parts[1][0]["prompt"], "no group was spread over the ranks"
    assert_stored(path, [one for start in (0, 3, 6) for part in parts for one in part[start : start + 3]], 6)


def test_a_fault_warns_once_and_training_goes_on(path, tmp_path):
    trainer, noted = trainer_of(tmp_path)
    with metrana.init("run", store=path) as run:
        trainer.add_callback(MetranaGRPOCallback(trainer, run))
    with pytest.warns(MetranaWarning, match="closed") as caught:
        trainer.train()
    assert [warning.category for warning in caught].count(MetranaWarning) == 1
    assert len(noted) == 12


def test_misuse_is_refused(tmp_path):
    with pytest.raises(MetranaValidationError, match="GRPOTrainer, not str"):
        MetranaGRPOCallback("run")
    with pytest.raises(TypeError, match="run_nme"):
        MetranaGRPOCallback(trainer_of(tmp_path)[0], run_nme="run")


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.callbacks.trl", tmp_path, monkeypatch)
    language_model.model(**language_model.TINY).save_pretrained(tmp_path / "model")
    language_model.tokenizer().save_pretrained(tmp_path / "model")
    run_example("trl_sums.py", tmp_path, monkeypatch, "--model", tmp_path / "model", "--steps", 1)
    printed = capsys.readouterr().out
    assert "terms/correct:last" in printed and "large" in printed
