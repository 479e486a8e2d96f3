"""The exception that ends a run, kept as an event.

It is often the only evidence: an allocation fails between two readings, and a NaN crashes a script before it is logged.
"""

import contextlib
import re

from metrana.model.text import made_storable, without_passwords
from metrana.store.records.events import EXCEPTION, NAN_EXCEPTION, OUT_OF_MEMORY
from metrana.write.calls.event_calls import log_event
from metrana.write.sending.writer import Writer

_OUT_OF_MEMORY = re.compile(r"out of memory|can(no|')t allocate memory", re.IGNORECASE)
# As a word of its own, and so not in a path or a name. A bare "inf" is in every unbounded space's description.
_NAN = re.compile(r"(?<![\w/.-])(nans?|non-?finite|not finite)(?![\w/-]|\.\w)", re.IGNORECASE)
_NUMERICAL_ERRORS = (ValueError, RuntimeError, ArithmeticError, AssertionError)
_LONGEST_MESSAGE = 300


def note_last_error(writer: Writer, error: BaseException | None) -> None:
    if not isinstance(error, Exception):
        return
    with contextlib.suppress(Exception):  # the program's own error must be the one that is seen
        name, message = type(error).__name__, str(error).strip()
        # Passwords go before the cut, which could leave half of one.
        first_line = without_passwords(message.partition("\n")[0])[:_LONGEST_MESSAGE]
        if name.endswith("MemoryError") or _OUT_OF_MEMORY.search(first_line):
            kind = OUT_OF_MEMORY
        else:
            kind = NAN_EXCEPTION if isinstance(error, _NUMERICAL_ERRORS) and _NAN.search(message) else EXCEPTION
        text = made_storable(f"{name}: {first_line}" if first_line else name)
        writer.read(lambda calls: log_event(calls, kind, text, None))
