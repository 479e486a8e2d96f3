"""Every error and warning that the package raises on purpose."""

import difflib
from collections.abc import Iterable
from typing import Literal, NamedTuple


class Advice(NamedTuple):
    """What to do about a fault, for a reader in Python, in a shell and in the portal. Empty where it cannot be done."""

    python: str
    shell: str = ""
    portal: str = ""


class Advised(Exception):
    """An error or a warning whose text is its cause, followed by its advice for Python."""

    def __init__(self, *args: object, advice: Advice | None = None) -> None:
        super().__init__(*(args if advice is None else (f"{args[0]} {advice.python}".rstrip(),)))
        self._advice = advice


def worded_for(place: Literal["shell", "portal"], fault: BaseException) -> str:
    """The text of an error or a warning, with advice that can be followed in that place."""
    if not isinstance(fault, Advised) or fault._advice is None:
        return str(fault)
    cause = str(fault).removesuffix(fault._advice.python).rstrip()
    return f"{cause} {getattr(fault._advice, place)}".rstrip()


class MetranaError(Advised):
    """The base of every error of this package."""


class MetranaValidationError(MetranaError, ValueError):
    """A call's input was refused, and none of it was stored."""


class MetranaNotInitializedError(MetranaError):
    """There is no open run to log to."""


class MetranaRunAlreadyExistsError(MetranaError):
    """The run's name is taken."""


class MetranaRunTakenOverError(MetranaError):
    """A newer writer has taken over this one's series, or rewound its run."""


class MetranaStoreError(MetranaError):
    """The store is missing, unreachable, not a store, or of a format that this version cannot use."""


class RefusedError(MetranaStoreError):
    """A team's server will not do it, however often it is asked. Users catch it as a `MetranaStoreError`."""


class MetranaMissingExtraError(MetranaError, ImportError):
    """An optional dependency is not installed."""


class MetranaQueryError(MetranaError):
    """A query was refused."""


class QueryValueError(MetranaQueryError, ValueError):
    """A query's argument has a value that cannot be answered."""


class QueryTypeError(MetranaQueryError, TypeError):
    """A query's argument has the wrong type."""


class QueryNotFoundError(QueryValueError):
    """A query names a run or an environment that does not exist."""


class QueryTimeoutError(MetranaQueryError):
    """A query ran past the client's `timeout_secs`."""


class MetranaWarning(Advised, UserWarning):
    """The base of every warning of this package."""


class NoMatchingSeriesWarning(MetranaWarning):
    """A selector matches no series."""


class NoMatchingAttributeWarning(MetranaWarning):
    """A query names an attribute that was never logged."""


class NonFiniteWarning(MetranaWarning):
    """A summary skipped NaN or infinite points."""


class IncompleteEpisodeWarning(MetranaWarning):
    """An episode column is blank because the episode is still running."""


class VaryingAttributeWarning(MetranaWarning):
    """An attribute that is shown or tested changes within what the result pools."""


class EmptyResultWarning(MetranaWarning):
    """A result is empty, for the reason that the message gives."""


class MissingTracesWarning(MetranaWarning):
    """An episode's traces were not kept, or some of them were cut short."""


class SampledSummariesWarning(MetranaWarning):
    """A query reads summaries of observations or actions, which only a sample of the episodes has."""


class MixedEvaluationWarning(MetranaWarning):
    """Training and evaluation share an environment, and the result mixes their episodes."""


class UnevenRunsWarning(MetranaWarning):
    """A run cuts its group's curve short, or empties it."""


class EarlierEpisodeWarning(MetranaWarning):
    """An environment has not reached the episode that was asked for, so an earlier one is shown."""


def suggest(name: str, known: Iterable[str]) -> str:
    """A sentence for the end of a message, with the names nearest to `name`; empty if there are no names."""
    names = sorted(set(known))
    if near := difflib.get_close_matches(name[:200], names, n=3):
        return f" Did you mean {' or '.join(map(repr, near))}?"
    if not names:
        return ""
    more = f" and {len(names) - 5} more" if len(names) > 5 else ""
    return f" There {'is' if len(names) == 1 else 'are'} {', '.join(map(repr, names[:5]))}{more}."
