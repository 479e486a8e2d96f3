"""Finding what can be imported under a path, and telling each file's format."""

import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from urllib.parse import unquote

from metrana.transfer.configs import yaml_files
from metrana.transfer.files.delimited import normal_name
from metrana.transfer.files.parquet import is_parquet, parquet_file, range_index
from metrana.transfer.files.text_files import looks_like_json, peek
from metrana.transfer.problems import Place, UnreadableFileError, column_option, option
from metrana.transfer.readers.completions import TRL_NAME
from metrana.transfer.readers.stable_baselines import MONITOR_SUFFIX
from metrana.transfer.readers.tabular import DOWNLOAD_JSON, SPINNING_UP, TRAINER_STATE, is_tools_step
from metrana.transfer.table_points import POSITION_ROLES, ROLES, Options
from metrana.transfer.whole_runs.archive import MANIFEST

ARCHIVE = "archive"
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_LOG_SUFFIXES = (*_TABLE_SUFFIXES, ".json", ".jsonl", ".ndjson", ".log", ".txt")
_PACKED_SUFFIXES = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst", ".tar", ".wandb", ".pkl", ".npy")
# Trainers give these tables one name in every run's folder.
TRAINERS_TABLES = ("progress.json", SPINNING_UP, TRAINER_STATE, "wandb-history.jsonl")
_CONFIGS = {"params.json": ["result.json", "progress.csv"], "config.json": [SPINNING_UP]}  # and the logs they go with
_MOST_NAMED = 40


def discover(root: Path, format: str | None, options: Options) -> dict[Path, str]:
    """The files to import, each with its format. Every other file is named in a warning."""
    place, formats = Place(root), dict[Path, str | None]()
    if root.is_file():
        if format is None and root.suffix.lower() in _PACKED_SUFFIXES and "\x00" in peek(root, "latin-1"):
            raise place.error(f"a {root.suffix} file cannot be imported. Unpack it, or save its table as CSV")
        return {root: format or _format_of(root, options, named=True) or "table"}
    if not root.is_dir():
        raise place.error("it is not a regular file" if root.exists() else "there is no such file or folder")
    for folder, subfolders, names in os.walk(root, onerror=_warn_of):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        for path in (Path(folder, name) for name in sorted(names) if name[0] != "."):
            if path.is_file() and not any(log == name.lower() for log in _CONFIGS.get(path.name, ()) for name in names):
                try:
                    path.open("rb").close()  # one that may not be opened is left out here, whatever its format
                    formats[path] = ARCHIVE if MANIFEST in names else _format_of(path, options, named=False)
                except OSError as error:
                    _warn_of(error)
    logs = {path: kind for path, kind in formats.items() if kind and (format in (None, kind) or kind == ARCHIVE)}
    for path in [path for path in logs if logs[path] == "table" and not _has_positions(path, root, options)]:
        Place(path).warn(f"left out: it has no column of steps or episodes. See {column_option('step', 'NAME')}")
        del logs[path]
    if copies := _copies(logs):
        place.warn(f"left out, as another file holds the same log: {_listed(copies)}")
    how = f"For a log with an unusual name, give its own path, and {option('--format', 'format=')}"
    configs = {path for home in set(map(home_of, logs, logs.values())) for path in configs_of(home, root, logs)}
    unknown = [path for path, kind in formats.items() if kind is None and Path(os.path.abspath(path)) not in configs]
    if not logs:
        others = f" Left out: {_listed(unknown)}." if unknown else ""
        raise place.error(f"it holds no {format} files" if format else f"it holds no log to import.{others} {how}")
    if unknown and format is None:
        place.warn(f"left out, as no known kind of log: {_listed(unknown)}. {how}")
    return {path: kind for path, kind in logs.items() if path not in copies}


def home_of(path: Path, kind: str) -> Path:
    """The folder of a file's run. Each of a trainer's checkpoints repeats the log so far."""
    folder = Path(os.path.abspath(path.parent))
    is_checkpoint = path.name.lower() == TRAINER_STATE and re.fullmatch(r"checkpoint-\d+", folder.name)
    return folder.parent if is_checkpoint or (kind == "trl" and folder.name == "completions") else folder


def configs_of(home: Path, root: Path, logs: dict[Path, str]) -> dict[Path, str]:
    """As `yaml_files`. A table that is imported alone may lie anywhere, so no config beside it is taken for its own."""
    is_loose = logs.get(root) == "table" and root.name.lower() not in ("progress.csv", *TRAINERS_TABLES)
    return {} if is_loose else yaml_files(home, Path(os.path.abspath(root)))


