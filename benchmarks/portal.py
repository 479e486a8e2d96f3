"""How long each view of the portal takes: at a first visit, at a second, and after one more batch of a live run."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlencode

import numpy as np
import psutil
from playwright.sync_api import Browser, CDPSession, Page

import metrana
from benchmarks import real_shapes
from benchmarks.figures import Figure, print_table, ratio
from benchmarks.processes import postgres_seconds
from benchmarks.setting import DATABASES, Setting
from metrana.query import QueryClient
from tests.support.browser import chromium, server_process, settle

SECTION = "portal"

Views = dict[str, dict[str, object]]  # by name, the state in each one's address

_SHAPES = ("wide", "episodes", "sweep")
_VISIT_HEADINGS = [
    *(f"{visit}: {what}" for visit in ("First", "Second") for what in ("time", "server's CPU", "page's CPU")),
    "First: server's CPU with the diagnosis",
]
_LIVE_VIEWS = {"A run's first view": {}, "Environments": {"view": "environments"}, "Episodes": {"view": "episodes"}}

# The diagnosis comes after the flags. A page that does not name its `work` has no other.
_SHOW = """async (hash) => {
    const started = performance.now();
    await new Promise((resolve) => {
        addEventListener("hashchange", resolve, { once: true });
        location.hash = hash;
    });
    const { dataset } = document.body;
    const awaited = hash.includes("view=") ? /changes/ : /./;
    const isSearching = () => (dataset.work == null ? dataset.pending === "true" : awaited.test(dataset.work));
    const isDone = () => document.body.ariaBusy === "false" && !isSearching();
    await new Promise((resolve) => {
        new MutationObserver(() => isDone() && resolve()).observe(document.body, { attributes: true });
        setTimeout(() => isDone() && resolve());
    });
    await new Promise(requestAnimationFrame);
    return (performance.now() - started) / 1000;
}"""


class Visit(NamedTuple):
    seconds: float  # until the view and its flags are drawn
    cpu_seconds: float  # of the server and of Postgres, until then
    page_cpu_seconds: float  # of the page's own thread, until then
    settled_cpu_seconds: float  # of the server and of Postgres, until the diagnosis is marked too


class Portal(NamedTuple):
    browser: Browser
    link: str
    server: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(self.server.cpu_times()[:2]) + postgres_seconds()

    def visit(self, state: dict[str, object]) -> Visit:
        """In a new tab, which has loaded the page and knows none of the answers."""
        with self.browser.new_context(viewport={"width": 1440, "height": 900}) as context:
            page = context.new_page()
            page.goto(f"{self.link}#project=none")
            settle(page)
            tools = context.new_cdp_session(page)
            tools.send("Performance.enable", {"timeDomain": "threadTicks"})
            began, page_began = self.cpu_seconds(), _task_seconds(tools)
            seconds = page.evaluate(_SHOW, urlencode(state, doseq=True))
            drawn = self.cpu_seconds() - began, _task_seconds(tools) - page_began
            settle(page)
            _check(page)
            return Visit(seconds, *drawn, self.cpu_seconds() - began)


def _task_seconds(tools: CDPSession) -> float:
    return next(
        one["value"] for one in tools.send("Performance.getMetrics")["metrics"] if one["name"] == "TaskDuration"
    )


def _check(page: Page) -> None:
    if errors := page.get_by_role("alert").all_text_contents():
        raise RuntimeError(f"{page.url} shows an error: {errors[0]}")


@contextlib.contextmanager
def opened(store: str) -> Iterator[Portal]:
    """The server has answered for a small run in another project, so that it has imported what it needs."""
    with metrana.init("small", store=store, project_name="warm-up") as small:
        real_shapes.episodes(0.01)[1](small)
    with server_process(store) as (link, pid), chromium() as browser:
        portal = Portal(browser, link, psutil.Process(pid))
        for view in ("environments", "episodes"):
            portal.visit({"project": "warm-up", "run": "small", "view": view})
        yield portal


def _views(store: str, run: str) -> Views:
    with QueryClient(store) as client:
        info = client.get_rl_info(run)
        names = list(client.fetch_rl_envs(run, max_environments=4)["environment_id"])
    middle = info.latest_rl_step // 2
    overview = {"view": "environments", "run": run}
    per_step = {**overview, "series": "ENVIRONMENT_STEP:reward"}
    return {
        "Runs": {"view": "runs", "pick": run},
        "A run's first view": {"run": run},
        "Environments": overview,
        "Environments, a per-step series": per_step,
        "Environments, at one RL step": {**per_step, "at": middle, "until": middle},
        "Episodes": {"view": "episodes", "run": run},
        "Steps, four overlaid": {"view": "steps", "run": run, "env": names, "episode": (info.latest_episode or 0) // 2},
        "Metrics": {"view": "metrics", "run": run},
    }


def _written(store: str, run: str, size: float) -> Views:
    """Fill a store with the real shape of this name, and give the views to time on it."""
    if run == "sweep":
        real_shapes.sweep(store, size)
    _, log = (real_shapes.sweep_metrics if run == "sweep" else getattr(real_shapes, run))(size)
    with metrana.init(run, store=store) as opened_run:
        log(opened_run)
    if run != "sweep":
        return _views(store, run)
    runs = {"view": "runs", "search": "run-"}
    return {
        "Runs": {**runs, "pick": [f"run-{number}" for number in range(6)]},
        "Runs, all ticked": runs,
        "Runs, by final return": {**runs, "pick": "", "sort": "final:EPISODE:episode_reward"},
        "Runs, all in 10 groups": {**runs, "lines": "experiment"},
        "Metrics, of 2,000": {"view": "metrics", "run": run},
    }


def visit_figures(portal: Portal, store: str, run: str, state: dict[str, object], repeats: int) -> list[Figure]:
    """For `_VISIT_HEADINGS`."""
    with QueryClient(store) as client:
        end = max(client.get_rl_info(run).latest_rl_step or 0, 10**6)
    turns = []
    for _ in range(repeats):
        # A rewind to beyond the end moves nothing, and the server then keeps none of its answers.
        metrana.init(run, store=store, rewind_to_rl_step=end).close()
        first, second = portal.visit(state), portal.visit(state)
        turns.append((*first[:3], *second[:3], first.settled_cpu_seconds))
    return [Figure(samples) for samples in zip(*turns, strict=True)]


def refresh_figures(portal: Portal, store: str, run: str, repeats: int) -> list[Figure]:
    """For each of `_LIVE_VIEWS`, the CPU time of all its queries once each environment has ended one more episode.

    A page that stays open asks less: it lets the search for changes and the diagnosis rest between refreshes.
    """
    with QueryClient(store) as client:
        info, ids = client.get_rl_info(run), list(client.fetch_rl_envs(run)["environment_id"])
    episode, random, figures = info.latest_episode, np.random.default_rng(0), []
    with metrana.init(run, store=store, resume_strategy="allow") as live:
        for state in _LIVE_VIEWS.values():
            samples = []
            for _ in range(1 + repeats):
                episode, rewards = episode + 1, random.standard_normal(len(ids))
                place = {"rl_step": episode // 16, "episode": episode, "env_id": ids}
                live.log_rl_environment_step("reward", rewards, **place)
                live.log_rl_episode({"episode_reward": rewards, "episode_length": np.ones(len(ids))}, None, **place)
                live.flush()
                samples.append(portal.visit({"run": run, **state}).settled_cpu_seconds)
            figures.append(Figure(samples[1:]))
    return figures


def run(setting: Setting) -> None:
    live_rows = []

    def rows() -> Iterator[list[object]]:
        for database in DATABASES:
            for shape in _SHAPES:
                store = setting.new_store(database)
                views = _written(store, shape, setting.size)
                with opened(store) as portal:
                    for name, state in views.items():
                        yield [
                            f"`{shape}`",
                            database,
                            name,
                            *visit_figures(portal, store, shape, state, setting.repeats),
                        ]
                    if shape == "episodes":
                        with metrana.init("tenth", store=store) as tenth:
                            real_shapes.episodes(setting.size / 10)[1](tenth)
                        short, long = (refresh_figures(portal, store, one, setting.repeats) for one in ("tenth", shape))
                        for name, *pair in zip(_LIVE_VIEWS, short, long, strict=True):
                            live_rows.append([database, name, *pair, ratio(*pair[::-1])])

    title = "The portal until a view and its flags are drawn, in seconds"
    print_table(title, ["Shape", "Database", "View", *_VISIT_HEADINGS], rows())
    title = "One live refresh of `episodes`, in CPU seconds of the server and Postgres"
    print_table(title, ["Database", "View", "A tenth of the run", "The whole run", "Ratio"], live_rows)
