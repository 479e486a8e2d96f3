"""The callback under the real `GRPOTrainer`, against scripted completions and rewards."""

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
from tests.conformance.comparison import Episode, assert_stored, run_series, stored_events
from tests.docs.pages import ROOT
from tests.support import browser, language_model
from tests.support.in_process import assert_docstrings_run, run_example
from tests.support.parts import missing_part

pytestmark = [pytest.mark.training, pytest.mark.filterwarnings("ignore:You are using .* an experimental feature")]


@pytest.fixture(scope="module", autouse=True)
def _libraries():
    """Imported late, so that collecting the quick tests does not load them."""
    global MetranaGRPOCallback, grpo, prompt_id
    from metrana.callbacks.trl import MetranaGRPOCallback, prompt_id
    from tests.conformance import grpo


def recorded(trainer, store, **options):
    trainer.add_callback(callback := MetranaGRPOCallback(trainer, run_name="run", store=store, strict=True, **options))
    return callback


def assert_completions(store, noted, group_size=2, run="run"):
    episodes, numbers = {False: {}, True: {}}, Counter()
    for start in range(0, len(noted), group_size):
        group = noted[start : start + group_size]
        for one in group:
            key = prompt_id(one["prompt"]), numbers[one["prompt"]]
            numbers[one["prompt"]] += 1
            episodes[one["evaluation"]][key] = expected_episode(one, group)
    for evaluation, expected in episodes.items():
        if expected:
            assert_stored(store, expected, run=run, evaluation=evaluation)
    taken = Counter(one["rl_step"] for one in noted if not one["evaluation"])
    assert run_series(store, "total_env_steps", run=run) == dict(zip(taken, np.cumsum([*taken.values()]), strict=True))


def expected_episode(one, group):
    (row,), serial = (row for row in grpo.ROWS if row["prompt"] == one["prompt"]), one["serial"]
    texts = {"prompt": one["prompt"], "completion": grpo.text_of(serial)}
    texts |= {} if serial % 2 else {"extra/verdict": f"verdict {serial}"}
    results = {
        "episode_length": 1,
        "episode_truncated": grpo.is_cut_off(serial),
        "completion_length": len(texts["completion"]) + (not grpo.is_cut_off(serial)) - grpo.MASKED_TOKENS,
        "prompt_length": len(one["prompt"]),
        "mean_logprob": -0.5,
        "extra/serial": serial,
    }
    if (score := grpo.score_of(row["source"], serial)) is not None:
        scores = [grpo.score_of(row["source"], other["serial"]) for other in group]
        results |= {"terms/score": score, "episode_reward": score, "advantage": score - statistics.mean(scores)}
        results |= {"group_reward_std": statistics.stdev(scores)} if one is group[0] else {}
    if row["source"] == "sums":
        results |= {"terms/judge": 1, "unweighted/judge": 2, "episode_reward": score + 1}
    attributes = {key: row[key] for key in ("source", "level") if row[key] is not None}
    return Episode(
        steps={} if score is None else {"reward": {0: results["episode_reward"]}},
        results=results,
        rl_steps=[one["rl_step"]],
        attributes=attributes | ({"eval_dataset": "held_out"} if one["evaluation"] else {}),
        texts=texts,
    )


def first_group(store):
    with QueryClient(store) as client:
        name = client.fetch_rl_episodes("run")["environment_id"][0]
        return [client.fetch_episode("run", name, number) for number in range(2)]


def test_every_completion_is_stored_and_the_questions_are_one_call(store, tmp_path):
    trainer, noted = grpo.scripted_trainer(tmp_path, max_steps=4, eval_strategy="steps", eval_steps=3, logging_steps=2)
    recorded(trainer, store)
    trainer.train()
    trainer.evaluate()  # after the run has been closed
    assert len(noted) == 4 * 4 + 3 * 4
    assert_completions(store, noted)
    logged = {entry["step"]: entry["reward"] for entry in trainer.state.log_history if "reward" in entry}
    assert run_series(store, "train/reward") == logged
    assert list(run_series(store, "eval/held_out_reward")) == [3, 4]

    with QueryClient(store) as client:
        assert client.fetch_runs(attributes=["sys/status"])["sys/status"].tolist() == ["finished"]
        flat = client.fetch_rl_episodes("run", filter="group_reward_std:last == 0", texts="prompt")
        steps = [one["rl_step"] for one in noted[::2] if one["prompt"] == "Anything goes"]
        assert flat[["prompt", "last_rl_step"]].values.tolist() == [["Anything goes", step] for step in steps]
        pooled = client.fetch_rl_envs("run", at=RLStepRange(steps[0], steps[0]), filter="episode_reward:std == 0")
        assert pooled["environment_id"].tolist() == [prompt_id("Anything goes")]


