"""One run as a process records to it, and how a process finds the run of its parent or of rank 0."""

import functools
import os
import sys
import threading
import time
from typing import Any

import psutil

from metrana import Run
from metrana.write.control import control_of

from .launch import Launch, Offer
from .learner import Clock

# How long a rank waits for rank 0 to open its run, before it opens one of its own. Ranks wait for each other at the
# first update anyway; more would hold up those whose rank 0 never logs or steps.
_RANK_PATIENCE_SECS = 30.0


class Recording:
    """A run, which is opened only when there is something to store in it.

    Attributes:
        is_scripts: Whether the script opened it, and so says when it ends. If not, the next training gets another.
        process: This process's name in a run that another has opened, such as "rank1"; else empty.
        folders: Those of its writers that are still open.
        seats: Its Gymnasium adapters, by whether they evaluate and by number.
    """

    def __init__(self, launch: Launch, name: str | None = None, run: Run | None = None) -> None:
        self.name, self.opened, self.is_scripts = name, run, run is not None
        self.process = ""
        self.folders: set[str] = set()
        self.has_writer = self.has_trainer = False
        self.seats: dict[tuple[bool, int], Any] = {}
        self.lock = threading.Lock()
        self._launch = launch

    @property
    def run(self) -> Run:
        assert self.opened is not None
        return self.opened

    @functools.cached_property
    def clock(self) -> Clock:
        return Clock(self._launch.shared_rl_step(self.run))

    @property
    def has_trained(self) -> bool:
        return self.has_trainer or (self.opened is not None and self.clock.has_trained)

    def env_prefix(self, is_evaluation: bool, number: int = 0) -> str | None:
        """For this process's environments, or for a further set of them. None stands for `env` or `eval`."""
        if not self.process:
            return f"{'eval' if is_evaluation else 'env'}{number}" if number else None
        return f"{'eval-' * is_evaluation}{self.process}{f'.{number}' if number else ''}"

    def offer(self, offer: Offer | None) -> None:
        """To this process's children, and to the other ranks if it leads them."""
        self._launch.offer(str(os.getpid()), offer)
        if _ranks()[1] == 0:
            self._launch.offer(f"ranks-of-{os.getppid()}", offer)

    def join(self) -> Offer | None:
        """Take up the run of the nearest ancestor that has one open, or else that of this host's first rank."""
        launch, (rank, local_rank) = self._launch, _ranks()
        offers = (launch.offered(str(parent.pid)) for parent in psutil.Process().parents())
        if offer := next(filter(None, offers), None):
            self.process = f"worker{launch.claim_worker_number(control_of(offer.run).uid)}"
        elif local_rank and launch.is_here and not launch.is_script:
            deadline = time.monotonic() + _RANK_PATIENCE_SECS
            while not (offer := launch.offered(f"ranks-of-{os.getppid()}")) and time.monotonic() < deadline:
                time.sleep(0.05)
            self.process = f"rank{rank}" if offer else ""
        self.opened = offer.run if offer else None
        return offer


def _ranks() -> tuple[int | None, int | None]:
    """This process's rank in the job and on its host, if it has one."""
    distributed = sys.modules.get("torch.distributed")
    rank = os.environ.get("RANK", "")
    if not rank and distributed is not None and distributed.is_available() and distributed.is_initialized():
        rank = str(distributed.get_rank())
    local_rank = os.environ.get("LOCAL_RANK", rank)
    return (int(rank), int(local_rank)) if rank.isdecimal() and local_rank.isdecimal() else (None, None)
