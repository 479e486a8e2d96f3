import hashlib
import json

import pandas as pd
import pytest

from metrana.query import QueryClient
from metrana.transfer import Transferred, copy_runs, import_path
from tests.transfer.support import curve, env_points, refused, write

SUM, GREETING = "What is 2 + 2?", "Gr\u00fc\u00df mich"
IDS = {text: "prompt-" + hashlib.sha256(text.encode()).hexdigest()[:12] for text in (SUM, GREETING)}


def rollouts(folder, step, *rows):
    records = (
        {"input": prompt, "output": output, "gts": 4, "score": score, "step": step, **extras}
        for prompt, output, score, extras in rows
    )
    return write(folder / f"{step}.jsonl", "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records))


def test_a_prompt_is_an_environment_and_each_completion_an_episode(store, database, tmp_path):
    folder = tmp_path / "grpo"
    rollouts(folder, 9, (SUM, "5", 0.0, {"acc": False, "pred": "5"}), (GREETING, "Hi\0", 0.5, {"acc": None}))
    rollouts(folder, 10, (SUM, "4", 1.0, {"acc": True, "pred": "4"}), (SUM, "?", -1, {"acc": False, "pred": None}))
    assert import_path(folder, store=store) == [Transferred("grpo", 11)]
    rollouts(folder, 11, (GREETING, "Hallo", 1.0, {"acc": None}))
    assert [import_path(folder, store=store)[0].points for _ in range(2)] == [2, 0]

    scores = [(SUM, 0, 9, 0), (SUM, 1, 10, 1), (SUM, 2, 10, -1), (GREETING, 0, 9, 0.5), (GREETING, 1, 11, 1)]
    expected = sorted((IDS[prompt], *rest) for prompt, *rest in scores)
    assert env_points(store, "grpo", "episode_reward") == expected
    assert env_points(store, "grpo", "reward", "ENVIRONMENT_STEP") == expected
    assert env_points(store, "grpo", "terms/acc") == [(IDS[SUM], 0, 9, 0), (IDS[SUM], 1, 10, 1), (IDS[SUM], 2, 10, 0)]
    copy_runs("grpo", store, database)
    with QueryClient(database) as client:
        right, blank, greeted = (
            client.fetch_episode("grpo", IDS[prompt], n) for prompt, n in ((SUM, 1), (SUM, 2), (GREETING, 0))
        )
    assert (right.texts, right.attributes) == ({"prompt": SUM, "completion": "4"}, {"gts": 4, "pred": "4"})
    assert blank.attributes.get("pred") is None
    assert greeted.texts == {"prompt": GREETING, "completion": "Hi\ufffd"}


@pytest.mark.parametrize(
    ("change", "cause"), [({"score": None}, "the number 'score'"), ({"step": -1}, "'step' must be")]
)
def test_a_record_that_is_no_rollout_is_refused(database, tmp_path, change, cause):
    with refused(database, rf"1\.jsonl, line 2: .*{cause}"):
        import_path(rollouts(tmp_path / "run", 1, (SUM, "4", 1, {}), (SUM, "4", 1, change)), store=database)


@pytest.mark.filterwarnings("error::metrana.MetranaWarning")
def test_a_trl_output_folder_gives_its_curves_and_its_completions(database, tmp_path):
    history = [{"step": 1, "reward": 0.5}, {"step": 2, "reward": 0.75}]
    write(tmp_path / "out" / "trainer_state.json", json.dumps({"log_history": history}))
    (folder := tmp_path / "out" / "completions").mkdir()
    for step in (1, 2):
        table = {"step": step, "prompt": SUM, "completion": ["4", "5"], "right": [1.0, None], "advantage": [0.5, -0.5]}
        pd.DataFrame(table).to_parquet(folder / f"completions_{step:05d}.parquet")
    assert [import_path(tmp_path / "out", store=database) for _ in range(2)] == [
        [Transferred("out", n)] for n in (8, 0)
    ]
    assert curve(database, "out", "reward") == {1: 0.5, 2: 0.75}
    assert env_points(database, "out", "terms/right") == [(IDS[SUM], 0, 1, 1), (IDS[SUM], 2, 2, 1)]
    assert env_points(database, "out", "advantage", columns=["value"]) == [(0.5,), (-0.5,)] * 2
    with QueryClient(database) as client:
        assert client.fetch_episode("out", IDS[SUM], 3).texts == {"prompt": SUM, "completion": "5"}
