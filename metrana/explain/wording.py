"""The sentences of an explanation."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

ASSOCIATION = "This is an association, not proof: the cause may be something else that these episodes share."
_MOST_NAMES = 8
_PLACES = {"episode": "episode", "env_step": "step"}


def numbers(*values: float) -> list[str]:
    """Each with three digits, or as many more as it takes to tell them apart."""
    for digits in range(3, 18):
        texts = [
            f"{value:,.0f}" if 10**digits <= abs(value) + 0.5 < 1e12 else f"{value + 0.0:.{digits}g}"
            for value in values
        ]
        if len(set(texts)) >= len(set(values)) or all(math.isclose(value, values[0]) for value in values):
            break
    return texts


def percent(fraction: float) -> str:
    return f"{100 * fraction:.1g}%" if 1e-6 < abs(fraction) < 0.01 else f"{fraction:.0%}"


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def steps(first: int, last: int) -> str:
    return f"RL step {first}" if first == last else f"RL steps {first}-{last}"


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMES:
        return f"{', '.join(names[:_MOST_NAMES])} and {len(names) - _MOST_NAMES:,} more"
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def movement(expected: float, after: float) -> str:
    return "{} from {} to {}".format("fell" if after < expected else "rose", *numbers(expected, after))


def headline(name: str, when: str, expected: float, after: float, *, is_clear: bool, is_lasting: bool) -> str:
    old, new = numbers(expected, after)
    if not is_clear:
        return f"The mean {name} barely moved in {when} ({new}, with {old} expected), but some episodes did."
    # A percentage of a mean near or below zero misleads.
    size = f" {percent(abs(after / expected - 1))}" if 0 <= after < 3 * expected else ""
    since = ", and has not come back" if is_lasting else ""
    return f"The mean {name} {'fell' if after < expected else 'rose'}{size} in {when}, from {old} to {new}{since}."


def finding(row: Mapping[str, Any], who: str, *, is_clear: bool, is_new: bool, rest: float) -> str:
    """`who` names the slice, and `rest` is the mean of the other episodes in the window."""
    share = row["share"]
    if not is_clear or not share > 0:
        opening = f"The change is in {who}"
    elif share > 1.15:
        opening = f"That is more than accounted for by {who}"
    else:
        opening = f"{'All' if share >= 0.995 else percent(share)} of that is {who}"
    size = counted(row["episodes"], "episode")
    if row["kind"] == "rate":
        detail = f"their mean {movement(row['expected'], row['after'])} ({size})"
    else:
        mine, others = numbers(row["after"], rest)
        change = "are new, at" if is_new else f"went from {percent(row['fraction_before'])} to"
        detail = f"they {change} {percent(row['fraction_after'])} of all episodes"
        if row["episodes"]:
            detail += f", and average {mine} against {others} for the rest ({size})"
    term = f", mostly in the term {row['term'].removeprefix('terms/')}" if row["term"] else ""
    return f"{opening}: {detail}{term}. See {row['environment_id']}, episode {row['episode']}."


def non_finite(point: Mapping[str, Any]) -> str:
    """Where a row of `find_non_finite` is."""
    value = "NaN" if math.isnan(point["value"]) else "infinite"
    known = {name: part for name, part in point.items() if not pd.isna(part)}
    name = point["series"]
    if "environment_id" not in known:
        return f"{name} was first {value} at step {point['rl_step']}."
    place = [point["environment_id"], *(f"{word} {known[key]}" for key, word in _PLACES.items() if key in known)]
    return f"{name} was first {value} in {', '.join(place)} (RL step {point['rl_step']})."
