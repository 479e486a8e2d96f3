"""Finding what can be imported under a path, and naming its runs."""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from metrana.transfer.archive import MANIFEST
from metrana.transfer.delimited import normal_name
from metrana.transfer.job import Options
from metrana.transfer.json_stream import looks_like_json
from metrana.transfer.parquet import is_parquet, parquet_file
from metrana.transfer.problems import Place, column_option, option
from metrana.transfer.readers.columns import position_names
from metrana.transfer.readers.monitor import SUFFIX
from metrana.transfer.text import peek

ARCHIVE = "archive"
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".txt", "")


class Folder(NamedTuple):
    """The files of one run, by format."""

    path: Path
    files: dict[str, list[Path]]


def discover(path: Path, format: str | None, options: Options) -> list[Folder]:
    place = Place(str(path))
    if not path.exists():
        raise place.error("there is no such file or folder")
    if not path.is_dir():
        if not path.is_file():
            raise place.error("it is not a regular file. Save it as one first")
        return [Folder(path.parent, {format or _format_of(path, named=True) or "table": [path]})]
    folders = []
    for folder, subfolders, names in os.walk(path, onerror=_raise):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        if MANIFEST in names:
            folders.append(Folder(Path(folder), {ARCHIVE: [Path(folder, name) for name in names]}))
            continue
        paths = (Path(folder, name) for name in sorted(names) if not name.startswith("."))
        if files := _choose([file for file in paths if file.is_file()], format, options):
            folders.append(Folder(Path(folder), files))
    if not folders:
        raise place.error(
            f"it holds no {format} files"
            if format
            else "it holds no monitor files, Tune results, TensorBoard events, Phantom telemetry or tables of points. "
            f"For a file with an unusual name, give its own path, and {option('--format', 'format=')}"
        )
    return folders


def default_names(folders: Sequence[Path]) -> list[str]:
    """Each folder's name, with as many of its parents' as tell it from the others."""
    parts = [Path(os.path.abspath(folder)).parts[1:] or ("imported",) for folder in folders]
    depths = [1] * len(parts)
    while True:
        names = ["/".join(part[-depth:]) for part, depth in zip(parts, depths, strict=True)]
        counts = Counter(names)
        if len(counts) == len(names):
            return names
        depths = [depth + (counts[name] > 1) for depth, name in zip(depths, names, strict=True)]


def _raise(error: OSError) -> None:
    raise error


def _choose(paths: Sequence[Path], wanted: str | None, options: Options) -> dict[str, list[Path]]:
    files: defaultdict[str, list[Path]] = defaultdict(list)
    for path in paths:
        found = _format_of(path, named=False)
        if found is None or wanted not in (None, found):
            continue
        if found == "table" and not _has_positions(path, options):
            Place(str(path)).warn(
                f"left out: it has no column of steps or episodes. See {column_option('step', 'NAME')}"
            )
            continue
        files[found].append(path)
    if "tune" in files:
        # Tune writes the same results three times, and only the JSON has the keys that appeared late.
        files["tune"] = [max(files["tune"], key=lambda path: (path.stat().st_size > 0, path.suffix.lower() == ".json"))]
        files.pop("tensorboard", None)
    return dict(files)


def _format_of(path: Path, *, named: bool) -> str | None:
    """`named` says that the user gave this very file, so its name need not be the usual one."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if name.endswith(SUFFIX):
        return "monitor"
    if "tfevents" in name and suffix not in _TABLE_SUFFIXES:
        return None if name.endswith(".profile-empty") else "tensorboard"
    if not named and suffix not in _TABLE_SUFFIXES + _JSON_SUFFIXES:
        return None
    if is_parquet(path):
        return "table"
    head = peek(path).lower()
    if looks_like_json(head):
        if all(key in head for key in ('"start"', '"steps"', '"messages"')) and '"training_iteration"' not in head:
            return "phantom"
        is_result = name == "result.json" and ('"training_iteration"' in head or _beside_params(path))
        return "tune" if is_result or named else None
    if name == "result.json":
        return "tune" if named or _beside_params(path) else None
    if not named and suffix not in _TABLE_SUFFIXES:
        return None
    if re.search(r'#\{"+t_start', head[:4096]):
        return "monitor"
    has_iterations = re.search(r"training[ _-]iteration", head)
    if name == "progress.csv" and (has_iterations or (not head and _beside_params(path))):
        return "tune"
    return "tune" if has_iterations and named and "time_this_iter_s" in head else "table"


def _beside_params(path: Path) -> bool:
    return path.with_name("params.json").exists()


def _has_positions(path: Path, options: Options) -> bool:
    if is_parquet(path):
        with parquet_file(path, Place(str(path))) as file:
            cells = file.schema_arrow.names
    else:
        head = peek(path)
        cells = re.split(f'[,;\t|"\r\n{re.escape(options.separator or "")}]', head)
        if any(name and name in head for name in options.columns.values()):
            return True
    return not position_names(options).isdisjoint(map(normal_name, cells))
