"""Conditions, and the filters and orderings on attributes."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from metrana.model.errors import QueryTypeError, QueryValueError
from metrana.read import checks
from metrana.read.rendering import Literal, render_list, render_literal, render_name

ENV_ID = "environment_id"
ENV_LATEST_EPISODE = "latest_episode"
ENV_LATEST_RL_STEP = "latest_rl_step"

COMPARISONS = ("==", "!=", "<", "<=", ">", ">=")
LIST_OPERATORS = ("IN", "NOT IN", "CONTAINS ANY", "CONTAINS ALL")


class Condition:
    """A test of an environment, an episode or a run. Combine conditions with `&`, `|` and `~`."""

    def render(self) -> str:
        """The condition in the expression language."""
        raise NotImplementedError

    def __and__(self, other: "Condition") -> "Condition":
        return Junction.of("AND", [self, other])

    def __or__(self, other: "Condition") -> "Condition":
        return Junction.of("OR", [self, other])

    def __invert__(self) -> "Condition":
        return Negation(self)

    def __bool__(self) -> bool:
        raise QueryTypeError("a condition is not a bool: use &, | and ~ for and, or and not, with parentheses")

    def __repr__(self) -> str:
        return f"<Condition {self.render()}>"


@dataclass(frozen=True, repr=False)
class Junction(Condition):
    operator: str  # AND, OR
    parts: tuple[Condition, ...]

    @classmethod
    def of(cls, operator: str, parts: Iterable[Condition]) -> "Junction":
        flat: list[Condition] = []
        for part in parts:
            if not isinstance(part, Condition):
                raise checks.wrong_type("each side of & and |", "a condition (put comparisons in parentheses)", part)
            flat += part.parts if isinstance(part, Junction) and part.operator == operator else [part]
        return cls(operator, tuple(flat))

    def render(self) -> str:
        return f" {self.operator} ".join(map(_as_operand, self.parts))


@dataclass(frozen=True, repr=False)
class Negation(Condition):
    part: Condition

    def render(self) -> str:
        return f"NOT {_as_operand(self.part)}"


@dataclass(frozen=True, repr=False)
class AttributeTest(Condition):
    path: str
    operator: str  # a comparison, a list operator, ~=, CONTAINS or EXISTS
    values: tuple[Literal, ...] = ()

    def render(self) -> str:
        head = f"attr({render_name(self.path)}) {self.operator}"
        if self.operator in LIST_OPERATORS:
            return f"{head} {render_list(self.values)}"
        return " ".join([head, *map(render_literal, self.values)])


def _as_operand(condition: Condition) -> str:
    return f"({condition.render()})" if isinstance(condition, Junction) else condition.render()


def leaves(condition: Condition, depth: int = 0) -> Iterator[Condition]:
    """The tests of which a condition is made."""
    if depth > 100:
        raise QueryValueError("the condition is nested more than 100 deep")
    if isinstance(condition, Junction):
        for part in condition.parts:
            yield from leaves(part, depth + 1)
    elif isinstance(condition, Negation):
        yield from leaves(condition.part, depth + 1)
    else:
        yield condition


class Comparable:
    """The six comparisons, as operators and as methods. One with a missing value is false, `!=` too."""

    def _compare(self, operator: str, value: object) -> Condition:
        raise NotImplementedError

    def eq(self, value: object) -> Condition:
        return self._compare("==", value)

    def ne(self, value: object) -> Condition:
        return self._compare("!=", value)

    def gt(self, value: object) -> Condition:
        return self._compare(">", value)

    def gte(self, value: object) -> Condition:
        return self._compare(">=", value)

    def lt(self, value: object) -> Condition:
        return self._compare("<", value)

    def lte(self, value: object) -> Condition:
        return self._compare("<=", value)

    __eq__, __ne__ = eq, ne  # type: ignore[assignment]
    __gt__, __ge__, __lt__, __le__ = gt, gte, lt, lte


@dataclass(frozen=True, eq=False)
class AttrFilter(Comparable):
    """Makes conditions on an attribute: `AttrFilter("cfg/policy") == "ppo"`."""

    path: str

    def __post_init__(self) -> None:
        checks.text(self.path, "an attribute's path")

    def _compare(self, operator: str, value: object) -> Condition:
        return self._test(operator, [value])

    def _test(self, operator: str, values: Iterable[object]) -> Condition:
        what = f"a value to compare with {self.path!r}"
        return AttributeTest(self.path, operator, tuple(checks.literal(value, what) for value in values))

    def matches(self, regex: str) -> Condition:
        """An unanchored RE2 search in a string."""
        return self._test("~=", [checks.pattern(regex, "regex")])

    def contains(self, value: str) -> Condition:
        """A case-sensitive substring of a string, or a member of a set."""
        return self._test("CONTAINS", [checks.text(value, "the argument of contains")])

    def contains_any(self, values: Iterable[str]) -> Condition:
        """An OR of `contains`."""
        return self._test("CONTAINS ANY", checks.texts(values, "each value of contains_any"))

    def contains_all(self, values: Iterable[str]) -> Condition:
        """An AND of `contains`."""
        return self._test("CONTAINS ALL", checks.texts(values, "each value of contains_all"))

    def is_in(self, values: Iterable[object]) -> Condition:
        """An OR of `==`."""
        return self._test("IN", checks.listed(values))

    def not_in(self, values: Iterable[object]) -> Condition:
        """An AND of `!=`."""
        return self._test("NOT IN", checks.listed(values))

    def exists(self) -> Condition:
        """The attribute has a value."""
        return self._test("EXISTS", [])


@dataclass(frozen=True)
class AttrOrderBy:
    """Orders by an attribute, ascending unless `.desc()`. Missing values and sets come last either way."""

    path: str
    descending: bool = False

    def __post_init__(self) -> None:
        checks.text(self.path, "an attribute's path")

    def asc(self) -> "AttrOrderBy":
        return replace(self, descending=False)

    def desc(self) -> "AttrOrderBy":
        return replace(self, descending=True)

    def render(self) -> str:
        """The ordering in the expression language."""
        return f"attr({render_name(self.path)}) {'DESC' if self.descending else 'ASC'}"
