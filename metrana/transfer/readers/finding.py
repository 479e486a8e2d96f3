"""Finding what can be imported under a path, and telling each file's format."""

import hashlib
import os
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote

from metrana.transfer.files.delimited import normal_name
from metrana.transfer.files.parquet import is_parquet, parquet_file, range_index
from metrana.transfer.files.text_files import looks_like_json, peek
from metrana.transfer.problems import Place, column_option, option
from metrana.transfer.readers.monitor import SUFFIX
from metrana.transfer.readers.table_layout import ROLES, Options, position_names
from metrana.transfer.readers.tabular import DOWNLOAD_JSON, TRAINER_STATE
from metrana.transfer.whole_runs.archive import MANIFEST

ARCHIVE = "archive"
_TABLE_SUFFIXES = (".csv", ".tsv", ".parquet")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson", ".log", ".txt", "")
_PACKED_SUFFIXES = (".xlsx", ".xls", ".ods", ".gz", ".zip", ".bz2", ".xz", ".zst", ".tar", ".wandb", ".pkl", ".npy")
_JSON_TABLES = ("progress.json", TRAINER_STATE, "wandb-history.jsonl")
_MOST_NAMED = 40


class Folder(NamedTuple):
    """The files of one folder, by format."""

    path: Path
    files: dict[str, list[Path]]
    partitions: dict[Path, dict[str, str]]  # the columns that a Parquet file's path holds

    @property
    def origin(self) -> str:
        return hashlib.sha256(os.fsencode(self.path.resolve())).hexdigest()

    @property
    def size(self) -> int:
        return sum(path.stat().st_size for paths in self.files.values() for path in paths)

    @property
    def experiment(self) -> str | None:
        """Tune and Spinning Up keep an experiment's runs in one folder."""
        path = Path(os.path.abspath(self.path))
        is_trial = "tune" in self.files and any(path.parent.glob("experiment_state*.json"))
        is_seed = re.search(r"_s\d+$", path.name) and (path / "progress.txt").exists()
        return path.parent.name if is_trial or is_seed else None


def discover(root: Path, format: str | None, options: Options) -> list[Folder]:
    place = Place(str(root))
    if not root.exists():
        raise place.error("there is no such file or folder")
    if not root.is_dir():
        if not root.is_file():
            raise place.error("it is not a regular file. Save it as one first")
        if format is None and root.suffix.lower() in _PACKED_SUFFIXES and "\x00" in peek(root, "latin-1"):
            raise place.error(f"a {root.suffix} file cannot be imported. Unpack it, or save its table as CSV")
        return [Folder(root.parent, {format or _format_of(root, options, named=True) or "table": [root]}, {})]
    folders, unknown, copies = [], list[Path](), list[Path]()
    for folder, subfolders, names in os.walk(root, onerror=_raise):
        subfolders[:] = sorted(name for name in subfolders if not name.startswith("."))
        paths = [path for name in sorted(names) if (path := Path(folder, name)).is_file() and name[0] != "."]
        if MANIFEST in names:
            folders.append(Folder(Path(folder), {ARCHIVE: paths}, {}))
        elif files := _choose(paths, root, format, options, unknown, copies):
            folders.append(Folder(Path(folder), files, {}))
    if copies:
        place.warn(f"left out, as another file beside each holds the same log: {_listed(copies)}")
    how = f"For a log with an unusual name, give its own path, and {option('--format', 'format=')}"
    if not folders:
        others = f" Left out: {_listed(unknown)}." if unknown else ""
        raise place.error(f"it holds no {format} files" if format else f"it holds no log to import.{others} {how}")
    if unknown and format is None:
        place.warn(f"left out, as no known kind of log: {_listed(unknown)}. {how}")
    return folders


def partition_of(path: Path, root: Path, options: Options) -> tuple[Path, dict[str, str]]:
    """A Parquet file's folder without the parts such as `env_id=3` that are columns with a role, and those columns."""
    given = [*options.labels, *filter(None, options.columns.values())]
    usual = (name for role, names in ROLES.items() if role not in options.columns for name in (role, *names))
    columns, home, cells = {*usual, *map(normal_name, given)}, root, {}
    for part in path.relative_to(root).parts[:-1]:
        name, is_pair, cell = part.partition("=")
        if is_pair and normal_name(name) in columns and is_parquet(path):
            cells[name] = unquote(cell)
        else:
            home /= part
    return home, cells


