"""Random arguments for queries about a run that `History` wrote."""

import math
import random

from tests.query.histories import ATTRIBUTES, NUMBERS, WORDS
from tests.query.naive.aggregates import places
from tests.query.naive.data import EPISODE, RUN, STEP, highest
from tests.query.naive.selectors import (
    COMPARISONS,
    Anchor,
    Attribute,
    AttributeTest,
    Bins,
    Label,
    Logic,
    Order,
    Range,
    Selection,
    Selector,
    SeriesTest,
)

FUNCTIONS = ["first", "last", "min", "max", "sum", "avg", "count", "std"]
AGGREGATIONS = ["avg", "min", "max", "sum", "std", "median"]
GROUPABLE = ["cfg/map", "cfg/hard", "cfg/seed", "cfg/lr", "when"]
_RL_METRICS = [
    *[("reward", STEP)] * 4,
    *[("offset", STEP), ("wild", STEP), ("team", STEP), ("ret", EPISODE)] * 2,
    *[("load", STEP), ("reward", EPISODE), ("team", EPISODE), ("wild", EPISODE)],
]
_RUN_METRICS = [(metric, RUN) for metric in ("loss", "loss", "offset", "wild", "team")]
_EVALUATION_TESTS = [
    ("evaluation", "", "true"),
    ("evaluation", "", "false"),
    ("evaluation", "_ne", "true"),
    ("evaluation", "_in", ("true", "false")),
]
_AGENT_TESTS = [
    ("agent", "", "a1"),
    ("agent", "", "a2"),
    ("agent", "_ne", "a1"),
    ("agent", "_matches", "^a"),
    ("agent", "_in", ("A1", "a2")),
    ("policy", "_ne", "p_"),
    ("policy", "_contains", "%"),
    ("policy", "_not_in", ("p%",)),
]
_PATTERNS = ["^m", "a.e", "e$", "(?i)^MA", "[%_]", r"\\", "é", "-1"]


