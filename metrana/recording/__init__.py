"""What every integration shares: episodes, metrics, info keys, attributes and traces.

An adapter makes one `Recorder` for a run, keeps its `rl_step` current, and reports what its environments do: each to
its own `EnvironmentRecorder`, or all at once to one `VectorRecorder`. Those read the user's values and leave them for
the writer (see `metrana.write.gathering`), so flushing the run is enough to store it all.

This package serves the adapters, and is not part of the public API. RLlib checkpoints pickle `options.RecordingOptions`
and `guard.Guard` by path, so those two stay where they are.
"""

from metrana.recording.clock import LoopClock
from metrana.recording.environment import EnvironmentRecorder
from metrana.recording.guard import Guard
from metrana.recording.options import InfoKeys, Names, RecordingOptions
from metrana.recording.recorder import Recorder
from metrana.recording.values import flatten_results
from metrana.recording.vector import VectorRecorder

__all__ = [
    "EnvironmentRecorder",
    "Guard",
    "InfoKeys",
    "LoopClock",
    "Names",
    "Recorder",
    "RecordingOptions",
    "VectorRecorder",
    "flatten_results",
]
