"""Events on a run's timeline."""

import os

from metrana.model.limits import MAX_ATTRIBUTE_LENGTH
from metrana.model.text import without_passwords
from metrana.store.records.events import NO_TERM_YET, RESUME, Event, Events
from metrana.write.calls.buffer import text_weight
from metrana.write.calls.state import Calls
from metrana.write.calls.validation import as_position, check_name, check_text, refuse


def log_event(calls: Calls, kind: object, text: object, rl_step: object) -> None:
    name = check_name("kind", kind)
    if name == NO_TERM_YET:
        raise refuse("kind", "a name that metrana does not use itself", name)
    given = os.fspath(text) if isinstance(text, os.PathLike) else "" if text is None else text
    words = without_passwords(check_text("text", given, MAX_ATTRIBUTE_LENGTH))
    if rl_step is not None:
        step = as_position("rl_step", rl_step)
    else:
        known = (calls.highest_rl_step, calls.resumed_at_rl_step, -1)
        step = next(one for one in known if one is not None)
    # The store takes a resume without text for one of its own, which it may withdraw.
    event = Event(step, name, text=words or ("Resumed." if name == RESUME else ""), logged_at=calls.now())
    calls.add([(Events, text_weight(words), event)])
