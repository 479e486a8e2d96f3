"""What one `SummaryWriter` sends to a run, and making torch's and tensorboardX's own classes send it too."""

import ast
import contextlib
import functools
import importlib
import importlib.util
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from metrana.model.text import made_storable
from metrana.write.calls.validation import as_position, as_values
from metrana.write.run import Run

from ._script_log import Origin, ScriptGuard, ScriptLog, log_of
from ._script_media import as_bytes, as_frames
from ._script_runs import host, lock
from ._tensorboard_folders import close_folder_run, folder_run

MIRRORED = (
    *("add_scalar", "add_scalars", "add_histogram", "add_histogram_raw", "add_text", "add_hparams"),
    *("add_image", "add_images", "add_video", "close"),
)
_TABLE_ROW = re.compile(r"^\|([^|\n]+)\|(.*)\|$", re.MULTILINE)
_MOST_WAITING = 100  # texts before a writer's first number. Each is in memory, and is lost if the job is killed.

_Call = Callable[[ScriptLog, str], None]  # takes the log, and the prefix of the writer's folder


class Mirror:
    """Takes a writer's calls, with the arguments of both libraries. It finds its run anew for each of them."""

    def __init__(self, folder: object, purge_step: int | None, find_run: Callable[[], Run | None] | None) -> None:
        """With `find_run`, it logs only to the run that this gives, and never opens one."""
        self._folder = real_folder(folder)
        self._origin, self._purge_step, self._find_run = Origin(self._folder), purge_step, find_run
        self._guard = ScriptGuard()
        self._log: ScriptLog | None = None
        self._cannot_open = False
        self._waiting: list[_Call] = []  # so that a text before `wandb.init` does not open a run of its own
        self._counts: dict[str, int] = {}
        self._default_step: int | None = None

    def call(self, method: str, arguments: Sequence[object], keywords: Mapping[str, object]) -> None:
        """Make one of the calls in `MIRRORED`. What goes wrong only warns."""
        with lock():
            try:
                getattr(self, method)(*arguments, **keywords)
            except Exception as error:
                tag = arguments[0] if arguments else keywords.get("tag")
                self._guard.report(f"{method}({tag!r})" if isinstance(tag, str) else method, error)

    def add_scalar(
        self, tag: str, scalar_value: object, global_step: Any = None, walltime: Any = None, *_: object, **__: object
    ) -> None:
        value, step = _number(tag, scalar_value), self._step(global_step)
        self._send(lambda log, prefix: log.scalars({prefix + tag: value}, step, self._origin, walltime))

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Mapping[str, object], global_step: Any = None, walltime: Any = None
    ) -> None:
        for tag, value in tag_scalar_dict.items():
            self.call("add_scalar", (f"{main_tag}/{tag}", value, global_step, walltime), {})

    def add_histogram(self, tag: str, values: object, global_step: Any = None, *_: object, **__: object) -> None:
        step, copy = self._step(global_step), as_values(tag, values).copy()
        self._send(lambda log, prefix: log.histogram(prefix + tag, step, self._origin, values=copy))

    def add_histogram_raw(
        self,
        tag: str,
        min: float,
        max: float,
        num: int,
        sum: float,
        sum_squares: float,
        bucket_limits: Sequence[float],
        bucket_counts: Sequence[float],
        global_step: Any = None,
        walltime: Any = None,
    ) -> None:
        # The limits are right edges, and the outer ones may lie far beyond the values.
        edges = as_values(tag, [float(min), *map(float, bucket_limits)]).clip(float(min), float(max))
        bins = {"edges": edges, "counts": list(bucket_counts), "stats": (min, max, sum, sum_squares)}
        step = self._step(global_step)
        self._send(lambda log, prefix: log.histogram(prefix + tag, step, self._origin, **bins))

    def add_text(self, tag: str, text_string: str, global_step: Any = None, walltime: Any = None) -> None:
        step, text = self._media_step(tag, global_step), made_storable(str(text_string))
        if self._step(global_step) is None:  # a note on the run as a whole
            path = f"{tag}/{step}" if step else tag
            self._send(lambda log, prefix: log.run.log_attributes(f"text/{prefix}{path}", text), may_wait=True)
        else:
            self._send(lambda log, prefix: log.text(prefix + tag, text, step, self._origin), may_wait=True)
        if tag == "hyperparameters" and (rows := _TABLE_ROW.findall(text)[2:]):  # CleanRL's arguments, in Markdown
            config = {name: _literal(value) for name, value in rows}
            self._send(lambda log, prefix: log.default_config(config), may_wait=True)

    def add_hparams(
        self, hparam_dict: Mapping[str, object], metric_dict: Mapping[str, object], *_: object, **__: object
    ) -> None:
        def send(log: ScriptLog, prefix: str) -> None:
            log.run.log_config({prefix + name: value for name, value in hparam_dict.items()})
            log.summarise({prefix + name: value for name, value in metric_dict.items()})

        self._send(send, may_wait=self._log is None)

    def add_image(
        self, tag: str, img_tensor: object, global_step: Any = None, walltime: Any = None, dataformats: str = "CHW"
    ) -> None:
        self.add_video(tag, img_tensor, global_step, 1, walltime, dataformats)

    def add_images(
        self, tag: str, img_tensor: object, global_step: Any = None, walltime: Any = None, dataformats: str = "NCHW"
    ) -> None:
        is_list = isinstance(img_tensor, list) and "N" not in dataformats.upper()  # tensorboardX takes one
        self.add_video(tag, img_tensor, global_step, 1, walltime, "N" * is_list + dataformats)

    def add_video(
        self,
        tag: str,
        vid_tensor: object,
        global_step: Any = None,
        fps: float = 4,
        walltime: Any = None,
        dataformats: str = "NTCHW",
    ) -> None:
        frames, step = as_bytes(as_frames(vid_tensor, dataformats), 1), self._media_step(tag, global_step)
        self._send(lambda log, prefix: log.video(prefix + tag, frames, fps, step, self._origin))

    def close(self) -> None:
        if self._waiting:
            self._send(lambda log, prefix: None)
        if self._log is not None:
            close_folder_run(self._folder, self._log.run)

    @contextlib.contextmanager
    def use_metadata(self, *, global_step: int | None = None, walltime: float | None = None) -> Iterator[None]:
        """tensorboardX's step for the calls that give none."""
        self._default_step = global_step
        try:
            yield
        finally:
            self._default_step = None

    def _step(self, given: Any) -> int | None:
        """Both libraries cut off a fraction, as of a time in seconds."""
        return self._default_step if given is None else as_position("global_step", int(given))

    def _media_step(self, tag: str, given: object) -> int:
        """With no step, the next one, so that nothing is replaced."""
        step = self._step(given)
        self._counts[tag] = self._counts.get(tag, -1) + 1 if step is None else step
        return self._counts[tag]

    def _send(self, call: _Call, *, may_wait: bool = False) -> None:
        may_wait = may_wait and self._log is None and len(self._waiting) < _MOST_WAITING
        run = host().run_for_writer(self._folder, may_wait) if self._find_run is None else self._find_run()
        if run is None and may_wait:
            self._waiting.append(call)
            return
        if run is not None:
            log = log_of(run)
            if self._purge_step is not None:
                log.purge(int(self._purge_step))
        elif self._find_run is not None or self._cannot_open:
            return
        else:
            self._cannot_open = True  # or each later call would wait for a store that is away
            log = folder_run(self._folder, is_new_writer=self._log is None, purge_step=self._purge_step)
            self._cannot_open = False
        self._log, self._purge_step, waiting, self._waiting = log, None, self._waiting, []
        prefix = "" if run is None else log.prefix_of(self._folder)
        for earlier in waiting:
            with self._guard.watch("a writer's text or hyperparameters"):
                earlier(log, prefix)
        call(log, prefix)

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_log": None, "_waiting": []}  # tensorboardX's writers are pickled for workers


