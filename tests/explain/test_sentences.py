"""Every figure of every sentence is recomputed from the raw episodes, and every verb checked against its figures."""

import re

import numpy as np
import pandas as pd
import pytest

import metrana
from metrana.explain.facts import Attributed, Example, Expected, Measured
from metrana.query import QueryClient, RLStepRange

FAULTS = ["none", "slice", "two slices", "environments", "mix", "all", "at random", "agents", "level", "slide", "nan"]
RIGHT_VERDICTS = {"none": "nothing", "all": "everywhere", "level": "everywhere", "at random": "unexplained"}
IDS = [f"env-{slot}" for slot in range(40)]
NUMBER = r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?"
RANGE = r"RL steps? (\d+)(?:-(\d+))?"
WHEN = r"(?: in RL steps? [\d-]+)?"


def random_run(fault, random):
    """The episodes and the run-level points of a run that may learn, at any scale, with this fault."""
    steps, first = int(random.integers(45, 70)), int(random.integers(25, 35))
    last = int(random.choice([first + random.integers(3, 9), steps - 1]))
    agents = [f"a{number}" for number in range(6)] if fault == "agents" else [None]
    rows = pd.MultiIndex.from_product([range(steps), IDS], names=["step", "environment_id"]).to_frame(index=False)
    during = rows["step"].between(first, last)
    rows["friction"], rows["idle"] = random.random(len(rows)), random.random(len(rows))
    rows["terrain"] = np.where(random.random(len(rows)) < 0.15 + 0.4 * (during & (fault == "mix")), "ice", "sand")
    rows["level"] = 1 + (during & (fault == "level"))
    rows = rows.merge(pd.DataFrame({"agent": agents}), how="cross")
    during = rows["step"].between(first, last)
    struck = during * {
        "slice": rows["friction"] < 0.25,
        "two slices": (rows["friction"] < 0.2) + 0.7 * (rows["idle"] >= 0.8),
        "environments": rows["environment_id"].isin(IDS[3:7]),
        "at random": random.random(len(rows)) < 0.2,
        "agents": rows["agent"] != "a5",
        "all": 1,
        "level": 1,
    }.get(fault, 0)
    sign = -1 if fault in ("slice", "all") and random.random() < 0.3 else 1
    value = random.choice([0, 0.1, 0.3]) * rows["step"] + random.normal(size=len(rows)) - sign * 9 * struck
    value -= 6 * (rows["terrain"] == "ice") * (fault == "mix")
    if fault == "slide":
        value = pd.Series(np.interp(rows["step"], [0, 6, steps], [0, 8, 0]) + random.normal(size=len(rows)))
    value = (value + random.choice([0, -30, 200])) * random.choice([1e-3, 1, 40])
    is_lost = during & (fault == "nan") & (rows["friction"] < random.choice([0.3, 1]))
    rows["episode_reward"] = value.mask(is_lost | (random.random(len(rows)) < random.choice([0, 0.001])))
    rows["episode_length"] = 100.0 - np.rint(40 * struck) + random.integers(5, size=len(rows))
    step = np.arange(steps)
    kl = 0.01 * np.exp(random.normal(size=steps) / 4) * np.where(step == first - 1, 900, 1)
    points = pd.DataFrame({"step": step, "lr": np.where(step < first - 6, 0.001, 0.3), "kl": kl, "updates": 4.0 * step})
    return rows, points, (first, last)


def log(store, rows, points, stride):
    """With a `stride`, the run-level series count steps of the environments and not RL steps."""
    with metrana.init("run", store=store) as run:
        for step, now in rows.groupby("step"):
            for agent, own in now.groupby("agent", dropna=False):
                labels = {"agent": agent} if isinstance(agent, str) else None
                for name in ("episode_reward", "episode_length"):
                    run.log_rl_episode(name, own[name].to_numpy(), step, episode=step, env_id=IDS, labels=labels)
            drawn = {name: own[name].to_numpy() for name in ("friction", "idle", "terrain", "level")}
            run.log_env_attributes(IDS, drawn, episode=step)
            run.log(points.iloc[step, 1:].to_dict(), step=step * stride)


def passes(rows, condition):
    tests = [re.sub(r"attr\((\w+)\)", r"\1", condition.filter).replace(" AND ", " and ").replace(" IN ", " in ")]
    tests += re.findall(r'agent ?[!=]= ?"\w+"', condition.series.replace("agent=", "agent=="))
    return rows.eval(" and ".join(filter(None, tests)), engine="python")


