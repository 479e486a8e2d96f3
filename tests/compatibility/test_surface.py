"""A program written against a release keeps working."""

import json
from pathlib import Path

import pytest

from tests.compatibility import surface

RELEASES = sorted(Path(__file__).with_name("surfaces").glob("*.json"))


def breaks(released, current):
    """What a caller of the released surface could trip over in the current one."""
    for name, old in released.items():
        if name not in current:
            yield f"{name} is lost"
        elif old is not None:
            yield from (f"{name}: {fault}" for fault in _parameter_breaks(old, current[name] or []))


def _parameter_breaks(old, new):
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    kinds = {kind for _, kind, _ in new}
    for place, (name, kind, default) in enumerate(old):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is lost"
        elif name not in places:
            yield f"{name} is lost"
        elif kind != "KEYWORD_ONLY" and places[name][:2] != (place, kind):
            yield f"{name} has moved"
        elif default not in (None, places[name][2]):
            yield f"{name} has another default"
    known = {name for name, _, _ in old}
    yield from (f"{n} is newly required" for n, k, d in new if n not in known and d is None and k[:4] != "VAR_")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_names_signatures_flags_routes_and_views_are_kept(release):
    assert list(breaks(json.loads(release.read_text())["core"], surface.of_core())) == []


@pytest.mark.training
@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.stem)
def test_the_integrations_names_and_signatures_are_kept(release):
    assert list(breaks(json.loads(release.read_text())["frameworks"], surface.of_modules(surface.FRAMEWORKS))) == []


@pytest.mark.parametrize(
    ("changed", "found"),
    [
        (lambda a, b=1, c=2, *, d=3, e=4: None, []),
        (lambda a, c=2, b=1, *, d=3: None, ["f: b has moved"]),
        (lambda a, b=2, *, d=3: None, ["f: b has another default"]),
        (lambda a, b=1: None, ["f: d is lost"]),
        (lambda a, b=1, *, d=3, e: None, ["f: e is newly required"]),
    ],
)
def test_a_changed_signature_is_noticed(changed, found):
    released = {"f": surface.parameters(lambda a, b=1, *, d=3: None), "g": None}
    assert list(breaks(released, {"f": surface.parameters(changed)})) == [*found, "g is lost"]