@pytest.mark.parametrize(
    ("first", "second", "settings", "teaches"),
    [
        ([0.1, 0.3], [0.2, 0.0], {}, False),
        ([1, 0], [0, 2], {"reward_weights": [1, 0.5]}, False),
        ([1, 0], [0, 2], {"reward_weights": [1, 0.5], "multi_objective_aggregation": "normalize_then_sum"}, True),
        ([1, 0], [0, 1], {"multi_objective_aggregation": "normalize_then_sum"}, False),
    ],
)
def test_a_group_has_no_spread_exactly_if_it_taught_nothing(store, tmp_path, first, second, settings, teaches):
    rewards = [lambda given=given, **_: given for given in (first, second)]
    trainer = grpo.plain_trainer(tmp_path, rewards, grpo.ROWS, max_steps=1, per_device_train_batch_size=2, **settings)
    recorded(trainer, store)
    trainer.train()
    one, other = (episode.results for episode in first_group(store))
    assert one["episode_reward"] == other["episode_reward"]
    assert (one["group_reward_std"] > 0) == (one["advantage"] != other["advantage"]) == teaches
    if teaches:
        assert one["normalized_reward"] == -other["normalized_reward"] == pytest.approx(0.5**1.5, abs=1e-3)


def test_a_conversation_with_an_environment_a_reward_model_and_secrets(store, tmp_path, monkeypatch):
    from transformers import ByT5Tokenizer, LlamaConfig, LlamaForSequenceClassification

    def leaky(log_extra, **_):
        log_extra("seen", [{"shell": "a-secret-value", "calls": [("a-secret-value",)], "code": np.int64(3)}] * 2)
        return [0, 0]

    class Riddles:
        def reset(self, **_):
            return f" Riddle {id(self)}"

    monkeypatch.setenv("MY_API_KEY", "a-secret-value")
    prompt = [{"role": "system", "content": "Be brief\x00 a-secret-value"}, {"role": "user", "content": "2 + 2?"}]
    critic = LlamaForSequenceClassification(LlamaConfig(**grpo.TINY, pad_token_id=0, num_labels=1))
    critic.config._name_or_path, scores = "critic", []
    critic.register_forward_hook(lambda _, __, output: scores.extend(output.logits[:, 0].tolist()))
    rows = [{"prompt": prompt, "setup": {"command": "export KEY=a-secret-value"}, "unwanted": 1}]
    arguments = {"reward_processing_classes": [None, ByT5Tokenizer(chat_template="{{ messages | length }}")]}
    sizes = {"max_steps": 1, "per_device_train_batch_size": 2, "run_name": "a-secret-value"}
    trainer = grpo.plain_trainer(
        tmp_path, [leaky, critic], rows, arguments=arguments | {"environment_factory": Riddles}, **sizes
    )
    recorded(trainer, store, columns="setup")
    trainer.train()
    for episode, score in zip(first_group(store), scores, strict=True):
        assert episode.environment == prompt_id(prompt)
        assert episode.texts["prompt"].startswith("system: Be brief\ufffd <REDACTED>\n\nuser: 2 + 2? Riddle ")
        assert episode.texts["extra/seen/shell"] == "<REDACTED>"
        assert episode.texts["extra/seen/calls"] == '[["<REDACTED>"]]'
        assert episode.attributes == {"setup/command": "export KEY=<REDACTED>"}
        assert (np.float32(episode.results["terms/critic"]), episode.results["extra/seen/code"]) == (score, 3)
    with QueryClient(store) as client:
        assert client.fetch_runs(attributes=["config/trl/run_name"])["config/trl/run_name"].tolist() == ["<REDACTED>"]


