"""The lossless export: a folder of Parquet files.

Every file but the points' starts with an underscore, which makes pandas, Arrow and Spark read the folder as its points.
"""

import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from metrana.model.errors import MetranaError
from metrana.model.series import Scale
from metrana.store.runs.parts import PartRows
from metrana.transfer import chunks
from metrana.transfer.chunks import ABSENT, Chunk, Codebook
from metrana.transfer.files.parquet import arrow, arrow_blocks, parquet_file
from metrana.transfer.problems import Place
from metrana.transfer.readers.table_layout import Options, find_layout
from metrana.transfer.readers.table_points import table_chunks
from metrana.transfer.whole_runs.contents import PARTS, RUN_FIELDS, Contents, Fingerprint

MANIFEST = "_metrana_runs.json"
FORMAT = 1  # a new part needs no new format: an export lists the parts that it has
_NEWER = "from a newer version of metrana-sql. Upgrade the package"
_POINTS = "points"
_TEXTS = ("run", "metric", "scale", "labels", "environment_id")
_POSITIONS = ("episode", "env_step", "step", "rl_step")


def file_names() -> set[str]:
    return {MANIFEST, *map(_file_name, [_POINTS, *PARTS])}


def _file_name(part: str) -> str:
    return f"{'' if part == _POINTS else '_'}{part}.parquet"


def write_archive(runs: Sequence[Contents], folder: Path, advance: Callable[[int], object]) -> None:
    """A row group never holds two runs."""
    pa, pq = arrow()
    schemas = _schemas(pa)
    entries, groups = [], dict.fromkeys(schemas, 0)
    folder.mkdir()
    with ExitStack() as stack:
        # A dictionary of floats would not keep every NaN's bits.
        deltas = dict.fromkeys((*_POSITIONS, "timestamp"), "DELTA_BINARY_PACKED")
        writers = {
            part: stack.enter_context(
                pq.ParquetWriter(
                    stack.enter_context((folder / _file_name(part)).open("wb")),
                    schema,
                    compression="zstd",
                    store_schema=False,
                    **({"use_dictionary": _TEXTS, "column_encoding": deltas} if part == _POINTS else {}),
                )
            )
            for part, schema in schemas.items()
        }

        def write(part: str, table: Any) -> None:
            writers[part].write_table(table, row_group_size=len(table))
            groups[part] += 1

        for run in runs:
            first, codebook, seen = dict(groups), Codebook(), Fingerprint(run.fields)
            for part in PARTS:
                for rows in run.rows(part):
                    seen.add_rows(part, rows)
                    write(part, pa.Table.from_pylist([{"run": run.name, **row} for row in rows], schemas[part]))
            for chunk in run.points(codebook):
                seen.add_points(codebook.portable(chunk))
                write(_POINTS, pa.Table.from_arrays(_arrays(pa, run.name, chunk, codebook), schema=schemas[_POINTS]))
                advance(len(chunk))
            entries.append(
                {
                    "name": run.name,
                    "sibling_of": run.sibling_of,
                    **run.fields,
                    "points": run.size,
                    "fingerprint": str(seen),
                    "row_groups": {part: [first[part], groups[part]] for part in schemas},
                }
            )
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
        indices = pa.array(codes.astype(np.int32), mask=codes == ABSENT)
        return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()))

    def of_series(describe: Callable[[Any], str]) -> Any:
        names, codes = np.unique(np.array([describe(identity) for identity in identities], object), return_inverse=True)
        return texts(codes[series], names.tolist())

    def position(name: str, absent: Any = False) -> Any:
        return pa.array(np.ascontiguousarray(chunk[name]), mask=(chunk[name] == ABSENT) | absent)

    low, high = chunk["series"].min(), chunk["series"].max()
    series = chunk["series"] - low
    identities = [key.identity for key in codebook.series.keys[low : high + 1]]
    run_level = np.array([identity.scale is Scale.ML_STEP for identity in identities])[series]
    return [
        texts(np.zeros(len(chunk)), [run]),
        of_series(lambda identity: identity.metric),
        of_series(lambda identity: identity.scale.value),
        of_series(lambda identity: identity.labels_json),
        texts(chunk["environment"], codebook.environments.keys),
        position("episode"),
        position("step", run_level),
        position("step", ~run_level),
        position("rl_step"),
        pa.array(np.ascontiguousarray(chunk["timestamp"]), pa.timestamp("ms", "UTC")),
        pa.array(np.ascontiguousarray(chunk["value"])),
    ]


class ArchivedRun(Contents):
    def __init__(self, folder: Path, entry: dict[str, Any]) -> None:
        self._folder = folder
        self._groups = {part: list(range(*span)) for part, span in entry["row_groups"].items()}
        if unknown := [part for part, groups in self._groups.items() if groups and part not in (_POINTS, *PARTS)]:
            raise Place(str(folder)).error(f"it holds {unknown[0]}, {_NEWER}")
        self._fingerprint = str(entry["fingerprint"])
        self.name, self.sibling_of, self.size = entry["name"], entry["sibling_of"], int(entry["points"])
        self.fields = {field: entry[field] for field in RUN_FIELDS}

    def rows(self, part: str) -> Iterator[PartRows]:
        if self._groups.get(part):
            with self._open(part) as file:
                for group in self._groups[part]:
                    yield file.read_row_group(group, list(PARTS[part].columns)).to_pylist()

    def points(self, codebook: Codebook) -> Iterator[Chunk]:
        place = Place(str(self._folder / _file_name(_POINTS)), "row")
        with self._open(_POINTS) as file:
            header = [name for name in file.schema_arrow.names if name != "run"]
            layout = find_layout(header, Options(), place)
            batches = (
                batch
                for group in self._groups[_POINTS]
                for batch in file.iter_batches(chunks.CHUNK_POINTS, [group], header, use_threads=False)
            )
            yield from table_chunks(arrow_blocks(batches, header, place), layout, codebook)

    def fingerprint(self) -> str:
        return self._fingerprint

    def verify(self) -> None:
        if super().fingerprint() != self._fingerprint:
            raise Place(str(self._folder)).error(
                f"the run {self.name!r} is not as it was exported: a file is damaged or has been edited. "
                f"To take the points as they are now, import {_file_name(_POINTS)} alone"
            )

    @contextmanager
    def _open(self, part: str) -> Iterator[Any]:
        path = self._folder / _file_name(part)
        with parquet_file(path, Place(str(path))) as file:
            if self._groups[part] and self._groups[part][-1] >= file.num_row_groups:
                raise Place(str(path)).error("it is not as it was exported: rows are missing")
            yield file


def read_archive(folder: Path) -> list[ArchivedRun]:
    place = Place(str(folder / MANIFEST))
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["format"] == FORMAT:
            return [ArchivedRun(folder, entry) for entry in manifest["runs"]]
    except MetranaError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise place.error(f"it is damaged: {error!r}") from error
    raise place.error(f"it has format {manifest['format']}, {_NEWER}")
