"""The diagnosis of a run."""

from typing import Literal

from fastapi import APIRouter, Request
from pydantic import Field, JsonValue

from metrana.server import limits, requests
from metrana.server.requests import Message
from metrana.server.responses import Double, Int64, rpc

router = APIRouter()


class GetDiagnosis(requests.InProject):
    run: str
    against: list[str] | None = Field(
        default=None, max_length=limits.MAX_RUNS, description="The runs to compare with. The default is its seeds."
    )
    signals: dict[str, str] | None = Field(default=None, description="The series that fill roles, by role.")


class DiagnosisFinding(Message):
    check: str
    severity: Literal["fault", "notice"]
    from_rl_step: Int64
    to_rl_step: Int64
    subject: str
    condition: str
    series: str
    environment_id: str | None
    episode: Int64 | None
    text: str
    advice: str


class TimelineEvent(Message):
    rl_step: Int64
    kind: str
    subject: str
    before: JsonValue
    after: JsonValue
    text: str


class UncheckedCheck(Message):
    check: str
    text: str


class Diagnosis(Message):
    run: str
    against: list[str]
    has_fault: bool
    sentences: list[str]
    findings: list[DiagnosisFinding]
    timeline: list[TimelineEvent]
    unchecked: list[UncheckedCheck]
    sampled: Double
    is_behind_peers: bool


@rpc(router, "rl-diagnosis:get", "GetRLDiagnosis")
def get_diagnosis(body: GetDiagnosis, request: Request) -> Diagnosis:
    """What broke a training, what happened when, and what could not be checked."""
    return Diagnosis(**body.client(request).diagnose(body.run, against=body.against, signals=body.signals).to_dict())