def test_rows_with_images_keep_the_id_of_their_prompt(store, tmp_path):
    from PIL import Image

    def rollout(prompts, trainer):
        assert prompts[0][0]["content"][0]["type"] == "image"
        return {"prompt_ids": [[5]] * 4, "completion_ids": [[6, 1]] * 4, "logprobs": [[0.0, 0.0]] * 4}

    prompt = [{"role": "user", "content": "What is this?"}]
    rows = [{"prompt": prompt, "image": Image.new("RGB", (2, 2), colour)} for colour in ("red", "blue")]
    trainer = grpo.plain_trainer(tmp_path, lambda **_: [0, 1] * 2, rows, arguments={"rollout_func": rollout})
    with metrana.init("run", store=store) as run:
        trainer.add_callback(MetranaGRPOCallback(trainer, run, strict=True))
        trainer.model.train()
        trainer._prepare_inputs([dict(row) for row in rows for _ in range(2)])  # this model cannot learn from images
    with QueryClient(store) as client:
        images = [client.fetch_episode("run", prompt_id(prompt), number).attributes["image"] for number in range(4)]
    assert images[0] == images[1] != images[2] == images[3]


@pytest.mark.parametrize(("checkpoint", "given_run"), [(2, False), (2, True), (0, False)])
def test_a_resume_from_an_earlier_checkpoint_and_a_restart(store, tmp_path, checkpoint, given_run):
    first, before = grpo.scripted_trainer(tmp_path, save_strategy="steps", save_steps=2, eval_on_start=not checkpoint)
    recorded(first, store)
    first.train()
    second, after = grpo.scripted_trainer(tmp_path, 1000, max_steps=4, eval_on_start=not checkpoint)
    if given_run:
        second.add_callback(
            callback := MetranaGRPOCallback(second, metrana.init("run", store=store, resume_strategy="allow"))
        )
    else:
        callback = recorded(second, store, **({} if checkpoint else {"resume_strategy": "allow"}))
    second.train(resume_from_checkpoint=str(tmp_path / "checkpoint-2") if checkpoint else None)
    callback.run.close()
    assert_completions(store, before[: 4 * checkpoint] + after)
    assert ((2, "checkpoint", str(tmp_path / "checkpoint-2")) in stored_events(store)) == (checkpoint == 2)


def test_the_batch_of_a_step_that_crashes_is_stored(store, tmp_path):
    trainer, noted = grpo.scripted_trainer(tmp_path)
    callback, trainer.compute_loss = recorded(trainer, store), lambda *_, **__: 1 / 0
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    callback.run.close()
    assert_completions(store, noted)


def test_a_batch_that_is_used_twice_is_stored_once_and_training_is_unchanged(store, tmp_path):
    def trained(record):
        settings = {"num_iterations": 2, "gradient_accumulation_steps": 2, "max_steps": 4, "learning_rate": 0.1}
        trainer, noted = grpo.scripted_trainer(tmp_path, **settings)
        record(trainer)
        trainer.train()
        return noted, trainer.model.lm_head.weight.tolist()

    noted, weights = trained(lambda trainer: recorded(trainer, store))
    assert len(noted) == 16 and (noted, weights) == trained(lambda trainer: None)
    assert_completions(store, noted)


