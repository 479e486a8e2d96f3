"""The time of day as the store keeps it, and how far the store's clock is from this host's."""

import time


def now_micros() -> int:
    return time.time_ns() // 1000


class StoreClock:
    """Hosts' clocks differ, so the store's clock decides which of two writers came later.

    `offset` stays 0 as long as the two clocks may agree, so that writers on one host are ordered exactly.
    """

    def __init__(self) -> None:
        self.offset = 0  # microseconds, to add to this host's time
        self._is_set = False

    def note_reading(self, store_time: int, asked_at: int | None = None) -> None:
        """Take in a time that the store has just given. Only a first reading may make the offset smaller."""
        least = store_time - now_micros()
        is_ahead = not self._is_set and asked_at is not None and store_time < asked_at
        self.offset = least if is_ahead else max(self.offset, least)
        self._is_set = True
