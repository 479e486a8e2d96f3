"""Recomputes the figures of a sentence from the raw arrays, with pandas and nothing of the product."""

import re

import numpy as np
import pandas as pd
import pytest

_TEST = re.compile(r'("[^"]+"|attr\(\w+\)|[a-z][\w/\[\]]*)(?:\(scale=EPISODE\))?(?::\w+)? (==|>=|<=|<|>|IN) ')
_NUMBER = re.compile(r"(?<![\w.\[/-])-?\d[\d,]*(?:\.\d+)?(?:e[-+]\d+)?%?")


def passing(episodes, where):
    if not where:
        return pd.Series(True, episodes.index)
    text = _TEST.sub(lambda found: f"`{found[1].strip(chr(34))}` {found[2].lower()} ", where)
    return episodes.eval(text.replace(" OR ", " or ").replace(" AND ", " and ").replace("NOT ", "not "))


def recomputed(figure, training):
    (first, last), name = figure.steps, figure.quantity.removeprefix("-")
    if name in training.signals:
        values = training.signals[name][first : last + 1]
        return values[np.isfinite(values)].mean() * (-1 if figure.quantity != name else 1)
    episodes = training.episodes()
    episodes = episodes[episodes["rl_step"].between(first, last) & episodes[name].notna()]
    inside = passing(episodes, figure.where)
    return {"mean": episodes[name][inside].mean(), "count": inside.sum(), "share": inside.mean()}[figure.statistic]


def check_text(text, trainings, also=()):
    """Each figure is right, and each number in the text is a figure, one of its RL steps, or one of `also`."""
    for figure in text.figures:
        assert figure.value == pytest.approx(recomputed(figure, trainings[figure.run]), rel=1e-5, abs=1e-6), figure
    words = text
    for figure in text.figures:
        words = words.replace(f"with {figure.where}", "") if figure.where else words
    for figure in sorted(text.figures, key=lambda one: -len(f"{one:when}")):
        words = words.replace(f"{figure:when}", "")
    known = [*(figure.value for figure in text.figures), *also]
    for number in _NUMBER.findall(words):
        value = float(number.rstrip("%,").replace(",", "")) / (100 if number.endswith("%") else 1)
        tolerance = 0.00501 if number.endswith("%") else 0
        assert any(value == pytest.approx(one, rel=0.00501, abs=tolerance) for one in known), (number, text)
    for verb, old, new in re.findall(r"(rose|fell) from (\S+?)%? in .*? to (\S+?)%? in ", text):
        assert (verb == "rose") == (float(new.replace(",", "")) > float(old.replace(",", ""))), text
