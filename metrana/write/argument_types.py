"""What the logging calls take."""

import os
from collections.abc import Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, Union

import numpy as np

from metrana.model.video import Video


class Array(Protocol):
    """A NumPy, torch or JAX array or scalar, or anything else that NumPy can read."""

    def __array__(self) -> np.ndarray[Any, Any]: ...


Values = Union[float, Array, Sequence["Values"]]  # noqa: UP007
NamedValues = Mapping[str, Union[Values, str, "NamedValues", None]]
NamedArrays = Mapping[str, Union[Values, "NamedArrays"]]
MetricName = str | NamedValues
Positions = Union[float, Array, Sequence["Positions"]]  # noqa: UP007 (whole numbers)
Timestamps = Union[float, datetime, Array, Sequence["Timestamps"]]  # noqa: UP007
EnvironmentIds = str | int | Array | Collection[str | int]
Labels = Mapping[str, str | int] | None
VideoSource = str | os.PathLike[str] | Video | Array | Iterable[Values]
