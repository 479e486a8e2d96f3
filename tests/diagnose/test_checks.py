"""Each check names its fault, each cause is told once, and every number in a sentence is true."""

import pytest

from metrana.diagnose import calls, peers
from metrana.diagnose.checks import CHECKS
from metrana.diagnose.diagnosis import text_of
from metrana.diagnose.timeline import timeline
from metrana.query import QueryClient, RLStepRange
from tests.diagnose.cases import CASES
from tests.diagnose.recomputing import check_text, passing
from tests.diagnose.runs import LENGTH, Training

PEERS = {f"peer-{seed}": Training(seed) for seed in (101, 102, 103)}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    store = str(tmp_path_factory.mktemp("diagnose") / "metrana.db")
    for name, training in PEERS.items():
        training.log(name, store)
    return store


def test_every_check_has_a_case():
    found = {check for _, expected, _ in CASES.values() for _, check, *_ in expected}
    assert found == {check.__name__ for check in CHECKS}


@pytest.mark.parametrize("name", CASES)
def test_the_findings_are_the_causes_and_their_numbers_are_true(store, name):
    bend, expected, has_peers = CASES[name]
    bend(training := Training(len(name)))
    training.log(name, store)
    against, trainings, episodes = list(PEERS) if has_peers else None, {name: training, **PEERS}, training.episodes()
    with QueryClient(store) as client:
        found = client.diagnose(name, against=against)
        with client._reader.snapshot() as scope:
            run = scope.run(name)
            data, *_ = calls.read(scope, run, peers.of(scope, run, against), {}, 10_000)

        rows = found.findings[["severity", "check", "subject", "from_rl_step"]].to_numpy().tolist()
        assert [row[:3] for row in rows] == [list(one[:3]) for one in expected], found
        assert all(one[3] in (None, row[3]) for row, one in zip(rows, expected, strict=True)), found

        for finding, row in zip(calls.examine(data, CHECKS)[0], found.findings.itertuples(), strict=True):
            assert row.text == text_of(finding)
            # `tests/explain` recomputes the sentences of `find_changes`.
            if row.text.partition(" See ")[0] not in {change.text for change in data.changes}:
                settings = [LENGTH, 0, 3e-4, *training.new_config.values(), training.resumed_after or 0]
                dates = [row.from_rl_step, *(point.rl_step for point in data.non_finite)]
                check_text(text_of(finding), trainings, [*settings, *dates, *[row.episode] * bool(finding.example)])
            if row.condition:
                steps = RLStepRange(row.from_rl_step, row.to_rl_step)
                listed = client.fetch_rl_episodes(name, filter=row.condition, ended_in=steps)
                during = episodes[episodes["rl_step"].between(row.from_rl_step, row.to_rl_step)]
                assert len(listed) == passing(during, row.condition).sum() > 0
                assert (row.environment_id, row.episode) in zip(
                    listed["environment_id"], listed["episode"], strict=True
                )
    for event in timeline(data):
        if event.kind == "series":
            check_text(event.text, trainings)
    assert found.timeline["rl_step"].is_monotonic_increasing
