"""Traces, text and video."""

from typing import Any

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, column, metadata

WHOLE_EPISODE = -1  # the `env_step` of a text or a video that belongs to no one step
VIDEO_CHUNK_BYTES = 1 << 20  # in one row: smaller rows make a seek cheaper, and a whole video slower to read


def _episode_key() -> list[sa.Column[Any]]:
    return [
        column("environment_id", Id, key=True),
        column("episode", sa.BigInteger, key=True),
        column("evaluation", sa.Integer, key=True),
    ]


# Some consecutive steps of an episode's traces, as `store/traces/trace_packing.py` compresses them.
traces = sa.Table(
    "mt_traces",
    metadata,
    *_episode_key(),
    column("env_step", sa.BigInteger, key=True),  # the first
    # A checksum of the traces' names, since an agent's traces may come apart from the others'. Its bits are inverted,
    # which makes it negative, in an episode that was chosen when the run had no room. Only those are ever replaced.
    column("names", sa.BigInteger, key=True),
    column("first_rl_step", sa.BigInteger),
    column("rl_step", sa.BigInteger),  # the last
    column("data", sa.LargeBinary),
)

# How much a run has in `traces`, which all its writers hold against `Keep.all_until_mb`.
trace_sizes = sa.Table("mt_trace_sizes", metadata, column("run_id", Id, key=True), column("bytes", sa.BigInteger))

# The first step of an episode at which a trace was NaN or infinite, whether that episode's traces were kept or not.
trace_faults = sa.Table(
    "mt_trace_faults",
    metadata,
    *_episode_key(),
    column("name", Text, key=True),  # a digest of the two that follow, which together could be too long for a key
    column("metric", Text),
    column("labels", Text),
    column("env_step", sa.BigInteger),
    column("rl_step", sa.BigInteger),
    column("timestamp", sa.BigInteger),
    column("components", Text),  # JSON: from an index such as "[17]" to "nan", "inf" or "-inf"
)

texts = sa.Table(
    "mt_texts",
    metadata,
    *_episode_key(),
    column("name", Text, key=True),
    column("env_step", sa.BigInteger, key=True),
    column("metric", Text),
    column("labels", Text),
    column("rl_step", sa.BigInteger),
    column("logged_at", sa.BigInteger),
    column("text", Text),
)

# A video is cut into chunks, so that a browser that seeks costs one small read.
videos = sa.Table(
    "mt_videos",
    metadata,
    *_episode_key(),
    column("name", Text, key=True),
    column("env_step", sa.BigInteger, key=True),
    column("byte_offset", sa.BigInteger, key=True),
    column("metric", Text),
    column("labels", Text),
    column("rl_step", sa.BigInteger),
    column("logged_at", sa.BigInteger),
    column("container", Text),  # "mp4" or "webm"
    column("fps", sa.Double),
    column("frames", sa.BigInteger),
    column("size", sa.BigInteger),  # of the whole video
    column("data", sa.LargeBinary),
)
