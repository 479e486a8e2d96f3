"""A language model's completions as episodes of one step, in the environments of their prompts."""

import json
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from metrana import Run
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.recording import Recorder
from metrana.write.control import control_of
from metrana.write.traces.media_calls import MAX_TEXT_LENGTH

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")  # a model can write any character


@dataclass
class Completion:
    """Plain data, which can be sent from one rank to another. `results` lacks `episode_reward` if nothing scored it."""

    env_id: str
    prompt: str
    text: str
    results: dict[str, float]
    attributes: Mapping[str, Any]


def as_text(content: Any) -> str:
    """Text as it is, and a conversation with a paragraph for each message."""
    if isinstance(content, str):
        return content
    return "\n\n".join(map(_message, content))


def _message(message: Mapping[str, Any]) -> str:
    content = message.get("content") or ""
    if not isinstance(content, str):
        content = "".join(part.get("text") or f"<{part.get('type')}>" for part in content)
    others = {key: value for key, value in message.items() if key not in ("role", "content") and value}
    lines = [f"{key}: {json.dumps(value, ensure_ascii=False, default=str)}" for key, value in sorted(others.items())]
    return "\n".join([f"{message.get('role')}: {content}", *lines])


def reward_results(names: Sequence[str], weights: Sequence[float], rewards: Sequence[Any]) -> dict[str, float]:
    """One completion's terms and their sum. As for the trainer, None and NaN say that a function does not apply."""
    results, terms = {}, []
    for name, weight, reward in zip(names, weights, rewards, strict=True):
        if reward is not None and not math.isnan(value := float(reward)):
            terms.append(weight * value)
            results[f"terms/{name}"] = terms[-1]
            if weight != 1:
                results[f"unweighted/{name}"] = value
    return {**results, "episode_reward": sum(terms)} if terms else {}


def add_group_spread(completions: Sequence[Completion], group_size: int) -> None:
    """Give each group's first completion the deviation of the group's rewards, which is exactly 0 if they are equal."""
    for start in range(0, len(completions), group_size):
        group = completions[start : start + group_size]
        rewards = [one.results["episode_reward"] for one in group if "episode_reward" in one.results]
        if len(rewards) > 1 and all(map(math.isfinite, rewards)):
            group[0].results["group_reward_std"] = statistics.stdev(rewards)


def write_completions(recorder: Recorder, completions: Sequence[Completion], rl_step: int, evaluation: bool) -> None:
    """Training and evaluation share each prompt's episode numbers, since they share its attributes."""
    run, ids = recorder.run, [one.env_id for one in completions]
    prompts = list(dict.fromkeys(ids))
    stored = dict(zip(prompts, control_of(run).last_positions(prompts), strict=True))
    if (latest := max(step or 0 for step, _ in stored.values())) > rl_step:
        raise ValueError(
            f"the trainer is at step {rl_step}, but the run has these prompts at {latest}. To resume from a "
            "checkpoint, pass rewind_to_rl_step to metrana.init."
        )
    unused = {name: 0 if episode is None else episode + 1 for name, (_, episode) in stored.items()}
    # A call takes each environment once, so it holds the prompts' first completions, or their second, and so on.
    calls: list[dict[tuple[str, ...], list[tuple[Completion, int]]]] = []
    episodes, seen = [], dict.fromkeys(prompts, 0)
    for one in completions:
        turn = seen[one.env_id]
        seen[one.env_id] += 1
        episodes.append(unused[one.env_id] + turn)
        if turn == len(calls):
            calls.append(defaultdict(list))
        calls[turn][tuple(one.results)].append((one, episodes[-1]))
    for call in calls:
        for alike in call.values():
            _write_results(run, alike, rl_step, evaluation)
    place: dict[str, Any] = {"episode": episodes, "env_id": ids, "evaluation": evaluation}
    run.log_text("prompt", [_storable(one.prompt) for one in completions], rl_step, **place)
    run.log_text("completion", [_storable(one.text) for one in completions], rl_step, **place)
    if not evaluation:
        total = int(control_of(run).last_value(TOTAL_ENV_STEPS) or 0) + len(completions)
        recorder.log_total_env_steps(total, rl_step)
    known: dict[str, Mapping[str, Any]] = {}
    for one, episode in zip(completions, episodes, strict=True):
        if one.attributes and known.get(one.env_id) != one.attributes:
            known[one.env_id] = one.attributes
            run.log_env_attributes(one.env_id, one.attributes, episode)


def _write_results(run: Run, alike: list[tuple[Completion, int]], rl_step: int, evaluation: bool) -> None:
    ids = [one.env_id for one, _ in alike]
    place: dict[str, Any] = {"episode": [episode for _, episode in alike], "env_id": ids, "evaluation": evaluation}
    results = {name: [one.results[name] for one, _ in alike] for name in alike[0][0].results}
    if "episode_reward" in results:
        run.log_rl_environment_step("reward", results["episode_reward"], rl_step, **place)
    run.log_rl_episode(results, rl_step=rl_step, **place)


def _storable(text: str) -> str:
    return _UNSTORABLE.sub("\ufffd", text[:MAX_TEXT_LENGTH])
