"""The thread that logs a run's system metrics."""

import logging
import os
import threading
from functools import partial

from metrana.model.errors import MetranaError
from metrana.model.series import Scale, SeriesIdentity
from metrana.store.records.kind import ENTRY_WEIGHT
from metrana.store.records.system_points import SystemPoint, SystemPoints
from metrana.write.calls.state import Calls
from metrana.write.lifecycle.machine import Machine, Reading
from metrana.write.sending.writer import Writer

INTERVAL_SECS = 30.0  # a shorter one would show briefer peaks, and store more points
_RANK_VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK")


class SystemMonitor:
    """It measures on a thread of its own, since a driver or a network disk may not answer for a long time.

    A writer that has joined others which are at work sets its series apart with the label `process`.
    """

    def __init__(self, writer: Writer, uid: str, created_at: int, *, has_rivals: bool) -> None:
        self._writer, self._created_at, self._stopping = writer, created_at, threading.Event()
        rank = next(filter(str.isdigit, (os.environ.get(name, "") for name in _RANK_VARIABLES)), None)
        self._labels = {"process": uid[-6:] if rank is None else f"rank-{rank}"} if has_rivals else {}
        threading.Thread(target=self._work, name="metrana-system", daemon=True).start()

    def stop(self) -> None:
        self._stopping.set()

    def _work(self) -> None:
        try:
            if self._stopping.wait(INTERVAL_SECS / 10):  # so that a very short run costs nothing
                return
            machine, pause = Machine(), INTERVAL_SECS * 0.9
            while not self._stopping.wait(pause):
                # Unlike `log`, `read` leaves the notice of a take-over for the program's own next call.
                self._writer.read(partial(self._buffer, machine.read()))
                pause = INTERVAL_SECS
        except MetranaError:  # the run is closed or deleted
            return
        except Exception as error:
            logging.getLogger("metrana").warning("metrana: system metrics have stopped: %r", error)

    def _buffer(self, readings: list[Reading], calls: Calls) -> None:
        logged_at = calls.now()
        step = max(logged_at // 1000 - self._created_at, 0) // 1000
        rl_step = -1 if calls.highest_rl_step is None else calls.highest_rl_step
        place = step, rl_step, (logged_at - calls.clock_offset) // 1000, logged_at
        entries = []
        for metric, value, labels in readings:
            series = SeriesIdentity.of(metric.value, Scale.ML_STEP, {**dict(labels), **self._labels})
            entries.append((SystemPoints, ENTRY_WEIGHT, SystemPoint(series.metric, series.labels_json, *place, value)))
        calls.add(entries)
