"""The time of day, as the store keeps it."""

import time


def now_micros() -> int:
    return time.time_ns() // 1000
