"""Writing to an offline folder."""

import contextlib
from pathlib import Path
from typing import Any

from metrana.store.offline import answers
from metrana.store.offline.files import RunFiles, make_private
from metrana.store.offline.journal import Appender
from metrana.store.records.batch import Batch, Envelope
from metrana.store.runs.delivery import REWOUND, Receipt


class FolderLink:
    """`folder_sync` takes the batches on from there, over another link."""

    def __init__(self, folder: Path, *, create: bool = False) -> None:
        if create:
            make_private(folder)
        self._folder = folder
        self._runs: dict[str, answers.OfflineRun] = {}
        self._appender: Appender | None = None

    def ask(self, question: str, **arguments: Any) -> Any:
        if question == "create_run":
            return answers.create_run(self._folder, **arguments)
        (run := self._run(arguments.pop("run"))).refresh()
        return getattr(run, question)(**arguments)

    def deliver(self, envelope: Envelope, batch: Batch, *, late: bool, patience: float) -> Receipt:
        files = RunFiles.of_uid(self._folder, envelope.run)
        writers, rewinds = files.listing()  # first, so that a disk that is away does not pass for a deleted run
        name = self._run(envelope.run).identity["name"]
        self._appender = self._appender or Appender(files.path / envelope.writer)
        is_new, is_shared = self._appender.append(envelope, batch), any(uid != envelope.writer for uid in writers)
        return Receipt(is_new, name, is_shared, REWOUND if rewinds > envelope.rewinds else None)

    def cut_if_stuck(self) -> None:
        """A call to a file system cannot be broken off."""

    def has_moved(self) -> bool:
        return False

    def close(self) -> None:
        if self._appender is not None:
            with contextlib.suppress(OSError):  # the batches are safe, and without a seal they only stay in the folder
                self._appender.finish()

    def _run(self, uid: str) -> answers.OfflineRun:
        if uid not in self._runs:
            self._runs[uid] = answers.OfflineRun(RunFiles.of_uid(self._folder, uid), uid)
        return self._runs[uid]
