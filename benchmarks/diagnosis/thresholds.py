"""The baseline: the fixed thresholds that guides to debugging RL give, as alerts on a dashboard would apply them."""

from benchmarks.diagnosis.finding import Finding
from metrana.query import QueryClient


def diagnose(client: QueryClient, run: str) -> list[Finding]:
    return [Finding("non_finite")] if len(client.find_non_finite(run)) else []
