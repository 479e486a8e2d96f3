"""Conditions on what an episode holds: its text, and whether it has traces or a video."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from metrana.model.errors import NoMatchingSeriesWarning, QueryValueError, suggest
from metrana.read import checks
from metrana.read.conditions import LIST_OPERATORS, Condition
from metrana.read.rendering import render_list, render_literal, render_name
from metrana.read.scope import Scope
from metrana.store import public_tables as tables
from metrana.store.databases.bulk import in_batches
from metrana.store.databases.expressions import Expression, whole
from metrana.store.databases.joins import alias_of

_TABLES = {"trace": tables.traces, "text": tables.texts, "video": tables.videos}


@dataclass(frozen=True, eq=False)
class PlacedLookup:
    """A lookup of attributes that also says which episode its row is."""

    lookup: Callable[..., Expression]
    environment_id: Expression
    episode: Expression
    environments: sa.Select[tuple[int]]  # the ids of all those that the query may ask about

    def __call__(self, *arguments: Any) -> Expression:
        return self.lookup(*arguments)


class ContentTest(Condition):
    """A condition that can differ from any episode to the next."""

    def to_sql(self, scope: Scope, lookup: object) -> Expression:
        if not isinstance(lookup, PlacedLookup):
            raise QueryValueError(f"{self.render()} is a test of an episode, so it cannot filter runs")
        return self._holds(scope, lookup)

    def _holds(self, scope: Scope, place: PlacedLookup) -> Expression:
        raise NotImplementedError


def content_test(function: str, argument: str, operator: str | None = None, value: Any = None) -> Condition:
    """From the expression language: `has(argument)`, or `text(argument) operator value`."""
    if function.lower() == "has" and operator is None:
        return Has(argument.lower())
    if function.lower() != "text" or operator is None:
        raise QueryValueError('expected has(trace), text(name) CONTAINS "...", or a series such as name(scale=EPISODE)')
    text = TextFilter(argument)
    tests: dict[str, Callable[[Any], Condition]] = {
        "==": text.eq,
        "~=": text.matches,
        "CONTAINS": text.contains,
        "CONTAINS ANY": text.contains_any,
        "CONTAINS ALL": text.contains_all,
        "EXISTS": lambda _: text.exists(),
    }
    if operator not in tests:
        raise QueryValueError(f"a text is tested with {', '.join(tests)}")
    return tests[operator](value)


@dataclass(frozen=True, repr=False)
class Has(ContentTest):
    """The condition that an episode has a stored "trace", a "text" or a "video".

    Args:
        content: One of those three words.

    Examples:
        >>> with metrana.init("ppo-1") as run:
        ...     run.log_rollout([1.0, 2.0], [True, True], rl_step=0, time_axis=None, traces={"action": [3, 4]})
        >>> len(QueryClient().fetch_rl_episodes("ppo-1", filter=Has("trace")))
        2
    """

    content: str

    def __post_init__(self) -> None:
        if checks.text(self.content, "the argument of Has") not in _TABLES:
            raise QueryValueError(f"an episode can have a trace, a text or a video, not {self.content!r}")

    def render(self) -> str:
        """The condition in the expression language."""
        return f"has({self.content})"

    def _holds(self, scope: Scope, place: PlacedLookup) -> Expression:
        return _any_row(scope, _TABLES[self.content].alias(), place)


@dataclass(frozen=True, eq=False)
class TextFilter:
    """Makes conditions on an episode's text of one name. They hold if any agent's or step's text passes.

    Args:
        name: As given to `log_text`.

    Examples:
        >>> with metrana.init("grpo-1") as run:
        ...     run.log_rollout([1.0, 0.0], [True, True], rl_step=0, time_axis=None, env_id=["sum", "riddle"])
        ...     run.log_text("answer", ["It is 4.", "I cannot say."], env_id=["sum", "riddle"])
        >>> refusals = QueryClient().fetch_rl_episodes("grpo-1", filter=TextFilter("answer").contains("cannot"))
        >>> list(refusals["environment_id"])
        ['riddle']
    """

    name: str

    def __post_init__(self) -> None:
        checks.text(self.name, "a text's name")

    def contains(self, value: str) -> Condition:
        """The text has this substring, in the same case."""
        return self._test("CONTAINS", [value])

    def contains_any(self, values: Iterable[str]) -> Condition:
        """The text has one of these substrings."""
        return self._test("CONTAINS ANY", values)

    def contains_all(self, values: Iterable[str]) -> Condition:
        """One text has all these substrings."""
        return self._test("CONTAINS ALL", values)

    def matches(self, regex: str) -> Condition:
        """An unanchored RE2 search finds the pattern."""
        return self._test("~=", [checks.pattern(regex, "regex")])

    def eq(self, value: str) -> Condition:
        """The text is exactly this. `==` means the same."""
        return self._test("==", [value])

    __eq__ = eq  # type: ignore[assignment]

    def exists(self) -> Condition:
        """The episode has a text of this name."""
        return self._test("EXISTS", [])

    def _test(self, operator: str, values: Iterable[str]) -> Condition:
        return TextTest(self.name, operator, tuple(checks.texts(values, f"what the text {self.name!r} is tested for")))


@dataclass(frozen=True, repr=False)
class TextTest(ContentTest):
    name: str
    operator: str
    values: tuple[str, ...]

    def render(self) -> str:
        head = f"text({render_name(self.name)}) {self.operator}"
        if self.operator in LIST_OPERATORS:
            return f"{head} {render_list(self.values)}"
        return " ".join([head, *map(render_literal, self.values)])

    def _holds(self, scope: Scope, place: PlacedLookup) -> Expression:
        row, c = alias_of(tables.texts), tables.texts.c
        stored = sa.select().where(c.environment_id.in_(place.environments))
        named = stored.where(c.metric == self.name)
        if not scope.rows(named.add_columns(c.episode).limit(1)):
            known = scope.values(stored.add_columns(c.metric).distinct())
            scope.warn(NoMatchingSeriesWarning, f"no text {self.name!r} was logged.{suggest(self.name, known)}")
            return sa.false()
        return _any_row(scope, row, place, row.c.metric == self.name, self._passes(scope, row, named))

    def _passes(self, scope: Scope, row: sa.FromClause, named: sa.Select[tuple[()]]) -> Expression:
        if self.operator == "==":
            return row.c.text == self.values[0]
        if self.operator == "~=":  # neither database has RE2, so the texts pass through here
            search, c = checks.compiled(self.values[0]).search, tables.texts
            batches = in_batches(scope.connection, named.add_columns(_row_key(c), c.c.text), 256)
            return scope.dialect.among_texts(
                _row_key(row), [key for rows in batches for key, text in rows if search(text)]
            )
        each = [scope.dialect.contains(row.c.text, part) for part in self.values]
        return sa.or_(sa.false(), *each) if self.operator.endswith("ANY") else sa.and_(sa.true(), *each)


def _row_key(row: sa.FromClause) -> Expression:
    key: Expression = row.c.name
    for name in ("environment_id", "episode", "evaluation", "env_step"):
        key = key.concat(",").concat(sa.cast(row.c[name], sa.Text))
    return key


def _any_row(scope: Scope, row: sa.FromClause, place: PlacedLookup, *tests: Expression) -> Expression:
    kind = [] if scope.evaluation is None else [row.c.evaluation == whole(int(scope.evaluation))]
    exists = sa.exists().where(
        row.c.environment_id == place.environment_id, row.c.episode == place.episode, *kind, *tests
    )
    return exists.correlate_except(row)