def partition_of(path: Path, root: Path, options: Options) -> tuple[Path, dict[str, str | None]]:
    """A Parquet file's path without the parts such as `env_id=3` that are columns with a role, and those columns."""
    columns = options.names_for(ROLES) - options.names_for(options.columns)
    columns |= {normal_name(name) for name in (*options.labels, *options.columns.values()) if name}
    rest, cells = root, {}
    for part in path.relative_to(root).parts:
        name, is_pair, cell = part.partition("=")
        if is_pair and part != path.name and normal_name(name) in columns and is_parquet(path):
            cells[name] = None if cell == "__HIVE_DEFAULT_PARTITION__" else unquote(cell)
        else:
            rest /= part
    return rest, cells


def _copies(logs: dict[Path, str]) -> set[Path]:
    """The files that hold less of a log than another does."""
    trials, versions = {path.parent for path in logs if logs[path] == "tune"}, dict[Path, dict[Path, tuple[int, ...]]]()
    for path, kind in logs.items():
        size, is_json = path.stat().st_size, path.suffix.lower() == ".json"
        if path.parent in trials and kind in ("tune", "tensorboard"):
            # Only Tune's JSON has the keys that appeared late.
            versions.setdefault(path.parent, {})[path] = (kind == "tune", size > 0, is_json)
        elif path.name.lower() in ("progress.csv", "progress.json", TRAINER_STATE):
            versions.setdefault(home_of(path, kind) / path.stem.lower(), {})[path] = (not is_json, size)
    return {path for ranks in versions.values() for path in sorted(ranks, key=ranks.__getitem__)[:-1]}


def _warn_of(error: OSError) -> None:
    Place(error.filename).warn(f"left out: {error.strerror}")


def _listed(paths: Iterable[Path]) -> str:
    """Each name once, and those that could be logs first."""
    logs_first = sorted(paths, key=lambda path: (path.suffix.lower() not in _LOG_SUFFIXES, path))
    names = [name + f" ({n} files)" * (n > 1) for name, n in Counter(path.name for path in logs_first).items()]
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)


def _format_of(path: Path, options: Options, *, named: bool) -> str | None:
    """`named` says that the user gave this very file, so its name need not be the usual one."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if name.endswith(MONITOR_SUFFIX):
        return "monitor"
    if "tfevents" in name and suffix not in _TABLE_SUFFIXES:
        return None if name.endswith(".profile-empty") else "tensorboard"
    if name == "evaluations.npz" or (named and suffix == ".npz"):
        return "evaluations"
    if not named and suffix not in (*_LOG_SUFFIXES, ""):
        return None
    if is_parquet(path):
        return "trl" if TRL_NAME.fullmatch(name) and not (options.columns or options.labels) else "table"
    head, beside_params = peek(path, options.encoding).lower(), path.with_name("params.json").exists()
    has_iterations = re.search(r"training[ _-]iteration", head)
    if name == "result.json" and (named or beside_params or (has_iterations and looks_like_json(head))):
        return "tune"
    if looks_like_json(head):
        if all(key in head for key in ('"start"', '"steps"', '"messages"')) and not has_iterations:
            return "phantom"
        if re.fullmatch(r"\d+\.jsonl", name) and '"input":' in head:
            return "verl"
        return "tune" if named and has_iterations else "table" if named or name in TRAINERS_TABLES else None
    if not named and suffix not in _TABLE_SUFFIXES:
        return "table" if DOWNLOAD_JSON.match(head) or (name == SPINNING_UP and head) else None
    if re.search(r'#\{"+t_start', head[:4096]):
        return "monitor"
    if name == "progress.csv" and (has_iterations or (not head and beside_params)):
        return "tune"
    return "tune" if has_iterations and named and "time_this_iter_s" in head else "table"


def _has_positions(path: Path, root: Path, options: Options) -> bool:
    if is_parquet(path):
        try:
            with parquet_file(path) as file:
                cells = [*file.schema_arrow.names, *range_index(file), *partition_of(path, root, options)[1]]
        except UnreadableFileError:
            return True  # its reader gives the cause
    else:
        head = peek(path, options.encoding)
        if DOWNLOAD_JSON.match(head) or any(name and name in head for name in options.columns.values()):
            return True
        cells = re.split(f'[,;\t|"\r\n{re.escape(options.separator or "")}]', head)
    positions = options.names_for(POSITION_ROLES)
    return any(name in positions or is_tools_step(path, name) for name in map(normal_name, cells))
