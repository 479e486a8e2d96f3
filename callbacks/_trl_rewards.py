"""Seeing each batch that a `GRPOTrainer` scores, with what every reward function gave it."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from trl.trainer.utils import is_async_callable

from metrana.recording.known_versions import require_known_version

# What the trainer gives a reward function besides the data set's columns.
_NOT_COLUMNS = frozenset(
    {"prompt", "prompts", "completion", "completions", "completion_ids"}
    | {"trainer_state", "log_extra", "log_metric", "environments"}
)


class Scored(NamedTuple):
    """This rank's part of a batch. Each list has an entry for each completion."""

    prompts: list[Any]
    completions: list[Any]
    completion_ids: list[list[int]]
    columns: dict[str, list[Any]]
    rewards: list[list[Any]]  # a list for each reward function


def watch_rewards(trainer: Any, receive: Callable[[Scored], None]) -> None:
    """Have `receive` called once for each batch. The trainer gets the same rewards as before."""
    if any(isinstance(function, torch.nn.Module) for function in trainer.reward_funcs):
        _watch_scoring(trainer, receive)
    else:
        _watch_functions(trainer, receive)


def _watch_functions(trainer: Any, receive: Callable[[Scored], None]) -> None:
    answers: dict[int, list[Any]] = {}
    batch: Any = None

    def note(index: int, arguments: dict[str, Any], rewards: Any) -> list[Any]:
        nonlocal batch
        if batch is not arguments["prompts"]:  # a function may have raised in the middle of the previous one
            answers.clear()
        batch, answers[index] = arguments["prompts"], list(rewards)
        if len(answers) == len(trainer.reward_funcs):
            texts = (arguments[name] for name in ("prompts", "completions", "completion_ids"))
            columns = {name: values for name, values in arguments.items() if name not in _NOT_COLUMNS}
            receive(Scored(*texts, columns, [answers[at] for at in sorted(answers)]))  # type: ignore[call-arg]
        return answers[index]

    def watched(index: int, function: Any) -> Any:
        def plain(**arguments: Any) -> Any:
            return note(index, arguments, function(**arguments))

        async def awaiting(**arguments: Any) -> Any:
            return note(index, arguments, await function(**arguments))

        return functools.update_wrapper(awaiting if is_async_callable(function) else plain, function, updated=())

    # A new list, since the trainer keeps the very list that the user gave it.
    trainer.reward_funcs = [watched(index, function) for index, function in enumerate(trainer.reward_funcs)]


def _watch_scoring(trainer: Any, receive: Callable[[Scored], None]) -> None:
    """A reward model is given only tokens, so no public hook shows its batch."""
    require_known_version("trl", "Recording a reward model")
    score = trainer._calculate_rewards

    def watched(inputs: Any, prompts: Any, completions: Any, completion_ids: Any) -> Any:
        everyones = score(inputs, prompts, completions, completion_ids)
        own = everyones[trainer.accelerator.process_index * len(prompts) :][: len(prompts)]
        columns = {name: [row.get(name) for row in inputs] for name in inputs[0] if name not in _NOT_COLUMNS}
        receive(Scored(prompts, completions, completion_ids, columns, own.T.tolist()))
        return everyones

    trainer._calculate_rewards = watched
