"""The runs that a run is compared with."""

import re

import sqlalchemy as sa

from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import runs as run_sql
from metrana.store.public_tables import run_attributes, runs
from metrana.store.records.events import read_events

MOST_PEERS = 6  # by default. Each is read, and more hardly narrow the range that healthy seeds span.
# Entries that differ between the seeds of one config: the seed, and where the job runs and keeps its files.
_OF_ONE_JOB = re.compile(
    r"seed|(^|[/_])(rng|key|dir|directory|folder|logdir|tensorboard_log|run_name|run_id|exp_name|device|rank|verbose)$",
    re.IGNORECASE,
)


def of(scope: Scope, run: StoredRun, against: object) -> list[StoredRun]:
    if against is None:
        return _seeds(scope, run)
    return [one for one in run_sql.select(scope, against) if one.id != run.id]


def _seeds(scope: Scope, run: StoredRun) -> list[StoredRun]:
    """The newest runs of its experiment with the same config, but for the entries that it changed as it went."""
    c, attribute = runs.c, run_attributes.c
    experiment = sa.select(c.experiment).where(c.id == run.id).correlate(None).scalar_subquery()
    in_experiment = scope.in_project, c.experiment == experiment, sa.or_(c.sibling_of.is_(None), c.id == run.id)
    members = scope.rows(sa.select(c.id, c.name, c.created_at).where(*in_experiment).order_by(c.id.desc()))
    if len(members) < 2:
        return []
    changed = {one.subject for one in read_events(scope.connection, run.id) if one.kind == "config"}
    configs: dict[int, set[tuple[object, ...]]] = {member.id: set() for member in members}
    values = attribute.kind, attribute.int_value, attribute.text_value
    entries = sa.select(attribute.run_id, attribute.path, *values).where(attribute.run_id == c.id, *in_experiment)
    for run_id, path, *value in scope.rows(entries.where(attribute.path.like("config/%"), attribute.kind.is_not(None))):
        if path not in changed and not is_of_one_job(path):
            configs[run_id].add((path, *value))
    alike = [StoredRun(*one) for one in members if one.id != run.id and configs[one.id] == configs[run.id]]
    return alike[:MOST_PEERS]


def is_of_one_job(path: str) -> bool:
    """Whether this config entry may differ between the seeds of one setting."""
    return bool(_OF_ONE_JOB.search(path))