def test_data_parallel_ranks_are_gathered_and_tensor_parallel_ones_counted_once(store, tmp_path):
    local = {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    local |= {"RES_OPTIONS": "attempts:0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-m", "tests.conformance.grpo", str(tmp_path)]
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env={**os.environ, **local, "RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(600) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    data, tensor = (
        [json.loads((tmp_path / f"{name}-{at}.json").read_text()) for at in "01"] for name in ("data", "tensor")
    )
    assert_completions(
        store, [one for start in (0, 2, 4) for part in data for one in part[start : start + 2]], 4, "data"
    )
    assert tensor[0] == tensor[1]
    assert_completions(store, tensor[0], run="tensor")


def test_explain_names_the_source_whose_reward_fell(store, tmp_path):
    random = np.random.default_rng(0)

    def verifier(source, trainer_state, **_):
        broken = (np.array(source) == "code") & (trainer_state.global_step >= 24)
        return (random.normal(1, 0.1, len(source)) - broken).tolist()

    rows = [{"prompt": f"{at}", "source": ("code", "math", "chat")[at % 3]} for at in range(48)]
    sizes = {"max_steps": 30, "per_device_train_batch_size": 24, "max_completion_length": 1}
    recorded(trainer := grpo.plain_trainer(tmp_path, [verifier, grpo.judge], rows, **sizes), store)
    trainer.train()
    (finding,) = QueryClient(store).explain("run").findings.itertuples()
    assert finding.condition == 'attr(source) == "code"'


def test_a_fault_warns_once_and_training_goes_on(store, tmp_path):
    trainer, noted = grpo.scripted_trainer(tmp_path)
    with metrana.init("run", store=store) as run:
        trainer.add_callback(MetranaGRPOCallback(trainer, run))
    with pytest.warns(MetranaWarning, match="closed") as caught:
        trainer.train()
    assert [warning.category for warning in caught].count(MetranaWarning) == 1
    assert len(noted) == 12


def test_misuse_is_refused(tmp_path):
    with pytest.raises(MetranaValidationError, match="GRPOTrainer, not str"):
        MetranaGRPOCallback("run")
    with pytest.raises(TypeError, match="run_nme"):
        MetranaGRPOCallback(grpo.scripted_trainer(tmp_path)[0], run_nme="run")


def test_the_examples_run(tmp_path, monkeypatch, capsys):
    assert_docstrings_run("metrana.callbacks.trl", tmp_path, monkeypatch)
    language_model.model(**language_model.TINY).save_pretrained(tmp_path / "model")
    language_model.tokenizer().save_pretrained(tmp_path / "model")
    run_example("trl_sums.py", tmp_path, monkeypatch, "--model", tmp_path / "model", "--steps", 1)
    printed = capsys.readouterr().out
    assert "terms/correct:last" in printed and "large" in printed


@pytest.mark.filterwarnings("ignore::metrana.MetranaWarning")
def test_the_portal_shows_every_prompt_and_its_completions(tmp_path):
    if browser.find_chromium() is None:
        missing_part(browser.HOW_TO_GET_CHROMIUM)
    from tests.server import driving, panels, test_every_panel  # only this test needs Playwright

    trainer, noted = grpo.scripted_trainer(tmp_path, max_steps=4, eval_strategy="steps", eval_steps=4)
    recorded(trainer, store := tmp_path / "metrana.db")
    trainer.train()
    with browser.serving(store) as link, browser.chromium() as chromium:
        portal, state = driving.Portal(chromium.new_page(), link), {"view": "completions", "run": "run"}
        visit = panels.Visit("trl", state, {"prompts", "completions", "generation"})
        test_every_panel.test_picture_csv_and_python_agree(portal, visit)
        listed = {prompt: cells for prompt, *cells in portal.rows("prompts")}
        for row in grpo.ROWS:
            own = [one for one in noted if one["prompt"] == row["prompt"] and not one["evaluation"]]
            scores = [expected_episode(one, own).results.get("episode_reward") for one in own]
            mean, count, unscored = listed.pop(row["prompt"])
            assert (count, unscored) == (str(len(own)), str(scores.count(None)))
            assert None in scores or float(mean) == pytest.approx(statistics.mean(scores), abs=1e-3)
            portal.open(**state, env=prompt_id(row["prompt"]))
            ranked = sorted(zip(own, scores, strict=True), key=lambda pair: (pair[0]["rl_step"], -(pair[1] or 0)))
            texts = portal.page.locator(".completion pre").all_text_contents()
            assert texts == [grpo.text_of(one["serial"]) for one, _ in ranked]
        assert not listed
        portal.open(**state, data="evaluation")
        assert {row[0] for row in portal.rows("prompts")} == {row["prompt"] for row in grpo.ROWS[:2]}
