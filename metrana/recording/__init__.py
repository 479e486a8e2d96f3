"""What every integration shares: episodes, metrics, info keys and attributes.

An adapter makes one `Recorder` for a run, keeps its `rl_step` current, and reports what its environments do: one at a
time to an `EnvironmentRecorder`, or all at once to a `VectorRecorder`. Flushing the run is enough
to store it all. This package serves the adapters, and is not part of the public API.
"""

from metrana.recording.batching import BatchingRecorder
from metrana.recording.clock import LoopClock
from metrana.recording.environment import EnvironmentRecorder
from metrana.recording.guard import Guard
from metrana.recording.options import InfoKeys, RecordingOptions
from metrana.recording.recorder import Recorder
from metrana.recording.values import flatten_results
from metrana.recording.vector import VectorRecorder

__all__ = [
    "BatchingRecorder",
    "EnvironmentRecorder",
    "Guard",
    "InfoKeys",
    "LoopClock",
    "Recorder",
    "RecordingOptions",
    "VectorRecorder",
    "flatten_results",
]
