"""The pictures and tables that W&B and TensorBoard take, as frames and text that a run can store."""

import csv
import io
import math
import os
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from metrana.write.calls.validation import as_numbers

_CHANNEL_COUNTS = (1, 3, 4)


def as_frames(array: object, layout: str) -> np.ndarray:
    """`[time, height, width, channels]`, from axes named by `layout`, such as "NCHW". A batch (N) becomes a grid."""
    pixels, layout = as_numbers("the picture", array), layout.upper()
    if pixels.ndim != len(layout):
        raise ValueError(f"its shape is {list(pixels.shape)}, but its axes should be {layout}")
    missing = "".join(axis for axis in "NTHWC" if axis not in layout)
    full: np.ndarray = pixels.reshape(pixels.shape + (1,) * len(missing))
    full = full.transpose([*map((layout + missing).index, "NTHWC")])
    count, time, height, width, channels = map(int, full.shape)
    columns = math.ceil(math.sqrt(count))
    rows = math.ceil(count / columns)
    cells = np.pad(full, [(0, rows * columns - count)] + [(0, 0)] * 4)
    grid = cells.reshape(rows, columns, time, height, width, channels).transpose(2, 0, 3, 1, 4, 5)
    return grid.reshape(time, rows * height, columns * width, channels)


def as_bytes(frames: np.ndarray, white: float) -> np.ndarray:
    if frames.dtype == np.uint8:
        return frames
    return np.nan_to_num(frames * (255.0 / white)).clip(0, 255).astype(np.uint8)


def image_frames(image: Any) -> np.ndarray:
    """One frame, from all that `wandb.Image` takes: an array, a tensor, a path, a PIL image or a Matplotlib figure."""
    if hasattr(image, "gcf"):  # pyplot itself
        image = image.gcf()
    if hasattr(figure := getattr(image, "figure", image), "savefig"):
        figure.savefig(image := io.BytesIO(), format="png")
    if isinstance(image, str | os.PathLike | io.BytesIO):
        from PIL import Image

        with Image.open(image) as opened:
            image = opened.copy()
    if hasattr(image, "getbands"):
        return as_frames(np.asarray(image.convert("RGB")), "HWC")
    pixels = as_numbers("the image", image)
    is_channels_last = pixels.ndim > 2 and pixels.shape[-1] in _CHANNEL_COUNTS
    layout = "HW" if pixels.ndim == 2 else "N" * (pixels.ndim == 4) + ("HWC" if is_channels_last else "CHW")
    if pixels.dtype.kind not in "fb" or np.nanmax(pixels) > 1:
        return as_bytes(as_frames(pixels, layout), 255)
    return as_bytes(as_frames((pixels + 1) / 2 if np.nanmin(pixels) < 0 else pixels, layout), 1)


def as_csv(columns: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows([columns, *rows])
    return text.getvalue()