def _raise(error: OSError) -> None:
    raise error


def _listed(paths: Sequence[Path]) -> str:
    """Each name once, and those that could be logs first."""
    logs_first = sorted(paths, key=lambda path: path.suffix.lower() not in _TABLE_SUFFIXES + _JSON_SUFFIXES[:-1])
    names = [name + f" ({n} files)" * (n > 1) for name, n in Counter(path.name for path in logs_first).items()]
    return ", ".join(names[:_MOST_NAMED]) + f" and {len(names) - _MOST_NAMED:,} more" * (len(names) > _MOST_NAMED)


def _choose(
    paths: Sequence[Path], root: Path, wanted: str | None, options: Options, unknown: list[Path], copies: list[Path]
) -> dict[str, list[Path]]:
    files: dict[str, list[Path]] = {}
    names = {path.name for path in paths}
    for path in paths:
        found = _format_of(path, options, named=False)
        is_config = names.intersection(
            {"params.json": ["result.json", "progress.csv"], "config.json": ["progress.txt"]}.get(path.name, ())
        )
        if found is None and not is_config:
            unknown.append(path)
        elif found is None or wanted not in (None, found):
            continue
        elif path.name == "progress.json" and "progress.csv" in names:
            copies.append(path)
        elif found != "table" or _has_positions(path, root, options):
            files.setdefault(found, []).append(path)
        else:
            how = column_option("step", "NAME")
            Place(str(path)).warn(f"left out: it has no column of steps or episodes. See {how}")
    if "tune" in files:
        # Tune writes the same results three times, and only the JSON has the keys that appeared late.
        *others, best = sorted(
            files["tune"], key=lambda path: (path.stat().st_size > 0, path.suffix.lower() == ".json")
        )
        files["tune"] = [best]
        copies += others + files.pop("tensorboard", [])
    return files


def _format_of(path: Path, options: Options, *, named: bool) -> str | None:
    """`named` says that the user gave this very file, so its name need not be the usual one."""
    name, suffix = path.name.lower(), path.suffix.lower()
    if name.endswith(SUFFIX):
        return "monitor"
    if "tfevents" in name and suffix not in _TABLE_SUFFIXES:
        return None if name.endswith(".profile-empty") else "tensorboard"
    if name == "evaluations.npz" or (named and suffix == ".npz"):
        return "evaluations"
    if not named and suffix not in _TABLE_SUFFIXES + _JSON_SUFFIXES:
        return None
    if is_parquet(path):
        return "table"
    head, beside_params = peek(path, options.encoding).lower(), path.with_name("params.json").exists()
    has_iterations = re.search(r"training[ _-]iteration", head)
    if name == "result.json" and (named or beside_params or (has_iterations and looks_like_json(head))):
        return "tune"
    if looks_like_json(head):
        if all(key in head for key in ('"start"', '"steps"', '"messages"')) and not has_iterations:
            return "phantom"
        if re.fullmatch(r"\d+\.jsonl", name) and '"input":' in head:
            return "verl"
        return "tune" if named and has_iterations else "table" if named or name in _JSON_TABLES else None
    if not named and suffix not in _TABLE_SUFFIXES:
        return "table" if DOWNLOAD_JSON.match(head) or (name == "progress.txt" and head) else None
    if re.search(r'#\{"+t_start', head[:4096]):
        return "monitor"
    if name == "progress.csv" and (has_iterations or (not head and beside_params)):
        return "tune"
    return "tune" if has_iterations and named and "time_this_iter_s" in head else "table"


def _has_positions(path: Path, root: Path, options: Options) -> bool:
    if is_parquet(path):
        with parquet_file(path, Place(str(path))) as file:
            cells = [*file.schema_arrow.names, *range_index(file), *partition_of(path, root, options)[1]]
    else:
        head = peek(path, options.encoding)
        if DOWNLOAD_JSON.match(head) or any(
            name and name in head for name in (*options.columns.values(), "_step__MIN")
        ):
            return True
        cells = re.split(f'[,;\t|"\r\n{re.escape(options.separator or "")}]', head)
    return not {*position_names(options), "_step", "totalenvinteracts"}.isdisjoint(map(normal_name, cells))
