"""The lossless export: a folder of Parquet files.

Every file but the points' starts with an underscore, which makes pandas, Arrow and Spark read the folder as its points.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.errors import MetranaValidationError
from metrana.model.extras import needs_extra
from metrana.store.records.parts import PartRows
from metrana.transfer import chunks
from metrana.transfer.chunks import ABSENT, Chunk, Codebook
from metrana.transfer.files.parquet import arrow_blocks, parquet_file
from metrana.transfer.problems import ANOTHER_NAME, Advance, Place
from metrana.transfer.table_points import Options, find_layout, table_chunks
from metrana.transfer.whole_runs.contents import PARTS, RUN_FIELDS, Contents, Fingerprint

MANIFEST = "_metrana_runs.json"
FORMAT = 1  # a new part needs no new format: an export lists the parts that it has
_NEWER = "from a newer version of metrana-sql. Upgrade the package"
_POINTS = "points"
_TEXTS = ("run", "metric", "scale", "labels", "environment_id")
_POSITIONS = ("episode", "env_step", "step", "rl_step")
_FILES = {_POINTS: "points.parquet", **{part: f"_{part}.parquet" for part in PARTS}}
FILE_NAMES = {MANIFEST, *_FILES.values()}
_DELTAS = dict.fromkeys((*_POSITIONS, "timestamp"), "DELTA_BINARY_PACKED")
_ENCODINGS = {"use_dictionary": _TEXTS, "column_encoding": _DELTAS}  # a dictionary of floats would lose a NaN's bits


def write(runs: Sequence[Contents], folder: Path, advance: Advance) -> None:
    """A row group never holds two runs."""
    with needs_extra("parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq
    schemas, writers, entries, groups = _schemas(pa), dict[str, Any](), [], dict.fromkeys(_FILES, 0)

    def add(part: str, table: Any) -> None:
        writers[part].write_table(table, row_group_size=len(table))
        groups[part] += 1

    folder.mkdir()
    with ExitStack() as stack:
        for part, name in _FILES.items():
            file, how = stack.enter_context((folder / name).open("wb")), _ENCODINGS if part == _POINTS else {}
            writer = pq.ParquetWriter(file, schemas[part], compression="zstd", store_schema=False, **how)
            writers[part] = stack.enter_context(writer)
        for run in runs:
            first, codebook, seen = dict(groups), Codebook(), Fingerprint(run.fields)
            for part in PARTS:
                for rows in run.rows(part):
                    seen.add_rows(part, rows)
                    add(part, pa.Table.from_pylist([{"run": run.name, **row} for row in rows], schemas[part]))
            for chunk in run.points(codebook):
                seen.add_points(codebook.portable(chunk))
                add(_POINTS, pa.Table.from_arrays(_arrays(pa, run.name, chunk, codebook), schema=schemas[_POINTS]))
                advance(len(chunk))
            entry = {"name": run.name, "sibling_of": run.sibling_of, **run.fields, "points": run.size}
            spans = {part: [first[part], groups[part]] for part in _FILES}
            entries.append({**entry, "fingerprint": str(seen), "row_groups": spans})
    (folder / MANIFEST).write_text(json.dumps({"format": FORMAT, "runs": entries}, indent=1), encoding="utf-8")


def _schemas(pa: Any) -> dict[str, Any]:
    kinds = {str: pa.string(), int: pa.int64(), float: pa.float64(), bool: pa.bool_(), bytes: pa.binary()}
    fields = [(name, pa.dictionary(pa.int32(), pa.string())) for name in _TEXTS]
    fields += [(name, pa.int64()) for name in _POSITIONS]
    schemas = {_POINTS: pa.schema([*fields, ("timestamp", pa.timestamp("ms", "UTC")), ("value", pa.float64())])}
    for name, part in PARTS.items():
        schemas[name] = pa.schema({"run": pa.string(), **{key: kinds[kind] for key, kind in part.columns.items()}})
    return schemas


def _arrays(pa: Any, run: str, chunk: Chunk, codebook: Codebook) -> list[Any]:
    def texts(codes: Any, names: list[str]) -> Any:
        return pa.array(names, pa.string()).dictionary_encode().take(pa.array(codes, mask=codes == ABSENT))

    low, high, run_level = chunk["series"].min(), chunk["series"].max(), chunk["environment"] == ABSENT
    series, keys = chunk["series"] - low, [key.identity for key in codebook.series.keys[low : high + 1]]
    steps = np.where(run_level, ABSENT, chunk["step"]), np.where(run_level, chunk["step"], ABSENT)
    names = zip(*((run, key.metric, key.scale.value, key.labels_json) for key in keys), strict=True)
    return [
        *(texts(series, list(column)) for column in names),
        texts(chunk["environment"], codebook.environments.keys),
        *(pa.array(column, mask=column == ABSENT) for column in (chunk["episode"], *steps, chunk["rl_step"])),
        pa.array(chunk["timestamp"], pa.timestamp("ms", "UTC")),
        pa.array(chunk["value"]),
    ]


class ArchivedRun(Contents):
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._folder = folder
        self._groups = {part: list(range(*span)) for part, span in entry["row_groups"].items()}
        if unknown := [part for part, groups in self._groups.items() if groups and part not in (_POINTS, *PARTS)]:
            raise Place(folder).error(f"it holds {unknown[0]}, {_NEWER}")
        self._fingerprint = str(entry["fingerprint"])
        self.name, self.sibling_of, self.size = entry["name"], entry["sibling_of"], int(entry["points"])
        self.fields = {field: entry[field] for field in RUN_FIELDS}

    def rows(self, part: str) -> Iterator[PartRows]:
        if self._groups.get(part):
            with parquet_file(self._folder / _FILES[part]) as file:
                for group in self._groups[part]:
                    yield file.read_row_group(group, list(PARTS[part].columns)).to_pylist()

    def points(self, codebook: Codebook) -> Iterator[Chunk]:
        with parquet_file(path := self._folder / _FILES[_POINTS]) as file:
            header, place = [name for name in file.schema_arrow.names if name != "run"], Place(path, "row")
            layout = find_layout(header, Options(), place)
            for group in self._groups[_POINTS]:
                batches = file.iter_batches(chunks.CHUNK_POINTS, [group], header, use_threads=False)
                yield from table_chunks(arrow_blocks(batches, header, place), layout, codebook)

    def fingerprint(self) -> str:
        return self._fingerprint

    def verify(self) -> None:
        try:
            cause = "a file is damaged or has been edited" * (super().fingerprint() != self._fingerprint)
        except MetranaValidationError as error:
            cause = str(error)
        if cause:
            how = f"To take the points as they are now, import {_FILES[_POINTS]} alone"
            raise Place(self._folder).error(f"the run {self.name!r} is not as it was exported: {cause}. {how}")


def archived_runs(folder: Path, new_name: str | None) -> list[ArchivedRun]:
    """An export's runs, checked against their fingerprints."""
    place = Place(folder / MANIFEST)
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] != FORMAT:
            raise place.error(f"it has format {manifest['format']}, {_NEWER}")
        runs = [ArchivedRun(folder, entry) for entry in manifest["runs"]]
    except MetranaValidationError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise place.error(f"it is damaged: {error!r}") from error
    if new_name is not None and sum(run.sibling_of is None for run in runs) > 1:
        raise Place(folder).conflict(f"it holds several runs, so do without {ANOTHER_NAME}")
    old = runs[0].name if runs else ""
    for run in runs:
        run.verify()
        if new_name is not None:
            names = (run.name, run.sibling_of or "")
            run.name, parent = (new_name + (n.removeprefix(old) if n.startswith(old) else f".{n}") for n in names)
            run.sibling_of = run.sibling_of and parent
    return runs
