"""Storing completions as episodes of one step, in the environments of their prompts."""

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

from metrana import Run
from metrana.model.attributes import StoredAttribute
from metrana.recording import Recorder
from metrana.write.control import control_of
from metrana.write.traces.media_calls import MAX_TEXT_LENGTH

from ._trl_completions import Completion

_UNSTORABLE = re.compile("[\x00\ud800-\udfff]")  # a model can write any character


class CompletionWriter:
    """Writes batches to one run. Training and evaluation share each prompt's episode numbers."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self._attribute_paths: set[str] = set()  # all so far: a value would otherwise hold for the next row too

    def write(self, completions: Sequence[Completion], rl_step: int, evaluation: bool) -> None:
        numbered = list(zip(completions, self._number(completions, rl_step), strict=True))
        run, watch = self.recorder.run, self.recorder.guard.watch
        # A call takes each environment once, so it holds the prompts' first completions, or their second, and so on.
        turns: dict[int, dict[tuple[str, ...], list[tuple[Completion, int]]]] = defaultdict(lambda: defaultdict(list))
        seen: Counter[str] = Counter()
        for one, episode in numbered:
            turns[seen[one.env_id]][tuple(one.results)].append((one, episode))
            seen[one.env_id] += 1
        for turn in turns.values():
            for alike in turn.values():
                _write_results(run, alike, rl_step, evaluation)
        if not evaluation:
            self.recorder.count_steps(len(completions), rl_step)
        for name in dict.fromkeys(name for one in completions for name in one.texts):
            with watch(f"the text {name!r}"):
                having = [(one, episode) for one, episode in numbered if name in one.texts]
                texts = [_UNSTORABLE.sub("\ufffd", one.texts[name][:MAX_TEXT_LENGTH]) for one, _ in having]
                run.log_text(name, texts, rl_step, **_place(having, evaluation))
        self._attribute_paths.update(path for one in completions for path in one.attributes)
        logged: dict[str, dict[str, StoredAttribute]] = {}
        for one, episode in numbered:
            if self._attribute_paths and logged.get(one.env_id) != one.attributes:
                logged[one.env_id] = one.attributes
                unset = dict.fromkeys(sorted(self._attribute_paths))
                run.log_env_attributes(one.env_id, unset | one.attributes, episode, evaluation=evaluation)

    def _number(self, completions: Sequence[Completion], rl_step: int) -> list[int]:
        prompts = list(dict.fromkeys(one.env_id for one in completions))
        stored = dict(zip(prompts, control_of(self.recorder.run).last_positions(prompts), strict=True))
        if (latest := max(step or 0 for step, _ in stored.values())) > rl_step:
            raise ValueError(
                f"the trainer is at step {rl_step}, but the run has these prompts at {latest}. To evaluate an earlier "
                "model, give it a run of its own."
            )
        last = {name: -1 if episode is None else episode for name, (_, episode) in stored.items()}
        numbers = []
        for one in completions:
            last[one.env_id] += 1
            numbers.append(last[one.env_id])
        return numbers


def _write_results(run: Run, alike: list[tuple[Completion, int]], rl_step: int, evaluation: bool) -> None:
    results = {name: [one.results[name] for one, _ in alike] for name in alike[0][0].results}
    if "episode_reward" in results:
        run.log_rl_environment_step("reward", results["episode_reward"], rl_step, **_place(alike, evaluation))
    run.log_rl_episode(results, rl_step=rl_step, **_place(alike, evaluation))


def _place(numbered: list[tuple[Completion, int]], evaluation: bool) -> dict[str, Any]:
    ids, episodes = [one.env_id for one, _ in numbered], [episode for _, episode in numbered]
    return {"env_id": ids, "episode": episodes, "evaluation": evaluation}
