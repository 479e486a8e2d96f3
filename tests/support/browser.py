"""Headless Chromium that can reach loopback only, and a portal for it to look at."""

import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from pathlib import Path

HOW_TO_GET_CHROMIUM = "Chromium was not found. Install it (apt-get install chromium) or Chrome, and put it on PATH."

_PROGRAMS = ("chromium", "chromium-browser", "google-chrome")
_FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_SERVE = (
    "import sys; from metrana.server import serve; "
    "serve(sys.argv[1], port=int(sys.argv[2]), open_browser=False, token=sys.argv[3] or None, wait=True)"
)
_SETTLED = """async () => {
    const deadline = performance.now() + 120_000;
    await new Promise(requestAnimationFrame);
    while (!document.querySelector("body[aria-busy=false]:not([data-pending=true])")) {
        if (performance.now() > deadline) throw new Error("the page did not settle within two minutes");
        await new Promise((resolve) => setTimeout(resolve, 10));
    }
}"""


def find_chromium():
    return next(filter(None, map(shutil.which, _PROGRAMS)), None)


@contextmanager
def _launcher():
    """One file that starts Chromium through `only_tcp.py`, since Playwright takes a path and no command."""
    only_tcp = [sys.executable, "-I", str(Path(__file__).with_name("only_tcp.py"))] if sys.platform == "linux" else []
    with tempfile.TemporaryDirectory() as folder:
        launcher = Path(folder, "chromium")
        launcher.write_text(f'#!/bin/sh\nexec {shlex.join([*only_tcp, find_chromium()])} "$@"\n')
        launcher.chmod(0o700)
        yield launcher


@contextmanager
def chromium():
    """A Playwright browser."""
    from playwright.sync_api import sync_playwright

    if find_chromium() is None:
        raise RuntimeError(HOW_TO_GET_CHROMIUM)
    with (
        _launcher() as launcher,
        sync_playwright() as playwright,
        playwright.chromium.launch(executable_path=launcher, args=_FLAGS) as browser,
    ):
        yield browser


@contextmanager
def serving(store, port=0, token=""):
    """The link that `serve` prints, from a process of its own."""
    with server_process(store, port, token) as (link, _):
        yield link


@contextmanager
def server_process(store, port=0, token=""):
    """As `serving`, with the process's id."""
    command = [sys.executable, "-c", _SERVE, str(store), str(port), token]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            printed = re.search(r"http://\S+", server.stdout.readline())
            if not printed:
                raise RuntimeError("the server did not start")
            yield printed[0], server.pid
        finally:
            server.terminate()


def settle(page):
    """Wait until the view that the URL names is drawn, with its changes and their explanation."""
    # Playwright's wait for a selector soon looks only twice a second.
    page.evaluate(_SETTLED)
