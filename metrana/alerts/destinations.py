"""Where alerts go. What they say comes from runs, so nothing in it may be taken for markup or for a command."""

import html
import http.client
import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from typing import NamedTuple, Protocol
from urllib.parse import urlsplit

from metrana.model.errors import MetranaError, MetranaValidationError
from metrana.store.location import is_loopback

# A longer wait would hold up the other alerts; a shorter one would send more alerts twice to a slow receiver.
_WEBHOOK_SECS = 20.0
_COMMAND_SECS = 60.0
_CALL_TO_EVERYONE = re.compile(r"@(?=channel|here|everyone|all\b)", re.IGNORECASE)


class Alert(NamedTuple):
    run: str
    kind: str  # "fault", "crash" or "silence"
    text: str


class UndeliveredError(MetranaError):
    """An alert did not arrive, and may later."""


class Destination(Protocol):
    address: str  # what tells it from others. It may be a secret, as a webhook's URL is.

    def send(self, alert: Alert) -> None: ...


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    def redirect_request(self, *_: object, **__: object) -> None:
        """urllib would follow with a GET, and so lose the alert."""


class Webhook:
    """Posts `{"text": ...}`, as Slack's incoming webhooks take it."""

    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            is_valid = parts.scheme in ("http", "https") and parts.port != 0 and re.fullmatch(r"[!-~]+", url)
        except ValueError:
            is_valid = False
        if not is_valid or not parts.hostname or "@" in parts.netloc:
            raise MetranaValidationError("the webhook must be a URL such as https://host/path, with no user name")
        self.address, self._host = url, parts.hostname
        proxies = urllib.request.ProxyHandler({} if is_loopback(self._host) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def send(self, alert: Alert) -> None:
        # Slack reads mentions and links only between < and >. Other services that take its form also read a bare @.
        text = _CALL_TO_EVERYONE.sub("@\u200b", html.escape(alert.text, quote=False))
        body = json.dumps({"text": text, "mrkdwn": False, "parse": "none", "unfurl_links": False}).encode()
        request = urllib.request.Request(
            self.address, body, {"Content-Type": "application/json", "User-Agent": "metrana"}
        )
        try:
            self._opener.open(request, timeout=_WEBHOOK_SECS).close()
        except urllib.error.HTTPError as error:
            error.close()
            raise UndeliveredError(f"the webhook at {self._host} answered {error.code}") from None
        except (OSError, http.client.HTTPException) as error:
            cause = getattr(error, "reason", type(error).__name__)
            raise UndeliveredError(f"cannot reach the webhook at {self._host} ({cause})") from None


class Command:
    """Runs the user's shell command as it was given. The alert is on its standard input and in its environment."""

    def __init__(self, command: str) -> None:
        self.address = command

    def send(self, alert: Alert) -> None:
        variables = {f"METRANA_ALERT_{name.upper()}": value for name, value in alert._asdict().items()}
        text = f"{alert.text}\n".encode()
        try:
            done = subprocess.run(
                self.address, shell=True, input=text, env=os.environ | variables, timeout=_COMMAND_SECS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise UndeliveredError(f"the command did not finish ({type(error).__name__})") from None
        if done.returncode:
            raise UndeliveredError(f"the command ended with status {done.returncode}")
