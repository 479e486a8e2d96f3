"""verl's rollout files, `<step>.jsonl`. A prompt is an environment, and each completion an episode of one step."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.clock import now_micros
from metrana.model.limits import MAX_POSITION
from metrana.model.prompts import prompt_id
from metrana.model.series import Scale
from metrana.store.records.batch import Batch
from metrana.store.records.episode_media import Text, Texts
from metrana.store.tables import WHOLE_EPISODE
from metrana.transfer.chunks import ABSENT, NO_TIME, POINT, Chunk
from metrana.transfer.files.text_files import as_float
from metrana.transfer.import_job import Feed, Job
from metrana.transfer.problems import Place
from metrana.write.calls.flattening import flatten_attributes
from metrana.write.calls.validation import check_text
from metrana.write.traces.blocks import named
from metrana.write.traces.media_calls import MAX_TEXT_LENGTH

_KEYS = ("input", "output", "score", "step")
_TEXTS = {"input": named("prompt", None), "output": named("completion", None)}
_NEVER_TERMS = ("gts", "uid", "request_id")  # the right answer and the ids can be numbers too

_Records = list[tuple[int, dict[str, Any]]]  # each with its line


def read(files: Sequence[Path], job: Job) -> None:
    counts: dict[int, int] = {}  # of each environment's episodes
    for path in sorted(files, key=lambda path: (len(path.name), path.name)):
        place, records = Place(path), list(job.objects(path))
        with Feed(job, place, "replace") as feed:
            feed.adjust = partial(_as_episodes, records, counts, place, job)
            feed.add(np.array(list(_points(records, place, job)), dtype=POINT))


def _is_term(key: str, value: Any) -> bool:
    return isinstance(value, int | float) and key not in _KEYS + _NEVER_TERMS


def _points(records: _Records, place: Place, job: Job) -> Iterator[tuple[Any, ...]]:
    """In place of its episode, which depends on the other files, a point has the index of its record."""
    for index, (line, record) in enumerate(records):
        prompt, completion, score, step = map(record.get, _KEYS)
        if not (isinstance(prompt, str) and isinstance(completion, str) and isinstance(score, int | float)):
            raise place.error("a rollout of verl needs the texts 'input' and 'output', and the number 'score'", line)
        if type(step) is not int or not 0 <= step <= MAX_POSITION:
            raise place.error("'step' must be a whole number from 0 to 2^53", line)
        environment = job.codebook.environments.of(prompt_id(prompt))
        terms = [(f"terms/{key}", Scale.EPISODE, record[key]) for key in sorted(record) if _is_term(key, record[key])]
        for name, scale, value in ("reward", Scale.ENV_STEP, score), ("episode_reward", Scale.EPISODE, score), *terms:
            series = job.codebook.series_code(place, line, name, scale)
            env_step = ABSENT if scale is Scale.EPISODE else 0
            yield series, environment, index, env_step, step, NO_TIME, as_float(value), line


def _as_episodes(records: _Records, counts: dict[int, int], place: Place, job: Job, fresh: Chunk) -> Chunk:
    """Number the new completions within their prompts, and store their texts and attributes."""
    target, codebook, texts, versions = job.target(), job.codebook, [], list[Any]()
    returns, episodes = codebook.series_code(place, None, "episode_reward", Scale.EPISODE), np.zeros(len(records), int)
    for index, environment in fresh[fresh["series"] == returns][["episode", "environment"]].tolist():
        if environment not in counts:
            counts[environment] = 0 if target.is_new else len(target.stored(codebook, returns, environment))
        episodes[index] = episode = counts[environment]
        counts[environment] += 1
        (line, record), name = records[index], codebook.environments.keys[environment]
        with place.blamed(line):
            for key, kind in _TEXTS.items():
                # A model can write any character, and a store cannot hold these.
                text = check_text(key, re.sub("[\x00\ud800-\udfff]", "\ufffd", record[key]), MAX_TEXT_LENGTH)
                at = (name, episode, 0, kind.digest, WHOLE_EPISODE, kind.metric, kind.labels_json, record["step"])
                texts.append(Text(*at, now_micros(), text))
            # A null is kept, so that the value of the prompt's previous completion does not carry over.
            rest = {key: value for key, value in record.items() if key not in _KEYS and not _is_term(key, value)}
            attributes = flatten_attributes(rest, lenient=True)
        versions += ((name, path, episode, record["step"], value) for path, value in attributes.items())
    target.writer.write_env_attributes(versions)
    target.writer.write(Batch(Texts(texts)))
    fresh["episode"] = episodes[fresh["episode"]]
    return fresh
