"""How long each view of the portal takes, from opening its link in a new page until all of it is drawn.

python -m benchmarks.portal STORE RUN
"""

import statistics
import sys
import time
from urllib.parse import urlencode

from metrana.query import QueryClient
from tests.support.browser import chromium, serving, settle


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


def _time_once(browser, address):
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        started = time.perf_counter()
        page.goto(address)
        settle(page)
        seconds = time.perf_counter() - started
        if errors := page.get_by_role("alert").all_text_contents():
            raise RuntimeError(f"{address} shows an error: {errors[0]}")
        return seconds


def time_views(store, run, *, project_name="default", repeats=5):
    """`{view: {"median", "min", "max"}}` in seconds. The browser's cache starts empty; the server is warm."""
    figures = {}
    with serving(store) as link, chromium() as browser:
        for name, state in _views(store, run, project_name).items():
            address = f"{link}#{urlencode({'project': project_name, **state}, doseq=True)}"
            _, *seconds = (_time_once(browser, address) for _ in range(repeats + 1))
            figures[name] = {"median": statistics.median(seconds), "min": min(seconds), "max": max(seconds)}
    return figures


if __name__ == "__main__":
    for view, figure in time_views(*sys.argv[1:3]).items():
        print(f"{view:34} {figure['median']:.2f} s ({figure['min']:.2f} to {figure['max']:.2f})")
