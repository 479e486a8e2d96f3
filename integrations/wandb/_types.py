"""What a script builds and hands to `wandb`: media, tables, histograms, artifacts and settings.

They only hold their arguments. Anything that can fail happens when they are logged, where it only warns.
"""

import contextlib
import io
import os
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any

import numpy as np

from metrana.model.errors import MetranaError
from metrana.model.text import made_storable
from metrana.model.video import read_video
from metrana.write.calls.validation import as_numbers, as_values

from .._script_log import Origin, ScriptLog
from .._script_media import as_bytes, as_csv, as_frames, image_frames


class Error(MetranaError):
    """`wandb.Error`, and each of its kinds in `wandb.errors`."""


class Settings(SimpleNamespace):
    """Takes every setting. `init` reads those that mean something here, such as `mode`, `run_id` and `run_name`."""

    def __getattr__(self, name: str) -> None:
        if name.startswith("__"):
            raise AttributeError(name)


class Media:
    """A value of `wandb.log` that is no number."""

    def frozen(self) -> "Media":
        """As it is now, for a row that is stored later."""
        return self

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        raise NotImplementedError


class Histogram(Media):
    """Values, or bins from `np.histogram`. Values are binned by the run, whatever `num_bins` says."""

    def __init__(self, sequence: Any = None, np_histogram: Any = None, num_bins: int | None = 64) -> None:
        self._values, self._given, self._num_bins = sequence, np_histogram, num_bins or 64

    @property
    def histogram(self) -> list[float]:
        return list(self._binned()[0])

    @property
    def bins(self) -> list[float]:
        return list(self._binned()[1])

    def _binned(self) -> Any:
        return np.histogram(as_values("", self._values), self._num_bins) if self._given is None else self._given

    def frozen(self) -> "Histogram":
        return self if self._given is not None else Histogram(as_values("the histogram", self._values).copy())

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        if self._given is None:
            log.histogram(name, step, origin, values=self._values)
        else:
            log.histogram(name, step, origin, counts=self._given[0], edges=self._given[1])


class Image(Media):
    """Stored as a video of one frame, with its caption as text."""

    def __init__(self, data_or_path: Any, mode: object = None, caption: str | None = None, *_: object, **drawn: object):
        self._caption, self._drawn = caption, [name for name in ("boxes", "masks") if drawn.get(name)]
        self._frames: np.ndarray | Exception
        try:  # at once, since a script may close its figure or delete its file before it logs
            self._frames = data_or_path._frames if isinstance(data_or_path, Image) else image_frames(data_or_path)
        except Exception as error:
            self._frames = error

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        if isinstance(self._frames, Exception):
            raise self._frames
        log.video(name, self._frames, 1, step, origin)
        if self._caption:
            log.text(name, made_storable(str(self._caption)), step, origin)
        if self._drawn:
            log.guard.warn("overlays", f"An image is stored without its {' and '.join(self._drawn)}.")

    def __repr__(self) -> str:
        return "<image>"


class Video(Media):
    """A file's path, its bytes, or frames: `[time, channels, height, width]`, or a batch of those."""

    def __init__(self, data_or_path: Any, caption: str | None = None, fps: float | None = None, format: object = None):
        self._source, self._caption, self._fps = data_or_path, caption, fps or 4

    def frozen(self) -> "Video":
        if isinstance(source := self._source, io.BytesIO):
            with tempfile.TemporaryDirectory(prefix="metrana-") as folder:
                (path := Path(folder, "video")).write_bytes(source.getvalue())
                return Video(path, self._caption).frozen()
        if isinstance(source, str | os.PathLike):
            video = read_video(source)
            return Video(video.result() if hasattr(video, "result") else video, self._caption)
        frames = as_numbers("the video", source)
        frames = as_bytes(as_frames(frames, "NTCHW" if frames.ndim == 5 else "TCHW"), 255)
        return Video(frames, self._caption, self._fps)

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        log.video(name, self._source, self._fps, step, origin)
        if self._caption:
            log.text(name, made_storable(str(self._caption)), step, origin)

    def __repr__(self) -> str:
        return "<video>"


class Text(Media):
    def __init__(self, text: str) -> None:
        self._text = text

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        log.text(name, made_storable(self._text), step, origin)


class Html(Media):
    """Stored as its source text."""

    def __init__(self, data: Any, inject: bool = True, data_is_not_path: bool = False) -> None:
        self._data = data.read() if hasattr(data, "read") else data
        self._may_be_path = not data_is_not_path

    def frozen(self) -> Text:
        text = str(self._data)
        is_path = self._may_be_path and text.endswith(".html") and os.path.isfile(text)
        return Text(Path(text).read_text(errors="replace") if is_path else text)


class Table(Media):
    """Stored as CSV text."""

    MAX_ROWS = MAX_ARTIFACT_ROWS = 200_000  # scripts read and set these; a run's limit is on a text's length

    def __init__(
        self, columns: Any = None, data: Any = None, rows: Any = None, dataframe: Any = None, *_: object, **__: object
    ) -> None:
        data = next((given for given in (dataframe, data, rows) if given is not None), [])
        if hasattr(data, "itertuples"):
            columns, data = data.columns, data.itertuples(index=False)
        self.columns = ["Input", "Output", "Expected"] if columns is None else list(columns)
        self.data = [list(row) for row in data]

    def add_data(self, *data: object) -> None:
        self.data.append(list(data))

    add_row = add_data

    def add_column(self, name: str, data: Sequence[object], optional: bool = False) -> None:
        self.data = [[*row, cell] for row, cell in zip(self.data or [[]] * len(data), data, strict=True)]
        self.columns.append(name)

    def get_column(self, name: str, convert_to: str | None = None) -> Any:
        cells = [row[self.columns.index(name)] for row in self.data]
        return np.array(cells) if convert_to == "numpy" else cells

    def get_dataframe(self) -> Any:
        import pandas as pd

        return pd.DataFrame(self.data, columns=self.columns)

    def iterrows(self) -> Iterator[tuple[int, list[object]]]:
        return enumerate(self.data)

    def frozen(self) -> Text:
        return Text(as_csv(self.columns, self.data))


class NotKept(Media):
    """What a run cannot hold, such as audio or a chart. Each kind is a subclass of its own name."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def store(self, log: ScriptLog, name: str, step: int, origin: Origin) -> None:
        kind = type(self).__name__
        log.guard.warn(kind, f"A run cannot hold a wandb.{kind}, so nothing was kept of {name!r}.")


class Artifact(NotKept):
    """Takes files and keeps none. Logging it says so."""

    def __init__(
        self, name: str = "", type: str = "", description: str | None = None, metadata: Any = None, **_: object
    ):
        self.name, self.type, self.description, self.metadata = name, type, description, metadata or {}
        self.aliases: list[str] = []

    def add(self, *_: object, **__: object) -> None:
        pass

    add_file = add_dir = add_reference = __setitem__ = add

    def wait(self, timeout: float | None = None) -> "Artifact":
        return self

    @contextlib.contextmanager
    def new_file(self, name: str, mode: str = "w", encoding: str | None = None) -> Iterator[IO[Any]]:
        with open(os.devnull, mode.replace("x", "w"), encoding=encoding) as file:
            yield file

    def download(self, *_: object, **__: object) -> str:
        raise Error(f"the artifact {self.name!r} cannot be downloaded: metrana keeps no files")
