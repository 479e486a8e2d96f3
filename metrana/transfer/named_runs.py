"""Tables whose rows name their runs. Where separate logs use the same names, as with seeds, each gets a prefix."""

import re
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from metrana.transfer.chunks import Codebook, split_by_run
from metrana.transfer.job import NAMED_IN_ROWS, Job
from metrana.transfer.ledger import FileDigest, LedgerRow
from metrana.transfer.naming import Spans, are_parts, are_shards, extend_spans, name_pattern
from metrana.transfer.problems import UnreadableFileError
from metrana.transfer.readers.tabular import open_table
from metrana.transfer.table_points import table_chunks

# A name such as 3 or seed_3 tells a run only from the others of its log.
_NUMBERED = re.compile(r"(?i)(?:seed|run|trial|rep|s)?[-_= ]?\d+")


@dataclass
class _Table:
    job: Job
    path: Path
    prefix: str | None = None  # known if the file has been imported before
    runs: set[str] = field(default_factory=set)
    spans: Spans = field(default_factory=dict)

    @property
    def is_numbered(self) -> bool:
        return all(map(_NUMBERED.fullmatch, self.runs))


def choose_prefixes(jobs: Sequence[Job], *, alone: bool) -> None:
    """Fill in each job's `prefixes`."""
    paths = [(job, path) for job in jobs if not job.name_is_chosen for path in job.files.get("table", ())]
    rows = [row for rows in jobs[0].destination.ledger.values() for row in rows if _prefix_in(row) is not None]
    if len(paths) + len(rows) < 2:
        return
    tables = [table for job, path in paths if (table := _survey(job, path)).runs]
    for job in {id(table.job): table.job for table in tables}.values():
        here, elsewhere = [t for t in tables if t.job is job], [t for t in tables if t.job is not job]
        names = {run for table in here for run in table.runs}
        stored = [row for row in rows if row.run in names and all(table.is_numbered for table in here)]
        is_shared = any(not _is_from(row, job) for row in stored)
        is_shared = is_shared or any(_are_separate(table, other) for table in here for other in elsewhere)
        is_one_log = are_shards([table.path for table in here], job)
        for table in here:
            apart = [] if is_one_log else [other for other in here if _are_separate(table, other)]
            together = (other for other in (table, *here) if other.prefix is not None and other not in apart)
            if (known := next(together, None)) is not None:
                prefix = known.prefix or ""
            elif apart or (not is_one_log and any(_would_mix_with(table, row) for row in stored if _is_from(row, job))):
                prefix = f"{job.home.name}/{job.run_name}/" if alone else f"{job.run_name}/{table.path.stem}/"
            elif is_shared:
                prefix = f"{job.home.name}/{job.run_name}/" if alone else f"{job.run_name}/"
            else:
                prefix = ""
            job.prefixes[table.path] = prefix


def _survey(job: Job, path: Path) -> _Table:
    """A first reading of a table, if it has a column of runs."""
    table, codebook, destination = _Table(job, path), Codebook(), job.destination
    earlier = [row for row in destination.ledger.get(job.source(path), ()) if _prefix_in(row) is not None]
    digests = {row: FileDigest(row) for row in earlier if row.origin or not destination.replaces}
    # The reading that follows gives the warnings and the errors.
    with warnings.catch_warnings(record=True), suppress(UnreadableFileError), open_table(path, job.unwatched) as opened:
        _, layout, blocks = opened
        for chunk in table_chunks(blocks, layout, codebook) if "run" in layout.roles else ():
            extend_spans(table.spans, chunk, codebook)
            for run, part in split_by_run(chunk, codebook):
                table.runs.add(str(run))
                for row in (row for row in digests if row.run == f"{_prefix_in(row)}{run}"):
                    digests[row].add(codebook.portable(part))
    for row in sorted(digests, key=lambda row: _is_from(row, job)):
        has_moved = all(digest.starts_as_known for other, digest in digests.items() if other.origin == row.origin)
        # A row that does not say which folder it is from may be this file's. If it differs, the ledger refuses it.
        if _is_from(row, job) or has_moved or (not row.origin and row.run in table.runs and table.prefix is None):
            table.prefix = _prefix_in(row)
    return table


def _prefix_in(row: LedgerRow) -> str | None:
    """None unless the file's rows named the run. Up to version 0.2, the origin of such a file was left empty."""
    return row.origin.split(":", 2)[2] if row.origin.startswith(NAMED_IN_ROWS) else None if row.origin else ""


def _is_from(row: LedgerRow, job: Job) -> bool:
    return row.origin.startswith(f"{NAMED_IN_ROWS}{job.origin}:")


def _are_separate(table: _Table, other: _Table) -> bool:
    if table is other or table.runs.isdisjoint(other.runs):
        return False
    shared = [(table.spans[key], other.spans[key]) for key in table.spans.keys() & other.spans.keys()]
    if not table.is_numbered:
        return any(first[0] <= second[1] and second[0] <= first[1] for first, second in shared)
    return table.job is not other.job or not all(are_parts({table.path: a, other.path: b}) for a, b in shared)


def _would_mix_with(table: _Table, row: LedgerRow) -> bool:
    """Whether another log of the table's folder has given this run a series that the table has too."""
    if name_pattern(row.source) == name_pattern(table.path.name):
        return False
    stored = table.job.destination.series_of(row.run)
    return any(series.run == row.run and series.identity in stored for series, _ in table.spans)
