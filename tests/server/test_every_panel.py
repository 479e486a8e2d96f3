"""Each panel's picture, CSV and Python agree, on awkward runs and on each database. `panels/` has the visits."""

import csv
import re
from pathlib import Path

import pandas as pd
import pytest

import metrana.server
from metrana.transfer.safe_csv import unguard
from tests.server.panels import CHECKS, Picture, assert_same
from tests.server.samples import panel_modules

VISITS = [visit for module in panel_modules() for visit in module.VISITS]

_READ = """panel => {
    const texts = (selector) => [...panel.querySelectorAll(selector)].map((each) => each.textContent);
    const cells = (row) => [...row.cells].map((cell) => cell.getAttribute("title"));
    const plain = ({ label, x, y, low, high, counts }) => ({ label, x, y, low, high, counts });
    [...panel.querySelectorAll(".sources button")].find((each) => each.textContent === "Python").click();
    const dialog = document.querySelector("dialog[open]");
    dialog.close();
    return {
        python: dialog.querySelector("pre").textContent,
        isTable: panel.classList.contains("tabular"),
        title: texts("h2")[0],
        subtitle: texts(".subtitle")[0],
        text: texts(".body")[0],
        headings: texts("thead th"),
        rows: [...panel.querySelectorAll("tbody tr")].map(cells),
        lines: [...panel.querySelectorAll("figure.chart")].flatMap(({ lines }) => lines.map(plain)),
    };
}"""


def test_every_panel_is_visited_and_checked():
    scripts = "".join(path.read_text("utf-8") for path in Path(metrana.server.__file__).parent.rglob("portal/**/*.js"))
    made = set(re.findall(r'new Panel\(\s*"([^"]+)"', scripts))
    assert not re.findall(r'new Panel\((?!\s*").*', scripts), "a panel's name must be written out, to be found here"
    visited = {name for visit in VISITS for name in visit.panels}
    assert made <= visited <= set(CHECKS)


def _columns_of(data):
    """(name, values) for each column that the CSV must begin with or hold."""
    if not isinstance(data, pd.DataFrame):
        return [("attribute", list(data)), ("value", list(data.values()))]
    levels = [(name, data.index.get_level_values(name)) for name in data.index.names if name is not None]
    return levels + [(" ".join(name) if isinstance(name, tuple) else name, values) for name, values in data.items()]


def _assert_csv_holds(path, data, python):
    with path.open(newline="", encoding="utf-8") as stream:
        names, *rows = [list(map(unguard, row)) for row in csv.reader(stream)]
    skipped = int(match[1]) if (match := re.search(r"^    skip=(\d+)", python, re.MULTILINE)) else 0
    assert len(rows) == getattr(data, "attrs", {}).get("total_count", len(data))
    for name, values in _columns_of(data):
        assert_same([row[names.index(name)] for row in rows[skipped : skipped + len(data)]], values)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::metrana.model.errors.MetranaWarning")
@pytest.mark.parametrize("visit", VISITS, ids=[visit.name for visit in VISITS])
def test_picture_csv_and_python_agree(portal, visit):
    portal.open(**visit.state)
    visit.act(portal)
    assert portal.page.get_by_role("alert").all_text_contents() == []
    checked = set()
    for panel in portal.page.locator("[data-panel]:visible").all():
        name = panel.get_attribute("data-panel")
        read, variables = panel.evaluate(_READ), {}
        python, is_table = read.pop("python"), read.pop("isTable")
        exec(python, variables)
        variables["client"].close()
        data = variables["data"]
        CHECKS[name](Picture(panel, portal.state, **read), data)
        assert is_table or not isinstance(data, pd.DataFrame | dict), name
        if is_table:
            with portal.page.expect_download() as download:
                panel.get_by_role("button", name="CSV", exact=True).dispatch_event("click")
            _assert_csv_holds(download.value.path(), data, python)
        if not is_table or len(data):
            checked.add(name)
    assert visit.panels <= checked
