"""Where things are in an offline folder, and how they get there without a lock.

    <run>/run.json                  who the run is. The subfolder's name is a hash of the run's, and begins its uid.
    <run>/rewind-<n>/request.json
    <run>/<writer>/request.json     for a writer that resumed the run
    <run>/<writer>/claim-<time>.json
    <run>/<writer>/<n>.batches      see `journal`
    <run>/<writer>/<n>.positions
    <run>/synced.json               how far the last sync came

Only a writer adds to its subfolder. What several jobs may want to create at once, a run or a rewind, is made as a
folder under another name and then renamed. On NFS and Lustre too, exactly one such rename succeeds.
"""

import hashlib
import json
import os
import re
import shutil
import uuid
from pathlib import Path
from typing import Any, NamedTuple

from metrana.model.errors import MetranaStoreError

REQUEST = "request.json"
_IDENTITY = "run.json"
_KEY_LENGTH = 16
_RUN_FOLDER, _WRITER_FOLDER = re.compile(f"[0-9a-f]{{{_KEY_LENGTH}}}"), re.compile("[0-9a-f]{32}")


class IncompleteError(MetranaStoreError):
    """Something is missing from the folder, or not whole. It may be on its way."""


class Request(NamedTuple):
    """A question that changed the run, for a sync to ask of the store."""

    question: str
    arguments: dict[str, Any]  # `at` is when it was asked, in microseconds
    after: dict[str, int]  # by writer, the latest batch that the job had seen

    @property
    def at(self) -> int:
        return self.arguments["at"]

    @classmethod
    def read(cls, path: Path) -> "Request":
        try:
            return cls(**json.loads(path.read_bytes()))
        except (ValueError, TypeError, FileNotFoundError):
            raise IncompleteError(f"{path} is missing, half-written or damaged") from None

    def encode(self) -> bytes:
        return json.dumps(self._asdict()).encode()


class RunFiles:
    """One run's subfolder."""

    def __init__(self, path: Path) -> None:
        self.path = path

    @classmethod
    def named(cls, folder: Path, name: str, project: str, workspace: str) -> "RunFiles":
        return cls(folder / hashlib.sha256(json.dumps([workspace, project, name]).encode()).hexdigest()[:_KEY_LENGTH])

    @classmethod
    def of_uid(cls, folder: Path, uid: str) -> "RunFiles":
        return cls(folder / uid[:_KEY_LENGTH])

    @classmethod
    def all_in(cls, folder: Path) -> list["RunFiles"]:
        return [cls(folder / name) for name in sorted(filter(_RUN_FOLDER.fullmatch, os.listdir(folder)))]

    def create(self, arguments: dict[str, Any]) -> Request:
        """From the arguments of `create_run`. Returns the run's creation, which is another's if that came first."""
        uid = self.path.name + arguments["run"][_KEY_LENGTH:]
        if not self.path.exists():
            publish_folder(self.path, Request("create_run", {**arguments, "run": uid}, {}), _IDENTITY)
        return self.creation()

    def creation(self) -> Request:
        return Request.read(self.path / _IDENTITY)

    def listing(self) -> tuple[list[str], int]:
        """The writers that have a subfolder, and the number of the latest rewind that has one."""
        names = os.listdir(self.path)
        rewinds = (int(name.removeprefix("rewind-")) for name in names if re.fullmatch(r"rewind-\d+", name))
        return sorted(filter(_WRITER_FOLDER.fullmatch, names)), max(rewinds, default=0)

    def rewind_folder(self, number: int) -> Path:
        return self.path / f"rewind-{number}"

    def rewinds(self, creation: Request, latest: int) -> list[Request]:
        """In order. A run that was created with an RL step to rewind to has that as its first."""
        first = [] if creation.arguments["rl_step"] is None else [creation]
        return first + [Request.read(self.rewind_folder(n) / REQUEST) for n in range(len(first) + 1, latest + 1)]


def make_private(folder: Path) -> None:
    """Create the folder if need be, and refuse another user's."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise MetranaStoreError(f"cannot create the offline folder {folder}: {error.strerror}") from None
    check_owner(folder)


def check_owner(folder: Path) -> None:
    if hasattr(os, "geteuid") and os.geteuid() not in (0, folder.stat().st_uid):
        raise MetranaStoreError(
            f"the offline folder {folder} is another user's. Name a new one, which is made for you."
        )


def publish_file(path: Path, data: bytes, *, durable: bool = True) -> None:
    """Readers see all of it or none."""
    draft = _draft_of(path)
    try:
        write_at(draft, 0, data, durable=durable)
        draft.replace(path)
    except BaseException:
        draft.unlink(missing_ok=True)
        raise


def publish_folder(path: Path, request: Request, name: str = REQUEST) -> bool:
    """False if another job's folder of this name came first."""
    (draft := _draft_of(path)).mkdir(mode=0o700)
    try:
        write_at(draft / name, 0, request.encode())
        draft.rename(path)
    except OSError:
        shutil.rmtree(draft, ignore_errors=True)
        if not path.exists():
            raise
        # Over NFS, a rename whose reply was lost is sent again, and then fails although it was carried out.
        return Request.read(path / name) == request
    return True


def write_at(path: Path, offset: int, data: bytes, *, durable: bool = True) -> None:
    """The file is opened each time, since NFS shows other hosts what was written only once it is closed."""
    with path.open("r+b" if offset else "xb") as file:
        file.seek(offset)
        file.write(data)
        file.flush()
        if durable:
            os.fsync(file.fileno())


def _draft_of(path: Path) -> Path:
    return path.with_name(f".{uuid.uuid4().hex}.part")
