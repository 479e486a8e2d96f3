"""What a run's starts recorded, and what tells two runs apart."""

import json
from typing import Any

import pandas as pd
import sqlalchemy as sa

from metrana.model.attributes import encode_attribute
from metrana.model.errors import QueryValueError
from metrana.read import listings
from metrana.read.scope import Scope
from metrana.store.public_tables import events
from metrana.store.records.events import PROVENANCE

_COLUMNS = ["rl_step", "git/commit", "git/branch", "git/dirty", "command", "host", "user", "job_id"]
_ALWAYS_DIFFERENT = {"sys/name", "sys/created_at"}


def starts(scope: Scope, run: str) -> pd.DataFrame:
    statement = sa.select(events.c.logged_at, events.c.text).filter_by(run_id=scope.run(run).id, kind=PROVENANCE)
    rows = [(at, facts) for at, text in scope.rows(statement.order_by(events.c.logged_at)) if (facts := _parsed(text))]
    names = [*_COLUMNS, *sorted({name for _, facts in rows for name in facts}.difference(_COLUMNS))]
    frame = pd.DataFrame([[facts.get(name) for name in names] for _, facts in rows], columns=names, dtype=object)
    frame.insert(0, "timestamp", pd.to_datetime([at for at, _ in rows], unit="us", utc=True))
    return frame.astype({"rl_step": "int64"})


def _parsed(text: str) -> dict[str, Any] | None:
    """None for an event that only shares the name of this kind."""
    try:
        facts = json.loads(text)
    except ValueError:
        return None
    return facts if isinstance(facts, dict) and isinstance(facts.get("rl_step"), int) else None


def differences(scope: Scope, run: str, other: str, wanted: object) -> pd.DataFrame:
    first, second = (listings.run_attributes(scope, name, wanted) for name in (run, other))
    if run == other:
        raise QueryValueError(f"give two different runs, and not {run!r} twice")
    # Compared as they are stored, so that NaN equals NaN and True is not 1.
    paths = (first.keys() | second.keys()) - _ALWAYS_DIFFERENT
    differing = [path for path in paths if encode_attribute(first.get(path)) != encode_attribute(second.get(path))]
    differing.sort(key=lambda path: (not path.startswith("config/"), not path.startswith("sys/"), path))
    rows = [[first.get(path), second.get(path)] for path in differing]
    return pd.DataFrame(rows, pd.Index(differing, name="attribute", dtype=object), [run, other], dtype=object)