class Questions(random.Random):
    """About the environments of `run`, or with no run, about runs themselves."""

    def about(self, run):
        self.run = run
        self.metrics = _RUN_METRICS if run is None else _RL_METRICS
        if run is None:
            self.values = {f"config/{path}": values for path, values in ATTRIBUTES.items()}
            self.values |= {"sys/tags": ATTRIBUTES["tags"], "sys/name": ["bandit", "p"], "sys/status": ["finished"]}
            self.reserved = {}
        else:
            self.values = {**ATTRIBUTES, "environment_id": run.environments}
            self.reserved = {
                "latest_episode": [episode or 0 for episode, _ in run.latest.values()],
                "latest_rl_step": [rl_step or 0 for _, rl_step in run.latest.values()],
            }
        return self

    def chance(self, probability):
        return self.random() < probability

    def some(self, **options):
        """Keyword arguments: each option is (probability, how to make it)."""
        return {name: make() for name, (probability, make) in options.items() if self.chance(probability)}

    def several(self, make, most):
        return list(dict.fromkeys(make() for _ in range(self.randint(1, most))))

    def series(self, function=None):
        metric, scale = self.choice(self.metrics)
        labels = ()
        if metric == "team" and self.chance(0.6):
            labels = tuple(self.sample(_AGENT_TESTS, self.choice([1, 1, 1, 2])))
        elif metric in ("reward", "ret", "loss") and self.chance(0.25):
            labels = (self.choice(_EVALUATION_TESTS),)
        return Selector(metric, scale, labels, function)

    def summary(self):
        return self.series(self.choice(FUNCTIONS))

    def condition(self, reserved=True, depth=2):
        if depth and self.chance(0.35):
            word = self.choice(["and", "or", "or", "not"])
            return Logic(word, tuple(self.condition(reserved, depth - 1) for _ in range(1 if word == "not" else 2)))
        if self.chance(0.55):
            return self._attribute_test({**self.values, **(self.reserved if reserved else {})})
        if self.chance(0.15):
            return SeriesTest(self.series())
        summary = self.summary()
        operand = self.choice([-1, 0, 0.25, 0.3137, 1, 2, 3])
        if summary.metric == "offset" and summary.function not in ("count", "std"):
            operand = 1e9 + 0.1
        return SeriesTest(summary, self.choice(list(COMPARISONS)), operand)

    def _attribute_test(self, values):
        path = self.choice(list(values))
        stored = self.choice(values[path])
        if self.chance(0.1):
            return AttributeTest(path, "exists")
        if isinstance(stored, set) or (isinstance(stored, str) and self.chance(0.5)):
            test = self.choice(["contains", "contains", "contains_any", "contains_all", "matches"])
            words = [*WORDS, "a", "_", "%"]
            operands = {"contains": self.choice(words), "matches": self.choice(_PATTERNS)}
            return AttributeTest(path, test, operands.get(test, tuple(self.sample(words, 2))))

        def operand():
            value = self.choice(values[path] if self.chance(0.85) else [*NUMBERS, True, "1", float(2**53)])
            return operand() if isinstance(value, set) or (isinstance(value, float) and math.isnan(value)) else value

        if self.chance(0.25):
            return AttributeTest(path, self.choice(["is_in", "not_in"]), (operand(), operand()))
        return AttributeTest(path, self.choice(list(COMPARISONS)), operand())

    def order(self):
        by = self.summary() if self.chance(0.4) else Attribute(self.choice([*self.values, *self.reserved]))
        return Order(by, self.chance(0.5))

    def table_options(self, limit):
        return self.some(
            filter=(0.4, self.condition),
            order_by=(0.5, lambda: self.several(self.order, 2)),
            attributes=(0.7, lambda: self.sample([path for path in self.values if path.endswith((*ATTRIBUTES,))], 3)),
            series_summaries=(0.9, lambda: self.several(self.summary, 3)),
            skip=(0.15, lambda: self.randint(1, 2)),
            **{limit: (0.3, lambda: self.choice([1, 2, 3, 20]))},
        )

    def _x(self, axis):
        """Mostly where there is data, with each RL step and each point as likely as another."""
        xs = list(places(self.run, axis).values()) if self.run else list(range(80))
        if self.chance(0.1):
            return self.randint(0, (highest(xs) or 0) + 3)
        if self.run and axis in ("episode", "rl_step") and self.chance(0.5):
            return getattr(self.choice(self.run.points), axis) or 0
        return self.choice(xs or [0]) or 0

    def anchor(self):
        axis = self.choice(["episode", "rl_step"])
        return Anchor(axis, self._x(axis))

    def range(self, *axes):
        axis = self.choice(axes or ["episode", "rl_step"])
        ends = sorted([self._x(axis), self._x(axis)])
        return Range(axis, *(None if self.chance(0.25) else end for end in ends))

    def any_range(self):
        return self.range("episode", "episode", "rl_step", "rl_step", "rl_step", "total_env_steps", "wall_time")

    def anchor_or_range(self):
        return self.anchor() if self.chance(0.6) else self.range()

    def environments(self):
        names = self.sample(self.run.environments, self.randint(2, len(self.run.environments)))
        ordered = Selection(self.condition() if self.chance(0.3) else None, (self.order(),))
        return self.choice([names[0], names, names, names, self.condition(), ordered])

    def bucket_options(self):
        counts = [{"buckets_count": count} for count in (1, 2, 3, 7, 500)]
        widths = [{"bucket_width": width} for width in (0.5, 1.1, 1.5, 2, 2.75, 5, 16, 64.0)]
        return self.choice([{}] * 5 + counts + widths)

    def grouping(self):
        attributes = [Attribute(path) for path in GROUPABLE]
        others = [Attribute("environment_id"), Bins("cfg/lr", (0, 1, 2.5)), Bins("cfg/seed", (-3, 1, 2))]
        conditions = [self.condition(reserved=False, depth=1) for _ in range(4)]
        return self.choice([*attributes, *others, Label("agent"), Label("policy"), *conditions])

    def aggregate_options(self, aggregations=AGGREGATIONS):
        return self.some(
            aggregations=(0.9, lambda: self.sample(aggregations, self.randint(1, 4))),
            filter=(0.35, lambda: self.condition(reserved=False)),
            group_by=(0.5, lambda: self.several(self.grouping, 2)),
        )
