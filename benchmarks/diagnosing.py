"""How often `diagnose` names the bug in a real training, beside fixed thresholds, and what it costs."""

from benchmarks.diagnosis import generating, scoring
from benchmarks.setting import Setting

SECTION = "diagnose"


def run(setting: Setting) -> None:
    generating.generate(setting.folder)
    scoring.score(setting.folder, cost=True)
