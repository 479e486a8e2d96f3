"""Noticing that logging outruns the store."""

import time

_WINDOW_SECS = 5.0  # over which waits are added up. A shorter one would warn of a passing burst.
_LEAST_WAITS = 3  # one or two may come from a single very large call
_LEAST_SHARE = 0.1  # of the time, spent waiting. Less is not worth a warning.


class Pace:
    """Watches the calls that had to wait for a full buffer."""

    def __init__(self) -> None:
        self._has_warned = False
        self._began: float | None = None  # when the current window began, which is always at the end of a wait
        self._points_before, self._waits, self._waited = 0, 0, 0.0

    def waited(self, since: float, sent_points: int) -> str | None:
        """Note a wait that has just ended. The first time that waits are slowing training, returns a warning."""
        now = time.monotonic()
        if self._began is None:
            self._begin(now, sent_points)
            return None
        self._waits, self._waited = self._waits + 1, self._waited + now - since
        elapsed = now - self._began
        if self._has_warned or self._waits < _LEAST_WAITS or elapsed < _WINDOW_SECS:
            return None
        share, rate = self._waited / elapsed, (sent_points - self._points_before) / elapsed
        self._begin(now, sent_points)
        if share < _LEAST_SHARE:
            return None
        self._has_warned = True
        return (
            f"logging is faster than the store, which takes about {rate:,.0f} points a second: calls have waited for "
            f"it {share:.0%} of the last {elapsed:.0f} seconds. Nothing is lost, but training is slowed. Log fewer "
            "series at every step, pass step_every= to the integration, or record wide data as traces or terms."
        )

    def _begin(self, at: float, sent_points: int) -> None:
        self._began, self._points_before, self._waits, self._waited = at, sent_points, 0, 0.0
