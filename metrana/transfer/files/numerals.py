"""Numbers as people and spreadsheets write them."""

import re
import unicodedata
from collections.abc import Iterable

from metrana.transfer.problems import option

_MISSING = frozenset({"", "na", "n/a", "#n/a", "<na>", "null", "none"})
_WORDS = {"true": 1.0, "false": 0.0, "\u221e": float("inf"), "-\u221e": -float("inf")}
_PLAIN = re.compile(r"[-+]?(?:(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?|nan|inf|infinity)")
# What is unambiguous has exactly one reading; 1,234 and 1.234 have two.
_READINGS = {
    mark: re.compile(
        rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:[{other} '\u2019]\d{{3}})+)(?:[{mark}]\d*)?|[{mark}]\d+)(?:e[-+]?\d+)?"
    )
    for mark, other in (".,", ",.")
}


def parse(cell: str, decimal: str | None) -> float | None:
    """None for a cell that marks a missing value. Raises ValueError with the rest of a sentence about the cell."""
    text = _normal(cell)
    if text in _MISSING:
        return None
    if text in _WORDS:
        return _WORDS[text]
    if (decimal == "." or "." not in text) and _PLAIN.fullmatch(text):
        return float(text)
    readings = _readings(text)
    if decimal in readings:
        return readings[decimal]
    if decimal is None and len(set(readings.values())) == 1:
        return readings.popitem()[1]
    if not readings:
        raise ValueError("is not a number")
    how = option("--decimal . or --decimal ,", "decimal=")
    if decimal is None:
        raise ValueError(f"could be {readings['.']:g} or {readings[',']:g}. Give the decimal mark with {how}")
    raise ValueError(f"is not a number with the decimal mark {decimal!r}. If that is the wrong mark, use {how}")


def is_number(cell: str) -> bool:
    """Under either decimal mark."""
    text = _normal(cell)
    return bool(text in _WORDS or _PLAIN.fullmatch(text) or _readings(text))


def is_missing(cell: str) -> bool:
    return _normal(cell) in _MISSING


def decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark of the first cell that can be read in only one way."""
    for cell in cells:
        if ("." in cell or "," in cell) and len(readings := _readings(_normal(cell))) == 1:
            return next(iter(readings))
    return None


def _normal(cell: str) -> str:
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-")
    return cell.strip().lower()


def _readings(text: str) -> dict[str, float]:
    return {
        mark: float(re.sub(rf"[^-+\de{mark}]", "", text).replace(",", "."))
        for mark, pattern in _READINGS.items()
        if pattern.fullmatch(text)
    }
