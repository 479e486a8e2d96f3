"""`SummaryWriter`, with the calls of torch's and of tensorboardX's. It logs to a run, and still writes event files."""

import contextlib
import functools
import inspect
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator
from types import TracebackType
from typing import Any

import numpy as np

from ._script_log import ScriptGuard
from ._script_media import image_frames
from ._tensorboard_mirror import MIRRORED, Mirror, tensorboardx_writer, torch_writer, unmirrored

__all__ = ["SummaryWriter"]

_ONLY_IN_EVENT_FILES = (
    *("add_audio", "add_custom_scalars", "add_custom_scalars_marginchart", "add_custom_scalars_multilinechart"),
    *("add_embedding", "add_graph", "add_image_with_boxes", "add_mesh", "add_onnx_graph", "add_openvino_graph"),
    *("add_pr_curve", "add_pr_curve_raw", "add_tensor"),
)


class SummaryWriter:
    """Logs to the open run of `wandb.init` or `metrana.init`, or else to a run named after its folder.

    Args:
        log_dir: The folder of the event files. By default `runs/`, then the time, the host and `comment`.
        comment: The end of the default folder's name.
        purge_step: The step from which a restarted job logs again. Earlier jobs' points from it on are set aside.
        max_queue, flush_secs, filename_suffix, write_to_disk: For the event files, as in the two libraries.
        logdir: tensorboardX's name for `log_dir`.
        options: Further arguments of tensorboardX's writer.

    Examples:
        >>> with SummaryWriter("runs/ppo-1", write_to_disk=False) as writer:
        ...     writer.add_scalar("loss", 0.5, 7)
        >>> QueryClient().fetch_float_series("ppo-1", "loss")["loss"].to_dict()
        {('ppo-1', 7): 0.5}
    """

    def __init__(
        self,
        log_dir: str | os.PathLike[str] | None = None,
        comment: str = "",
        purge_step: int | None = None,
        max_queue: int = 10,
        flush_secs: float = 120,
        filename_suffix: str = "",
        write_to_disk: bool = True,
        *,
        logdir: str | os.PathLike[str] | None = None,
        **options: object,
    ) -> None:
        default = os.path.join("runs", f"{time.strftime('%b%d_%H-%M-%S')}_{socket.gethostname()}{comment}")
        self.log_dir = self.logdir = os.fspath(log_dir or logdir or default)
        self._mirror, self._guard, self._files = Mirror(self.log_dir, purge_step, None), ScriptGuard(), None
        if not write_to_disk:
            return
        # Each library's writer has calls that the other's lacks. torch's takes seconds to import.
        is_for_torch = "torch" in sys.modules and logdir is None and not options
        cls = (is_for_torch and torch_writer()) or tensorboardx_writer() or torch_writer()
        if cls:
            arguments = self.log_dir, "", purge_step, max_queue, flush_secs, filename_suffix
            self._files = unmirrored(cls, *arguments, **_taken_by(cls, options))
        else:
            self._guard.warn("files", "No event files are written: that needs tensorboardX, or torch and tensorboard.")
            if "://" not in self.log_dir:
                os.makedirs(self.log_dir, exist_ok=True)

    def get_logdir(self) -> str:
        """The folder of the event files."""
        return self.log_dir

    def add_figure(
        self, tag: str, figure: Any, global_step: int | None = None, close: bool = True, walltime: float | None = None
    ) -> None:
        """Log a Matplotlib figure, or a list of them, as an image."""
        with self._guard.watch(f"add_figure({tag!r})"):
            figures = figure if isinstance(figure, list) else [figure]
            self.add_images(tag, np.concatenate(list(map(image_frames, figures))), global_step, walltime, "NHWC")
            if close and (pyplot := sys.modules.get("matplotlib.pyplot")):
                for one in figures:
                    pyplot.close(one)

    @contextlib.contextmanager
    def use_metadata(self, **metadata: Any) -> Iterator["SummaryWriter"]:
        """tensorboardX's `global_step` and `walltime` for the calls in a block. torch's event files do not get them."""
        in_files = getattr(self._files, "use_metadata", lambda **_: contextlib.nullcontext())
        with self._mirror.use_metadata(**metadata), in_files(**metadata):
            yield self

    def flush(self) -> None:
        """Write the event files. The run's points follow within seconds, without a wait."""
        self._write_files("flush", (), {})

    def _write_files(self, name: str, arguments: tuple[object, ...], keywords: dict[str, object]) -> None:
        if self._files is not None:
            try:
                method = getattr(self._files, name)
                unmirrored(method, *arguments, **_taken_by(method.__func__, keywords))
            except Exception as error:
                self._guard.report(f"{name} in the event files", error)

    def __getattr__(self, name: str) -> Any:
        """The rest is the library's own, such as `file_writer` and `export_scalars_to_json`."""
        if name.startswith("__") or (files := self.__dict__.get("_files")) is None:
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        return getattr(files, name)

    def __enter__(self) -> "SummaryWriter":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.close()


_parameters = functools.cache(lambda function: frozenset(inspect.signature(function).parameters))


def _taken_by(function: object, keywords: dict[str, object]) -> dict[str, object]:
    """Without the keywords that only the other library has."""
    return {name: value for name, value in keywords.items() if name in _parameters(function)}


def _method(name: str) -> Callable[..., None]:
    def method(self: SummaryWriter, *arguments: object, **keywords: object) -> None:
        if name in MIRRORED:
            self._mirror.call(name, arguments, keywords)
        else:
            kept = "nothing was kept" if self._files is None else "it is only in the event files"
            self._guard.warn(name, f"A run cannot hold what {name} logs, so {kept}.")
        self._write_files(name, arguments, keywords)

    method.__name__, method.__doc__ = name, f"As `{name}` of torch's or tensorboardX's writer."
    return method


for _name in (*MIRRORED, *_ONLY_IN_EVENT_FILES):
    setattr(SummaryWriter, _name, _method(_name))
