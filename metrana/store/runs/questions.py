"""All that a link can ask of a store, by name.

A question is a function of a connection and of JSON values, whose answer is a JSON value. It must be safe to ask
twice. A team's server relies on two of its arguments: `run`, a run's uid, by which it decides who may ask, and
`writer`, a writer's uid, which it binds to its user. What a writer asks, an offline folder must answer too: see
`metrana.store.offline.answers`.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from metrana.store.runs import opening, resuming

# For a lock, while a run is being opened: there is no writer yet whose batches could be spooled.
_OPENING_PATIENCE_SECS = 120.0


class Question(NamedTuple):
    answer: Callable[..., Any]
    writes: bool = False
    patience_secs: float | None = None  # for the store's lock, if not as long as for a batch


QUESTIONS = {
    question.answer.__name__: question
    for question in (
        Question(opening.create_run, True, _OPENING_PATIENCE_SECS),
        Question(opening.resume_run, True, _OPENING_PATIENCE_SECS),
        Question(opening.replay_resume, True, _OPENING_PATIENCE_SECS),
        Question(opening.read_delivered, False, _OPENING_PATIENCE_SECS),
        Question(opening.read_silence, False, _OPENING_PATIENCE_SECS),
        Question(opening.settle_rewind, True, _OPENING_PATIENCE_SECS),
        Question(resuming.describe_run),
        Question(resuming.read_positions),
        Question(resuming.take_streams, True),
        Question(resuming.read_environments),
        Question(resuming.read_cut_off_episodes),
        Question(resuming.read_last_points),
        Question(resuming.read_result_series),
        Question(resuming.read_for_outage),  # never of an offline folder
    )
}
