"""Reducing a rollout's images on the device, so that a summary costs a copy of three numbers a step."""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from metrana.model.aggregates import Aggregates, Reduced
from metrana.model.summaries import SummaryLayout, is_action
from metrana.write.calls.validation import mapping_leaves
from metrana.write.episodes.rollout_arguments import Rollout
from metrana.write.episodes.rounds import acting


def without_images(arguments: dict[str, Any], leading_axes: int) -> tuple[dict[str, Any], dict[str, SummaryLayout]]:
    """The images leave `summaries`. `image_steps` gets their least, greatest and mean value at each step."""
    others, steps, layouts = {}, {}, {}
    for name, value in mapping_leaves("summaries", arguments.get("summaries") or {}).items():
        if isinstance(value, jax.Array) and value.size and not is_action(name):
            layout = SummaryLayout.of(name, (), value.shape[leading_axes:], value.dtype == np.uint8)
            if layout.is_image:
                floats = value.astype(jnp.promote_types(value.dtype, jnp.float32))
                axes, layouts[name] = tuple(range(leading_axes, value.ndim)), layout
                steps[name] = jnp.stack([floats.min(axes), floats.max(axes), floats.mean(axes)], axis=-1)
                continue
        others[name] = value
    return (arguments | {"summaries": others, "image_steps": steps} if steps else arguments), layouts


def add_images(
    rollout: Rollout, layouts: Mapping[str, SummaryLayout], steps: Mapping[str, np.ndarray], time_axis: int | None
) -> None:
    """Give the rollout what `without_images` took out, now that it is on the host."""
    reduced = []
    for name, values in steps.items():
        layout = layouts[name]._replace(labels=rollout.labels)
        by_time = values[None] if time_axis is None else values.swapaxes(0, time_axis)
        for row, (columns,) in enumerate(map(np.nonzero, acting(rollout))):
            aggregates = Aggregates(np.ones_like(columns), np.split(by_time[row, columns], 3, axis=1))
            reduced.append(Reduced(layout, np.full_like(columns, row), columns, aggregates))
    rollout.reduced = reduced
