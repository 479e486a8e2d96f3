"""A run's changes, and the explanation of one."""

from typing import Any, Literal

from fastapi import APIRouter, Request
from pydantic import Field

from metrana.explain.stats.verdicts import Verdict
from metrana.query import RLStepRange
from metrana.server import requests
from metrana.server.requests import Message
from metrana.server.responses import Double, Int64, Warned, rpc

router = APIRouter()


class ListChanges(requests.InRun):
    series: str = Field(
        default="episode_reward",
        description="An EPISODE series, a summary of a series of steps, or a run-level series.",
    )
    filter: str | None = Field(default=None, description="A condition in the expression language.")


class GetExplanation(ListChanges):
    at: requests.Bounds | None = Field(default=None, description="RL steps. The default is the most marked change.")
    baseline: requests.Bounds | None = Field(default=None, description="RL steps. The default is the recent past.")
    max_findings: requests.Int64 = 3


class Change(Message):
    kind: Literal["dip", "drop", "spike", "jump"]
    from_rl_step: Int64
    to_rl_step: Int64
    verdict: Verdict
    before: Double
    expected: Double
    after: Double
    condition: str
    series: str
    p_value: Double
    score: Double
    text: str


class Changes(Warned):
    changes: list[Change]
    sampled: Double


class Steps(Message):
    from_step: Int64
    to_step: Int64


class Finding(Message):
    condition: str
    series: str
    kind: Literal["rate", "mix"]
    share: Double | None
    before: Double | None
    after: Double | None
    episodes: Int64
    p_value: Double
    term: str | None
    environment_id: str
    episode: Int64
    expected: Double | None
    fraction_before: Double | None
    fraction_after: Double


class Symptom(Message):
    kind: Literal["episode", "attribute", "run", "non_finite"]
    name: str
    expected: Double | None
    after: Double | None
    text: str
    before: Double | None
    rl_step: Int64


class Term(Message):
    term: str
    expected: Double | None
    after: Double | None
    change: Double | None


class CurvePoint(Message):
    rl_step: Int64
    all: Double | None
    slice: Double | None
    rest: Double | None
    fraction: Double
    episodes: Int64


class Explanation(Message):
    run: str
    series: str
    verdict: Verdict
    sentences: list[str]
    at: Steps | None
    baseline: Steps | None
    before: Double | None
    expected: Double | None
    after: Double | None
    episodes: Int64
    sampled: Double
    findings: list[Finding]
    symptoms: list[Symptom]
    terms: list[Term]
    curve: list[CurvePoint]


@rpc(router, "rl-changes:list", "ListRLChanges")
def list_changes(body: ListChanges, request: Request) -> Changes:
    """The dips, lasting drops and jumps of a series, in order of time."""
    frame = body.client(request).find_changes(body.run, body.series, filter=body.filter or None)
    found = [Change(**row) for row in frame.to_dict("records")]
    return Changes(changes=found, sampled=frame.attrs["sampled"], warnings=frame.attrs["warnings"] or None)


@rpc(router, "rl-explanation:get", "GetRLExplanation")
def get_explanation(body: GetExplanation, request: Request) -> Explanation:
    """Why a series changed in some RL steps: the attributes, labels or environments that account for it."""
    ranges: dict[str, Any] = {
        name: bounds and RLStepRange(bounds.from_step, bounds.to_step)
        for name, bounds in (("at", body.at), ("baseline", body.baseline))
    }
    found = body.client(request).explain(
        body.run,
        body.series,
        filter=body.filter or None,
        max_findings=body.max_findings,
        **ranges,
    )
    fields = found.to_dict()
    for name in ranges:
        fields[name] = fields[name] and Steps(from_step=fields[name][0], to_step=fields[name][1])
    return Explanation(**fields)
