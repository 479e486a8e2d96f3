"""Histograms."""

import sqlalchemy as sa

from metrana.store.tables.definitions import Id, Text, column, metadata

histograms = sa.Table(
    "mt_histograms",
    metadata,
    column("run_id", Id, key=True),
    column("metric", Text, key=True),
    column("digest", Text, key=True),  # stands for `labels`, which could be too long for a key
    column("step", sa.BigInteger, key=True),
    column("labels", Text),
    column("rl_step", sa.BigInteger),  # what a rewind goes by
    column("timestamp", sa.BigInteger),
    column("logged_at", sa.BigInteger),
    column("size", sa.Double),  # this and the rest are a `model.histograms.Histogram`
    *(column(name, sa.BigInteger) for name in ("nan", "inf", "neg_inf")),
    *(column(name, sa.Double, null=True) for name in ("low", "high", "mean", "std")),
    column("data", sa.LargeBinary),
)
