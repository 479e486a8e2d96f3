"""The harness of the diagnosis benchmark, on a bandit that learns in a moment."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import metrana
from benchmarks.diagnosis import generating, scoring
from benchmarks.diagnosis.case import Case, Trial


def train_bandit(trial: Trial, rate: float = 1, cost: float = 0) -> list[float]:
    random, preference, curve = np.random.default_rng(trial.seed), 0.0, []
    with metrana.init(**trial.run_arguments(rate=rate)) as run:
        for rl_step in range(30):
            chance = 1 / (1 + np.exp(-preference))
            pulled = random.random(32) < chance
            rewards = pulled - cost
            preference += rate * np.mean(rewards * (pulled - chance))
            run.log_rollout(rewards, np.ones(32, bool), rl_step=rl_step, time_axis=None)
            curve.append(pulled.mean())
    return curve


def test_the_rates_count_right_wrong_and_missed_causes(tmp_path, monkeypatch, capsys):
    healthy = Case("bandit", "two arms", "healthy", train_bandit, seeds=range(3))
    fault = partial(replace, healthy, seeds=[0], twin="healthy")
    breaks = partial(train_bandit, cost=np.nan)
    cases = [
        healthy,
        fault(name="named", train=breaks, causes=["non_finite:reward"]),
        fault(name="named for another series", train=breaks, causes=["non_finite:observation"]),
        fault(name="missed", train=partial(train_bandit, rate=0), causes=["unstable_updates"]),
        fault(name="harmless", train=partial(train_bandit, rate=2), causes=["unstable_updates"]),
    ]
    monkeypatch.setattr(generating, "cases", lambda unseen, modules: cases)

    generating.generate(tmp_path, only="missed")
    with pytest.raises(SystemExit, match="bandit-two-arms-healthy"):
        scoring.score(tmp_path)
    generating.generate(tmp_path)
    assert capsys.readouterr().out.count("ended at") == len(cases)  # none was trained twice

    scoring.score(tmp_path, methods=["thresholds", "diagnose"])
    printed = capsys.readouterr().out
    assert "is the cause, where a fault hurt | 85% | 33.3% (1 of 3) |" in printed
    assert "a wrong cause, given as a fault | At most 5% | 25.0% (1 of 4) |" in printed
    assert "in a healthy run | At most 2% | 0.0% (0 of 3) |" in printed
    assert "| bandit-two-arms-named | 1 | 1 | 1 right, 0 wrong | 1 right, 0 wrong |" in printed
    with pytest.raises(SystemExit, match="no such trainings"):
        scoring.score(tmp_path, unseen=True)
