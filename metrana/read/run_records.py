"""Two small tables about a run: its events, and what its episodes' summaries hold."""

import numpy as np
import pandas as pd

from metrana.model.series import EVALUATION_LABEL
from metrana.read.frames import dtypes
from metrana.read.scope import Scope, StoredRun
from metrana.store.records.events import read_events
from metrana.store.summaries.reading import read_layouts


def events_frame(scope: Scope, run: StoredRun) -> pd.DataFrame:
    rl_step, kind, subject, before, after, text, logged_at = dtypes.transposed(read_events(scope.connection, run.id), 7)
    return pd.DataFrame(
        {
            "rl_step": np.array(rl_step, dtype=np.int64),
            "kind": dtypes.texts(kind),
            "subject": dtypes.texts([one or None for one in subject]),
            "before": pd.Series(before, dtype=object),
            "after": pd.Series(after, dtype=object),
            "text": dtypes.texts([one or None for one in text]),
            "timestamp": dtypes.times(np.array(logged_at, dtype=np.int64) // 1000),
        }
    )


def summaries_frame(scope: Scope, run: StoredRun) -> pd.DataFrame:
    rows = []
    for _, _, layout, sampled in read_layouts(scope.connection, [run.id]):
        if scope.evaluation in (None, EVALUATION_LABEL in dict(layout.labels)):
            low, high = layout.bounds or [(None,) * layout.width] * 2
            for component, *bounds in zip(layout.components, low, high, strict=True):
                rows.append((component, dict(layout.labels), list(layout.statistics), *bounds, sampled))
    names, labels, statistics, lows, highs, is_sampled = dtypes.transposed(rows, 6)
    return pd.DataFrame(
        {
            "component": dtypes.texts(names),
            "labels": pd.Series(labels, dtype=object),
            "statistics": pd.Series(statistics, dtype=object),
            "low": dtypes.floats(lows),
            "high": dtypes.floats(highs),
            "sampled": np.array(is_sampled, dtype=bool),
        }
    )
