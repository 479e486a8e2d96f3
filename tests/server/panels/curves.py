"""The views Environments and Episodes."""

from tests.server.panels import Visit, assert_same, shows
from tests.server.samples import HOSTILE

OVERVIEW, RANKINGS = {"curve", "heatmap", "environments"}, {"curve", "ranking"}
_DIP = {"project": "real", "run": "dip"}

VISITS = [
    Visit("non-finite", {"view": "environments", "run": "walk", "series": "ENVIRONMENT_STEP:speed"}, OVERVIEW),
    Visit("hostile", {"view": "environments", "project": "hostile", "run": HOSTILE[0]}, OVERVIEW),
]


@shows("curve")
def _curve(picture, data):
    groups = (
        [rows for _, rows in data.groupby(data.index.names[:-1], sort=False, dropna=False)]
        if data.index.nlevels > 1
        else [data]
    )
    assert len(picture.lines) == (len(groups) if len(data) else 0)
    for line, rows in zip(picture.lines, groups, strict=False):
        assert_same(line["x"], rows.index.get_level_values(-1))
        assert_same(line["y"], rows.iloc[:, 0])
        assert_same(line["counts"], rows.iloc[:, -1])


@shows("heatmap")
def _heatmap(picture, data):
    assert f"among {data.index.get_level_values(0).nunique():,} environment" in picture.subtitle


@shows("environments")
def _table(picture, data):
    assert_same(picture.column("environment"), data["environment_id"])
