"""The stated limits on a request and its answer."""

from fastapi import Request

from metrana.model.errors import QueryValueError

MAX_BODY_BYTES = 1_048_576
MAX_LIST_ITEMS = 1_000  # in any list of a request
MAX_RUNS = 100
DEFAULT_PAGE = 1_000
MAX_PAGE = 10_000
MAX_SERIES = 256
MAX_POINTS = 1_000_000
MAX_HEATMAP_ROWS = 200_000
TIMEOUT_SECS = 30.0


def check_size(request: Request, points: int) -> None:
    """For the results that the client does not limit itself."""
    if points > (most := request.app.state.max_points):
        raise QueryValueError(f"the result has {points:,} points, and the limit is {most:,}: ask for fewer")
