"""Groups of runs: named by the caller, or made from the values of the runs' attributes."""

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

import pandas as pd
import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning, QueryValueError, UnevenRunsWarning
from metrana.read import cautions, checks
from metrana.read.conditions import AttrFilter, AttrOrderBy
from metrana.read.frames import table_frames
from metrana.read.rendering import some_names
from metrana.read.scope import Scope, StoredRun
from metrana.read.sql import runs as run_sql
from metrana.read.sql import table
from metrana.store import public_tables as tables


@dataclass(frozen=True)
class RunGroups:
    levels: list[str]  # the names of a key's parts
    members: dict[tuple[Hashable, ...], list[StoredRun]]

    @property
    def everyone(self) -> list[StoredRun]:
        return list(dict.fromkeys(run for runs in self.members.values() for run in runs))

    def index(self, lengths: list[int]) -> list[pd.Index]:
        """The levels of an index that has each group's key that many times."""
        return [
            pd.Index([key[place] for key in self.members], name=name, tupleize_cols=False).repeat(lengths)
            for place, name in enumerate(self.levels)
        ]

    def name(self, key: tuple[Hashable, ...]) -> str:
        """For a message."""
        parts = zip(self.levels, key, strict=True)
        return ", ".join(_shown(value) if level == "group" else f"{level}={_shown(value)}" for level, value in parts)

    def of_seeds(self, scope: Scope) -> "RunGroups":
        """Without the runs that only hold another's rewound or displaced data, in groups that have real runs too."""
        runs = tables.runs.c
        has_writer = sa.exists().where(tables.writers.c.run_id == runs.id)
        aside = set(scope.values(sa.select(runs.id).where(scope.in_project, runs.sibling_of.is_not(None), ~has_writer)))
        members = {key: [run for run in all_ if run.id not in aside] or all_ for key, all_ in self.members.items()}
        left_out = [
            run.name for key, all_ in self.members.items() if all_ != members[key] for run in all_ if run.id in aside
        ]
        if left_out:
            message = f"rewound or displaced data is no seed, so the groups leave out {some_names(left_out)}"
            scope.warn(UnevenRunsWarning, message)
        return RunGroups(self.levels, members)


def _shown(value: Hashable) -> str:
    """A sweep's 3 * 0.0001 is 0.00030000000000000003."""
    return repr(float(f"{value:.12g}") if isinstance(value, float) else value)


def select(scope: Scope, groups: object, group_by: object = None) -> RunGroups:
    """`groups` maps names to runs. With `group_by` each is split further, and it may also be just runs."""
    paths = list(dict.fromkeys(checks.texts(group_by, "each of group_by")))
    if hasattr(groups, "items"):
        chosen = RunGroups(["group"], _named_groups(scope, groups))
    elif paths:
        chosen = RunGroups([], {(): run_sql.select(scope, groups)})
    else:
        expected = 'a mapping of names to runs, such as {"ppo": ["ppo-1", "ppo-2"]}, unless group_by is given'
        raise checks.wrong_type("groups", expected, groups)
    if not chosen.members:
        raise QueryValueError("groups is empty: give at least one")
    for key in (key for key, runs in chosen.members.items() if not runs):
        scope.warn(NoMatchingSeriesWarning, f"no run is in the group {chosen.name(key)}" if key else "no run is chosen")
    return _split(scope, chosen, paths) if paths else chosen


def _named_groups(scope: Scope, groups: Any) -> dict[tuple[Hashable, ...], list[StoredRun]]:
    """Lists of names are looked up together."""
    lists = {name: checks.texts(runs, "a run's name") for name, runs in groups.items() if isinstance(runs, list)}
    by_name = {run.name: run for run in run_sql.select(scope, [name for names in lists.values() for name in names])}
    return {
        (name,): [by_name[one] for one in dict.fromkeys(lists[name])] if name in lists else run_sql.select(scope, runs)
        for name, runs in groups.items()
    }


def _split(scope: Scope, groups: RunGroups, paths: list[str]) -> RunGroups:
    theirs = AttrFilter("sys/name").is_in(run.name for run in groups.everyone)
    built = run_sql.build(scope, table.Request(theirs, [*map(AttrOrderBy, paths)], paths))
    if sets := [path for path, kinds in built.paths.items() if "string_set" in kinds]:
        raise QueryValueError(f"cannot group by {sets[0]!r}, which holds sets; name groups by conditions on it")
    frame = table_frames.read(scope, built)
    cautions.of_run_attributes(scope, frame["name"].tolist(), paths)
    columns = [frame.iloc[:, n - len(paths)].astype(object) for n in range(len(paths))]
    values = zip(*(column.where(column.notna(), None) for column in columns), strict=True)
    in_order = dict(zip(frame["name"], values, strict=True))
    members: dict[tuple[Hashable, ...], list[StoredRun]] = {}
    for key, runs in groups.members.items():
        by_name = {run.name: run for run in runs}
        for name in filter(by_name.__contains__, in_order):
            members.setdefault((*key, *in_order[name]), []).append(by_name[name])
    return RunGroups([*groups.levels, *paths], members)
