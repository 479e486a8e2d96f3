"""A language model's completions, as verl and TRL dump them: a file for each training step.

A prompt is an environment, and each completion an episode of one step.
"""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from metrana.model.attributes import StoredAttribute
from metrana.model.clock import now_micros
from metrana.model.limits import MAX_POSITION
from metrana.model.prompts import as_text, prompt_id
from metrana.model.series import Scale
from metrana.store.public_tables import WHOLE_EPISODE
from metrana.store.records.batch import Batch
from metrana.store.records.episode_media import Text, Texts
from metrana.transfer.chunks import ABSENT, NO_TIME, POINT, Chunk
from metrana.transfer.files.parquet import parquet_file
from metrana.transfer.files.text_files import as_float
from metrana.transfer.job import Feed, Job
from metrana.transfer.problems import Place
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import check_text
from metrana.write.traces.blocks import named
from metrana.write.traces.media_calls import MAX_TEXT_LENGTH

TRL_NAME = re.compile(r"completions_\d+\.parquet")
_TEXTS = (named("prompt", None), named("completion", None))
_NEVER_TERMS = ("gts", "uid", "request_id")  # the right answer and the ids can be numbers too

_Result = tuple[str, Scale, float]


class _Completion(NamedTuple):
    line: int
    step: int
    prompt: str
    text: str
    results: list[_Result]
    attributes: dict[str, object]


def read_verl(files: Sequence[Path], job: Job) -> None:
    _read(files, job, _verl_completions, "line", "episode_reward")


def read_trl(files: Sequence[Path], job: Job) -> None:
    """Its files hold each reward function's value, but neither their weights nor the total."""
    _read(files, job, _trl_completions, "row", "advantage")


def _read(
    files: Sequence[Path], job: Job, parse: Callable[[Path, Place, Job], Iterator[_Completion]], unit: str, counted: str
) -> None:
    """`counted` is a result that every completion has."""
    counts: dict[int, int] = {}  # of each environment's episodes
    for path in sorted(files, key=lambda path: (len(path.name), path.name)):
        completions = list(parse(path, place := Place(path, unit), job))
        series = job.codebook.series_code(place, None, counted, Scale.EPISODE)
        with Feed(job, place, "replace") as feed:
            feed.adjust = partial(_as_episodes, completions, series, counts, place, job)
            feed.add(np.array(list(_points(completions, place, job)), dtype=POINT))


def _verl_completions(path: Path, place: Place, job: Job) -> Iterator[_Completion]:
    for line, record in job.objects(path):
        prompt, text, score, step = (record.pop(key, None) for key in ("input", "output", "score", "step"))
        if not (isinstance(prompt, str) and isinstance(text, str) and isinstance(score, int | float)):
            raise place.error("a rollout of verl needs the texts 'input' and 'output', and the number 'score'", line)
        results = [("reward", Scale.ENV_STEP, score), ("episode_reward", Scale.EPISODE, score)]
        yield _completion(line, step, prompt, text, results, record, place)


def _trl_completions(path: Path, place: Place, job: Job) -> Iterator[_Completion]:
    with parquet_file(path) as file:
        records = file.read(use_threads=False).to_pylist()
    job.advance(path.stat().st_size)
    for row, record in enumerate(records):
        try:
            prompt, text = (_conversation_text(record.pop(key)) for key in ("prompt", "completion"))
            results = [("advantage", Scale.EPISODE, float(record.pop("advantage")))]
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            cause = "a completion of TRL needs the texts 'prompt' and 'completion', and the number 'advantage'"
            raise place.error(cause, row) from error
        # TRL writes NaN for a reward function that does not apply to a completion.
        others = {key: value for key, value in record.items() if key != "step" and value == value}
        yield _completion(row, record.get("step"), prompt, text, results, others, place)


def _conversation_text(content: Any) -> str:
    """Messages that differ in their fields are saved as JSON."""
    return as_text(content if isinstance(content, str) else [json.loads(m) if type(m) is str else m for m in content])


def _completion(
    line: int, step: object, prompt: str, text: str, results: list[_Result], others: dict[str, object], place: Place
) -> _Completion:
    """The other numbers of a record are reward terms, and the rest attributes."""
    step = int(step) if isinstance(step, float) and step.is_integer() else step
    if type(step) is not int or not 0 <= step <= MAX_POSITION:
        raise place.error("'step' must be a whole number from 0 to 2^53", line)
    terms = {key: value for key, value in others.items() if isinstance(value, int | float) and key not in _NEVER_TERMS}
    results = results + [(f"terms/{key}", Scale.EPISODE, terms[key]) for key in sorted(terms)]
    # A null is kept, so that the value of the prompt's previous completion does not carry over.
    return _Completion(line, step, prompt, text, results, {key: others[key] for key in others if key not in terms})


def _points(completions: list[_Completion], place: Place, job: Job) -> Iterator[tuple[float, ...]]:
    """In place of its episode, which depends on the other files, a point has the index of its completion."""
    for index, completion in enumerate(completions):
        environment = job.codebook.environments.of(prompt_id(completion.prompt))
        for name, scale, value in completion.results:
            series = job.codebook.series_code(place, completion.line, name, scale)
            env_step = ABSENT if scale is Scale.EPISODE else 0
            yield series, environment, index, env_step, completion.step, NO_TIME, as_float(value), completion.line


def _as_episodes(
    completions: list[_Completion], counted: int, counts: dict[int, int], place: Place, job: Job, fresh: Chunk
) -> Chunk:
    """Number the new completions within their prompts, and store their texts and attributes."""
    target, codebook, episodes = job.target(), job.codebook, np.zeros(len(completions), int)
    texts, versions = list[Text](), list[tuple[str, str, int, int, StoredAttribute]]()
    for index, environment in fresh[fresh["series"] == counted][["episode", "environment"]].tolist():
        if environment not in counts:
            counts[environment] = 0 if target.is_new else len(target.stored(codebook, counted, environment))
        episodes[index] = episode = counts[environment]
        counts[environment] += 1
        completion, name = completions[index], codebook.environments.keys[environment]
        with place.blamed(completion.line):
            for kind, written in zip(_TEXTS, (completion.prompt, completion.text), strict=True):
                # A model can write any character, and a store cannot hold these.
                text = check_text(kind.metric, re.sub("[\x00\ud800-\udfff]", "\ufffd", written), MAX_TEXT_LENGTH)
                at = (name, episode, 0, kind.digest, WHOLE_EPISODE, kind.metric, kind.labels_json, completion.step)
                texts.append(Text(*at, now_micros(), text))
            attributes = flatten_attributes(completion.attributes, lenient=True)
        versions += ((name, path, episode, completion.step, value) for path, value in attributes.items())
    target.writer.write_env_attributes(versions)
    target.writer.write(Batch(Texts(texts)))
    fresh["episode"] = episodes[fresh["episode"]]
    return fresh
