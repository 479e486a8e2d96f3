"""Asking the package and the naive model the same things, and comparing their answers."""

import math
import warnings
from datetime import datetime
from functools import partial

import numpy as np
import pandas as pd
import pytest

from metrana.model.errors import MetranaWarning
from metrana.query import QueryValueError
from tests.query.naive.data import Refused, Undecided
from tests.query.naive.maths import Near
from tests.query.naive.selectors import is_missing, real_options
from tests.query.questions import Questions

_TAKE_TEXT = {"series", "series_summaries", "filter", "order_by"}


def plain(value):
    """A cell or an index entry as a Python value; None where it is missing."""
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, np.generic):
        value = value.item()
    if value is pd.NA or value is pd.NaT or is_missing(value):
        return None
    return value.to_pydatetime() if isinstance(value, pd.Timestamp) else value


def rows_of(frame):
    columns = {name: [plain(cell) for cell in frame[name].tolist()] for name in frame.columns}
    return [{name: cells[row] for name, cells in columns.items()} for row in range(len(frame))]


def indexed_rows_of(frame):
    assert frame.index.is_unique
    keys = [plain(key if isinstance(key, tuple) else (key,)) for key in frame.index.tolist()]
    return dict(zip(keys, rows_of(frame), strict=True))


def assert_agree(got, expected, where="the result"):
    if isinstance(expected, dict):
        extra, lacking = got.keys() - expected.keys(), expected.keys() - got.keys()
        assert not extra and not lacking, f"{where} has {list(extra)[:5]} too many, and lacks {list(lacking)[:5]}"
        for key in expected:
            assert_agree(got[key], expected[key], f"{where}[{key!r}]")
    elif isinstance(expected, list):
        for n, pair in enumerate(zip(got, expected, strict=False)):
            assert_agree(*pair, f"{where}[{n}]")
        assert len(got) == len(expected), f"{where} has {len(got)} entries, not {len(expected)}"
    else:
        assert _same(got, expected), f"{where} is {got!r}, not {expected!r}"


def _same(got, expected):
    if isinstance(expected, Near):
        if math.isnan(expected.value):
            return expected.error == math.inf or got is None
        return got is not None and (got == expected.value or abs(got - expected.value) <= expected.error)
    if is_missing(expected):
        return is_missing(got)
    if isinstance(expected, bool | datetime) or isinstance(got, bool):
        return type(got) is type(expected) and got == expected
    return got == expected


class Interview:
    """Puts random questions to one call. It fails on a wrong answer, and if too few answers held anything."""

    def __init__(self, seed, runs, count):
        self._seed, self._runs, self._count = seed, runs, count

    def hold(self, make_arguments, model, call, compare, *, about_runs=False):
        """`compare(result, expected, arguments)` asserts, and returns whether there was anything to compare."""
        telling = 0
        for number in range(self._count):
            run = self._runs[number % len(self._runs)]
            questions = Questions(f"{self._seed}/{call.__name__}/{number}").about(None if about_runs else run)
            arguments = make_arguments(questions)
            given = real_options(arguments)
            if questions.chance(0.2):
                given |= {name: _as_text(given[name]) for name in given.keys() & _TAKE_TEXT}
            subject = () if about_runs else (run,)
            ask = partial(_without_warnings, call, *(run.name for run in subject), **given)
            try:
                try:
                    expected = model(*subject, **arguments)
                except Refused:
                    with pytest.raises(QueryValueError):
                        ask()
                else:
                    telling += bool(compare(ask(), expected, arguments))
            except Undecided:
                continue
            except (Exception, pytest.fail.Exception) as error:
                asked = f"{call.__name__}({run.name!r}, **{given})"
                raise AssertionError(f"seed {self._seed}, question {number}: {asked}\n{error}") from error
        assert telling >= 0.25 * self._count, f"only {telling} of {self._count} answers held anything"


def _as_text(argument):
    return [item.render() for item in argument] if isinstance(argument, list) else argument.render()


def _without_warnings(call, *arguments, **options):
    """The package's own warnings are tested elsewhere; any other, such as NumPy's of an overflow, is a fault."""
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        warnings.simplefilter("ignore", MetranaWarning)
        return call(*arguments, **options)