def real_folder(folder: object) -> str:
    return str(folder) if "://" in str(folder) else os.path.realpath(str(folder))


def _number(tag: str, value: object) -> float:
    return value if type(value) is float else float(as_values(tag, value).item())


def _literal(text: str) -> object:
    with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return ast.literal_eval(text)
    return text


# The libraries' own classes


class _Nesting(threading.local):
    is_inside = False  # whether a writer's method is running, whose own calls to a writer are not the script's


_nesting = _Nesting()
_finders: dict[type, Callable[[], Run | None] | None] = {}


def unmirrored(method: Callable[..., Any], *arguments: object, **keywords: object) -> Any:
    """Call a real writer's method, without its calls coming to a run."""
    was_inside, _nesting.is_inside = _nesting.is_inside, True
    try:
        return method(*arguments, **keywords)
    finally:
        _nesting.is_inside = was_inside


def mirror_class(cls: Any, find_run: Callable[[], Run | None] | None = None) -> None:
    """Make a library's `SummaryWriter` log to a run too, existing writers included. `find_run` is as in `Mirror`."""
    if cls in _finders:
        _finders[cls] = find_run and _finders[cls]
        return
    _finders[cls] = find_run

    def attach(writer: Any, purge_step: int | None) -> Mirror:
        folder = getattr(writer, "log_dir", None) or writer.logdir
        writer._metrana_mirror = mirror = Mirror(folder, purge_step, _finders[cls])
        return mirror

    def mirror_of(writer: Any) -> Mirror:
        return getattr(writer, "_metrana_mirror", None) or attach(writer, None)

    def mirrored(name: str, original: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(original)
        def method(self: Any, *arguments: object, **keywords: object) -> Any:
            if not _nesting.is_inside:
                mirror_of(self).call(name, arguments, keywords)
            return unmirrored(original, self, *arguments, **keywords)

        return method

    original_init = cls.__init__

    @functools.wraps(original_init)
    def initialise(self: Any, *arguments: Any, **keywords: Any) -> None:
        original_init(self, *arguments, **keywords)
        attach(self, arguments[2] if len(arguments) > 2 else keywords.get("purge_step"))

    cls.__init__ = initialise
    if original_use := getattr(cls, "use_metadata", None):

        @contextlib.contextmanager
        def use_metadata(self: Any, **metadata: Any) -> Iterator[Any]:
            with mirror_of(self).use_metadata(**metadata), original_use(self, **metadata):
                yield self

        cls.use_metadata = use_metadata
    for name in MIRRORED:
        setattr(cls, name, mirrored(name, getattr(cls, name)))


def torch_writer() -> Any:
    """torch's `SummaryWriter`, or None if it is not installed."""
    if all(map(importlib.util.find_spec, ("torch", "tensorboard"))):
        return importlib.import_module("torch.utils.tensorboard").SummaryWriter
    return None


def tensorboardx_writer() -> Any:
    return importlib.util.find_spec("tensorboardX") and importlib.import_module("tensorboardX").SummaryWriter


def mirror_installed_classes(find_run: Callable[[], Run | None]) -> None:
    """For `sync_tensorboard`. A script that has chosen tensorboardX, and has no torch, is spared the wait for it."""
    is_without_torch = "tensorboardX" in sys.modules and "torch" not in sys.modules
    for cls in filter(None, (tensorboardx_writer(), None if is_without_torch else torch_writer())):
        mirror_class(cls, find_run)