def chosen(rows, fact):
    """The rows that a fact is about, NaN included."""
    episodes, value = fact.episodes, rows["episode_reward"]
    inside = rows["step"].between(*fact.steps) & ~(value < episodes.at_least) & ~(value >= episodes.below)
    for condition in filter(None, [episodes.passing]):
        inside &= passes(rows, condition)
    for condition in episodes.failing:
        inside &= ~passes(rows, condition)
    return rows[inside]


def recomputed(fact, rows, points):
    if fact.episodes is None:
        return points[points["step"].between(*fact.steps)][fact.quantity].mean()
    inside, finite = chosen(rows, fact), chosen(rows, fact).dropna(subset="episode_reward")
    if fact.statistic == "mean":
        return finite[re.sub(r"attr\((\w+)\)", r"\1", fact.quantity)].mean()
    if fact.statistic == "share":
        return len(finite) / rows[rows["step"].between(*fact.steps)]["episode_reward"].count()
    return len(finite) if fact.statistic == "count" else len(inside) - len(finite)


def number(text):
    return float(text.replace(",", ""))


def shows(text, value):
    """Whether this is the value, rounded."""
    if text.endswith("%"):
        return abs(number(text[:-1]) - 100 * value) <= 0.51
    return number(text) == pytest.approx(value, rel=0.0051, abs=1e-12)


def check_facts(sentence, rows, points):
    for fact in sentence.facts:
        if isinstance(fact, Measured):
            assert fact.value == pytest.approx(recomputed(fact, rows, points), rel=1e-9, abs=1e-12), fact
        elif isinstance(fact, Example):
            assert ((inside := chosen(rows, fact))["environment_id"] == fact.environment_id).any(), fact
            assert (
                fact.episode in inside["step"].values and f"{fact.environment_id}, episode {fact.episode}" in sentence
            )


def check_figures(sentence, found):
    """Each figure is a fact's, a forecast is called one, and each range is that of a fact or of the headline."""
    if not sentence.facts:
        return
    measured = [fact for fact in sentence.facts if isinstance(fact, Measured)]
    text = re.sub(
        r'attr\(\w+\) \S+ (?:"\w+"|[\d.]+)|env-\d+|episode \d+|\ba\d\b|^\d+ RL steps? (?:earlier|later)', "", sentence
    )
    for figure in re.findall(rf"where ({NUMBER}) was expected", text):
        assert any(isinstance(fact, Expected) and shows(figure, fact.value) for fact in sentence.facts)
    for figure in re.findall(r"(\S+%) of the (?:fall|rise|shortfall|excess)", text):
        assert any(isinstance(fact, Attributed) and shows(figure, fact.value) for fact in sentence.facts)
    for figure in re.findall(rf"episodes (?:below|at) ({NUMBER})", text):
        assert any(number(figure) in (fact.episodes.below, fact.episodes.at_least) for fact in measured)
    named = {(int(first), int(last or first)) for first, last in re.findall(RANGE, text)}
    implied = {ends._ends for ends in (found.at, found.baseline) if ends}
    assert named <= {fact.steps for fact in measured}
    assert all(fact.steps in named | implied or fact.statistic != "mean" for fact in measured)
    text = re.sub(rf"{RANGE}|where \S+ was expected|\S+% of the \w+|episodes (?:below|at) {NUMBER}", "", text)
    for figure in re.findall(rf"{NUMBER}%?", text):
        assert any(shows(figure.rstrip(","), fact.value) for fact in measured), figure


def check_verbs(sentence, found, rows):
    means = [fact for fact in sentence.facts if isinstance(fact, Measured) and fact.statistic == "mean"]
    moves = re.findall(rf"(fell|rose) from ({NUMBER}){WHEN} to ({NUMBER})", sentence)
    assert len(moves) == len(re.findall(r"\b(?:fell|rose)\b", sentence))
    for verb, old, new in moves:
        assert np.sign(number(new) - number(old)) == {"fell": -1, "rose": 1}[verb]
        assert shows(old, means[0].value) and shows(new.rstrip(","), means[1].value)
        assert "shorter" not in sentence or verb == "fell"
        assert "longer" not in sentence or verb == "rose"
    for expected in (fact for fact in sentence.facts if isinstance(fact, Expected)):
        gap = means[-1].value - expected.value
        assert "below its trend" not in sentence or gap < 0
        assert "above its trend" not in sentence or gap > 0
        assert "as expected" not in sentence.replace("was expected", "") or abs(gap) <= 0.06 * abs(
            means[1].value - means[0].value
        )
    if re.search("held at|barely moved", sentence):
        before = chosen(rows, Measured("mean", "", means[-1].episodes, found.baseline._ends, 0))[
            "episode_reward"
        ].mean()
        assert means[-1].value == pytest.approx(before, rel=0.021)
    if sentence.startswith("Nothing stands out: the mean") or "barely moved" in sentence:
        assert found.after == pytest.approx(found.expected, rel=0.021)
    if re.search("come back|came back|stayed higher", sentence):
        before, during = (
            found.findings.iloc[0][["before", "after"]] if "They" in sentence else (found.before, found.after)
        )
        left = (means[0].value - before) / (during - before)
        if "came back" in sentence:
            assert 0.1 <= left < 0.25 if "mostly" in sentence else left < 0.1
        else:
            assert left > 0.5 and means[0].steps[1] == rows["step"].max()
            assert (during > before) == ("stayed higher" in sentence)
    if part := re.match("(Only some|Not all) episodes changed", sentence):
        old, new = (fact.value for fact in sentence.facts[:2])
        assert (new - old < 0.5) == (part[1] == "Only some")
    if lead := re.match(r"(\d+) RL steps? (earlier|later)", sentence):
        assert found.at.from_rl_step - means[1].steps[0] == int(lead[1]) * (1 if lead[2] == "earlier" else -1)
    if part := re.match("More than all of the|All of the|\\S+% of the", sentence):
        (share,) = (fact.value for fact in sentence.facts if isinstance(fact, Attributed))
        assert share >= {"More than all of the": 1, "All of the": 0.99}.get(part[0], 0)


