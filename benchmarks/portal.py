"""How long each view of the portal takes until all of it is drawn."""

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


def _time_once(browser, link, fragment, opened_at):
    """From a new tab with an empty cache, or from the view `opened_at`."""
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        if opened_at:
            page.goto(f"{link}#{opened_at}")
            settle(page)
        started = time.perf_counter()
        if opened_at:
            page.evaluate(_NAVIGATE, fragment)
        else:
            page.goto(f"{link}#{fragment}")
        page.evaluate(_DRAWN)
        seconds = time.perf_counter() - started
        if errors := page.get_by_role("alert").all_text_contents():
            raise RuntimeError(f"{fragment} shows an error: {errors[0]}")
        return seconds


def time_views(store, run, *, project_name="default", repeats=5):
    """For each view, the seconds of each repeat: coming from the list of runs, and in a new tab. The server is warm."""
    figures, home = {}, urlencode({"project": project_name})
    with serving(store) as link, chromium() as browser:
        _time_once(browser, link, home, None)
        for name, state in _views(store, run, project_name).items():
            fragment = f"{home}&{urlencode(state, doseq=True)}"
            figures[name] = [
                [_time_once(browser, link, fragment, opened_at) for _ in range(repeats)] for opened_at in (home, None)
            ]
    return figures
