"""The route that exports runs from a team's server. `metrana.transfer.whole_runs.downloading` is the other end."""

import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fastapi import APIRouter, Request, Response
from fastapi.responses import StreamingResponse
from starlette.background import BackgroundTask
from starlette.concurrency import run_in_threadpool

from metrana.server.members import grant_of, read_body
from metrana.server.writing import arguments_in
from metrana.store.server_connection import MEDIA_TYPE
from metrana.transfer import export_runs

router = APIRouter()

_MAX_REQUEST_BYTES = 1 << 20
_PIECE_BYTES = 1 << 20


@router.post("/exports")
async def export(request: Request) -> Response:
    arguments = arguments_in(await read_body(request, _MAX_REQUEST_BYTES), _answer, skipping=1)
    return await run_in_threadpool(_answer, request, **arguments)


def _answer(
    request: Request, runs: list[str] | None, project: str, workspace: str, format: Literal["parquet", "csv"]
) -> Response:
    """The files are made first, so that a slow download holds no snapshot open."""
    grant_of(request).check_workspace(workspace)
    scratch = tempfile.TemporaryDirectory(prefix="metrana-export-")  # also removed once nothing refers to it
    made, store = Path(scratch.name, "export"), request.app.state.location
    written = export_runs(
        runs, made, store=store, project_name=project, workspace_name=workspace, format=format, progress=False
    )
    files = sorted(made.iterdir()) if made.is_dir() else [made]

    def pieces() -> Iterator[bytes]:
        sizes = {file.name: file.stat().st_size for file in files}
        yield json.dumps({"runs": [(one.run, one.points) for one in written], "files": sizes}).encode() + b"\n"
        for file in files:
            with file.open("rb") as stream:
                yield from iter(lambda: stream.read(_PIECE_BYTES), b"")

    return StreamingResponse(pieces(), media_type=MEDIA_TYPE, background=BackgroundTask(scratch.cleanup))
