"""An export that a team's server makes. It sends a line of JSON with the runs and the files' sizes, then the files."""

import contextlib
import http.client
import json
from collections.abc import Generator, Sequence
from pathlib import Path

from metrana.model.errors import MetranaStoreError
from metrana.store.location import StoreLocation
from metrana.store.server_connection import ServerConnection
from metrana.transfer.destination import Transferred
from metrana.transfer.whole_runs import archive

_PIECE_BYTES = 1 << 20


def download_export(
    location: StoreLocation, workspace: str, project: str, runs: str | Sequence[str] | None, format: str, path: Path
) -> list[Transferred]:
    names = [runs] if isinstance(runs, str) else None if runs is None else list(runs)
    body = json.dumps({"runs": names, "project": project, "workspace": workspace, "format": format}).encode()
    with contextlib.closing(_answer(location, body)) as answer:
        listing = json.loads(next(answer))
        if format == "parquet":
            if not set(listing["files"]) <= archive.FILE_NAMES:
                raise MetranaStoreError(f"the server {location} runs a newer version of metrana-sql than this one")
            path.mkdir()
        for name, size in listing["files"].items():
            with (path / name if format == "parquet" else path).open("wb") as file:
                while file.tell() < size:
                    file.write(next(answer))
    return [Transferred(*run) for run in listing["runs"]]


def _answer(location: StoreLocation, body: bytes) -> Generator[bytes, None, None]:
    """The line, then each file in pieces. It is a generator so that a full disk is not reported as a lost server."""
    with ServerConnection(location).request("exports", body, None) as response:
        yield (line := response.readline())
        for left in json.loads(line)["files"].values():
            while left:
                if not (piece := response.read(min(left, _PIECE_BYTES))):
                    raise http.client.IncompleteRead(b"", left)
                left -= len(piece)
                yield piece
