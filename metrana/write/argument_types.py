"""What the logging calls take."""

from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import Any, Protocol, Union

import numpy as np


class Array(Protocol):
    """A NumPy, torch or JAX array or scalar, or anything else that NumPy can read."""

    def __array__(self) -> np.ndarray[Any, Any]: ...


Values = Union[float, Array, Sequence["Values"]]  # noqa: UP007
NamedValues = Mapping[str, Union[Values, "NamedValues", None]]
MetricName = str | NamedValues
Positions = Union[int, Array, Sequence["Positions"]]  # noqa: UP007
Timestamps = Union[float, datetime, Array, Sequence["Timestamps"]]  # noqa: UP007
EnvironmentIds = str | int | Array | Collection[str | int]
Labels = Mapping[str, str | int] | None
