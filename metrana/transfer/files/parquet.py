"""Parquet files, a batch at a time."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from metrana.model.extras import needs_extra
from metrana.transfer.files.cells import Block
from metrana.transfer.problems import Place

if TYPE_CHECKING:
    import pyarrow as pa
    import pyarrow.parquet as pq


def is_parquet(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(4) == b"PAR1" or path.suffix.lower() == ".parquet"


@contextmanager
def parquet_file(path: Path) -> Iterator["pq.ParquetFile"]:
    with needs_extra("parquet"):
        import pyarrow as pa
        import pyarrow.parquet as pq
    try:
        with path.open("rb") as file:
            texts = [field.name for field in pq.read_schema(file) if field.type in (pa.string(), pa.large_string())]
            # Without a buffer size, a whole row group is read at once.
            yield pq.ParquetFile(file, read_dictionary=texts, buffer_size=1 << 20, pre_buffer=False)
    except (pa.ArrowException, OSError) as error:
        raise Place(path).error(f"it cannot be read as Parquet: {error}") from error


def range_index(file: "pq.ParquetFile") -> dict[str, range]:
    """pandas keeps an index of evenly spaced integers in the file's metadata, and not as a column."""
    indexes = (file.schema_arrow.pandas_metadata or {}).get("index_columns", ())
    ranges = {str(i["name"]): range(i["start"], i["stop"], i["step"]) for i in indexes if isinstance(i, dict)}
    return {name: values for name, values in ranges.items() if len(values) == file.metadata.num_rows}


def arrow_blocks(batches: Iterable["pa.RecordBatch"], header: Sequence[str], place: Place) -> Iterator[Block]:
    """Rows are counted from 0."""

    def series(column: "pa.Array") -> pd.Series:
        if column.type in ("float16", "float32", "float64"):
            # A null is no value, and a NaN is one.
            values = column.to_numpy(zero_copy_only=False).astype(np.float64)
            return pd.Series(pd.arrays.FloatingArray(values, column.is_null().to_numpy(zero_copy_only=False)))
        return column.to_pandas()

    start = 0
    for batch in batches:
        frame = pd.DataFrame(dict(enumerate(map(series, batch.columns))))
        yield Block(place, header, frame, np.arange(start, start + len(frame)))
        start += len(frame)
