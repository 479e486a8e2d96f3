"""Backlogs: where a training loop leaves data without making a logging call, for the writer to pick up.

Between a policy's calls the logging code is out of the processor's cache, and one call a step would show. Appending
to a list does not, and needs no lock.
"""

from typing import Protocol

from metrana.write.calls.state import Calls


class Backlog(Protocol):
    def drain(self, calls: Calls, ending: bool) -> None:
        """Move what is waiting into `calls`, and touch nothing else: no `Run`, no recorder and no user's code.

        The writer calls it under its lock, from any thread, while the training loop may be adding more. `ending` says
        that this writer will not call again. An error becomes a warning.
        """
