"""Attributes of environments and runs, tags and descriptions."""

from typing import Any

from metrana.model.limits import MAX_ATTRIBUTE_LENGTH
from metrana.store.records.environment_attributes import EnvironmentAttribute, EnvironmentAttributes
from metrana.store.records.run_attributes import Description, Descriptions, RunAttribute, RunAttributes, TagChange, Tags
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.flattening import check_tags, flatten_attributes
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import as_position, check_name, check_text


def log_environment_attributes(calls: Calls, env_id: Any, value: Any, episode: Any, rl_step: Any) -> None:
    name = check_name("env_id", env_id)
    position = calls.streams.latest(name)[2] if episode is None else as_position("episode", episode)
    rl_step = _rl_step(calls) if rl_step is None else as_position("rl_step", rl_step)
    now = calls.now()
    versions = [
        EnvironmentAttribute(name, path, position, rl_step, stored, now, or_current=episode is None)
        for path, stored in flatten_attributes(value).items()
    ]
    calls.add([(EnvironmentAttributes, text_weight(v.value.text_value), v) for v in versions])


def log_run_attributes(calls: Calls, attributes: dict[str, Any]) -> None:
    rl_step, now = _rl_step(calls), calls.now()
    changes = [RunAttribute(path, rl_step, stored, now) for path, stored in attributes.items()]
    calls.add([(RunAttributes, text_weight(change.value.text_value), change) for change in changes])


def change_tags(calls: Calls, tags: Any, present: bool) -> None:
    now = calls.now()
    calls.add([(Tags, text_weight(tag), TagChange(tag, present, now)) for tag in check_tags(tags)])


def describe_metric(calls: Calls, metric_name: Any, description: Any) -> None:
    item = Description(
        check_name("metric_name", metric_name), check_text("description", description, MAX_ATTRIBUTE_LENGTH)
    )
    calls.add([(Descriptions, text_weight(description), item)])


def _rl_step(calls: Calls) -> int | None:
    """What a rewind judges an attribute by."""
    return calls.resumed_at_rl_step if calls.highest_rl_step is None else calls.highest_rl_step
