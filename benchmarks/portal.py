"""How long each view of the portal takes until all of it is drawn."""

import time
from typing import NamedTuple
from urllib.parse import urlencode

import psutil

import metrana
from benchmarks import real_shapes
from benchmarks.figures import Figure, print_table
from benchmarks.setting import Setting
from metrana.query import QueryClient
from tests.support.browser import chromium, server_process, settle

SECTION = "portal"


class Visit(NamedTuple):
    drawn_secs: float
    settled_secs: float  # until its changes are marked too, which the view does not wait for
    server_secs: float  # of CPU time, until it was drawn
    requests: int


def _views(store, run, project_name):
    with QueryClient(store, project_name=project_name) as client:
        info = client.get_rl_info(run)
        names = list(client.fetch_rl_envs(run, max_environments=4)["environment_id"])
    middle = info.latest_rl_step // 2
    overview = {"view": "environments", "run": run}
    per_step = {**overview, "series": "ENVIRONMENT_STEP:reward"}
    return {
        "Runs": {"pick": run},
        "Environments": overview,
        "Environments, a per-step series": per_step,
        "Environments, at one RL step": {**per_step, "at": middle, "until": middle},
        "Episodes": {"view": "episodes", "run": run},
        "Steps, four overlaid": {"view": "steps", "run": run, "env": names, "episode": (info.latest_episode or 0) // 2},
        "Metrics": {"view": "metrics", "run": run},
    }


_NAVIGATE = """hash => new Promise((resolve) => {
    addEventListener("hashchange", resolve, { once: true });
    location.hash = hash;
})"""

# `settle` looks only twice a second once it has waited a while, so this looks at every frame.
_DRAWN = """async () => {
    const deadline = performance.now() + 60_000;
    do {
        await new Promise(requestAnimationFrame);
        if (performance.now() > deadline) throw new Error("the view was not drawn within a minute");
    } while (document.body.ariaBusy !== "false");
    await new Promise(requestAnimationFrame);
}"""


def _visit(browser, link, fragment, opened_at, server=None):
    """From a new tab with an empty cache, or from the view `opened_at`."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page, requests = context.new_page(), []
        page.set_default_timeout(120_000)
        if opened_at:
            page.goto(f"{link}#{opened_at}")
            settle(page)
        page.on("request", lambda request: request.url.endswith("/store") or requests.append(request))
        started, busy = time.perf_counter(), _cpu_secs(server)
        if opened_at:
            page.evaluate(_NAVIGATE, fragment)
        else:
            page.goto(f"{link}#{fragment}")
        page.evaluate(_DRAWN)
        drawn, busy = time.perf_counter() - started, _cpu_secs(server) - busy
        settle(page)
        settled = time.perf_counter() - started
        if errors := page.get_by_role("alert").all_text_contents():
            raise RuntimeError(f"{fragment} shows an error: {errors[0]}")
        return Visit(drawn, settled, busy, len(requests))


def _cpu_secs(process):
    return sum(process.cpu_times()[:2]) if process else 0.0


def _written(store, shape, size):
    """Fill a store with a real shape, and give the views to time on it."""
    run = shape.__name__
    if shape is real_shapes.sweep:
        real_shapes.sweep(store, size)
        _, log = real_shapes.sweep_metrics(size)
    else:
        _, log = shape(size)
    with metrana.init(run, store=store) as opened:
        log(opened)
    if shape is not real_shapes.sweep:
        return _views(store, run, "default")
    return {
        "Runs": {"search": "run-", "pick": [f"run-{number}" for number in range(6)]},
        "Runs, all ticked": {"search": "run-"},
        "Runs, by final return": {"search": "run-", "pick": "", "sort": "final:EPISODE:episode_reward"},
        "Runs, all in 10 groups": {"search": "run-", "lines": "experiment"},
        "Metrics, of 2,000": {"run": run},
    }


def run(setting: Setting) -> None:
    def rows():
        for shape in (real_shapes.wide, real_shapes.episodes, real_shapes.sweep):
            store = setting.new_store()
            views = _written(store, shape, setting.size)
            with server_process(store) as (link, pid), chromium() as browser:
                for name, state in views.items():
                    # From a project with no runs, so that the page is loaded and knows none of the answers.
                    visit = link, urlencode(state, doseq=True), "project=none", psutil.Process(pid)
                    visits = [_visit(browser, *visit) for _ in range(setting.repeats)]
                    *seconds, requests = zip(*visits, strict=True)
                    yield [f"`{shape.__name__}`", name, *map(Figure, seconds), max(requests)]

    headings = ["Shape", "View", "Until drawn", "Until changes are marked", "Server's CPU time", "Requests"]
    print_table("The portal on real shapes, on SQLite, in seconds", headings, rows())