def check(found, rows, points):
    for sentence in found.sentences:
        try:
            check_facts(sentence, rows, points)
            check_figures(sentence, found)
            check_verbs(sentence, found, rows)
        except AssertionError as error:
            raise AssertionError(f"{sentence}\n\nin:\n{found}") from error
    if found.baseline and found.series.startswith("episode_reward") and not np.isnan(found.after):
        for mean, ends in ((found.before, found.baseline), (found.after, found.at)):
            assert mean == pytest.approx(rows[rows["step"].between(*ends._ends)]["episode_reward"].mean())
        assert f"{found.baseline.from_rl_step}" in found.sentences[0] or found.verdict == "too_little_data"


@pytest.mark.filterwarnings("ignore::metrana.query.NonFiniteWarning")
@pytest.mark.parametrize("seed", range(len(FAULTS)))
def test_every_sentence_is_true(store, seed):
    fault, random = FAULTS[seed % len(FAULTS)], np.random.default_rng([seed, "postgres" in store])
    rows, points, (first, last) = random_run(fault, random)
    log(store, rows, points, stride=int(random.choice([1, 2048])))
    start = int(random.integers(10, 40))
    with QueryClient(store) as client:
        found, changes = client.explain("run"), client.find_changes("run")
        listed = [
            client.explain("run", at=RLStepRange(*ends)) for ends in changes[["from_rl_step", "to_rl_step"]].values
        ]
        others = [
            client.explain("run", at=RLStepRange(start, start + int(random.integers(12)))),
            client.explain("run", at=RLStepRange(first, last), baseline=RLStepRange(5, 15), max_findings=1),
            client.explain("run", "kl"),
        ]
        recovery = client.explain("run", at=RLStepRange(last + 1, last + 4))
    for each in (found, recovery, *listed, *others):
        check(each, rows, points)

    assert (recovery.findings.empty and recovery.verdict not in ("everywhere", "unexplained")) or fault == "slide"
    assert len(changes) == (fault != "none")
    for change, explained in zip(changes.itertuples(), listed, strict=True):
        assert change.text.startswith(found.sentences[0]) and explained.sentences == found.sentences
        assert change.verdict == found.verdict
        np.testing.assert_equal(
            [change.before, change.expected, change.after], [found.before, found.expected, found.after]
        )
    if fault not in ("slide", "nan"):
        assert found.verdict == RIGHT_VERDICTS.get(fault, "explained"), found
    if fault not in ("slide", "none"):
        # No other episodes show that a fault of all still acts, so it may end once learning has made up for it.
        later = rows[rows["step"] >= found.at.to_rl_step].groupby("step")["episode_reward"].mean()
        is_of_all_and_lasts = fault in ("all", "level") and last == rows["step"].max()
        is_made_up_for = is_of_all_and_lasts and later.min() > found.before > found.after
        assert found.at == RLStepRange(first, found.at.to_rl_step if is_made_up_for else last)
        dated = found.symptoms[found.symptoms["kind"] == "run"]
        assert dated[["name", "rl_step"]].values.tolist() == [["lr", first - 6], ["kl", first - 1]]
    if fault == "level":
        assert "attr(level) rose from 1 to 2" in str(found) and "accounts for" not in str(found)
    if fault in ("slice", "environments", "agents") and last < rows["step"].max():
        assert found.findings["share"][0] == pytest.approx(1, abs=0.35)
