"""Which run each of a script's environments, trainers and writers goes to."""

import atexit
import os
import sys
import time
import weakref
from collections.abc import Callable, Collection, Container, Sequence
from pathlib import PurePath
from typing import Any

from metrana import Run
from metrana.model.series import TOTAL_ENV_STEPS
from metrana.model.text import made_storable
from metrana.write.api import opening_listeners
from metrana.write.control import control_of

from .. import _script_runs, _tensorboard_folders, _tensorboard_mirror
from .hooks import callers, guard, hook, is_in
from .launch import VARIABLE, Launch, Offer
from .learner import learner
from .recording import Recording
from .roles import Member, Roles, says_evaluation

_TRAINERS = ("stable_baselines3.", "rsl_rl.", "transformers.")  # whose writers follow their trainer


class Session(_script_runs.Host):
    """One process's part in a launch.

    Attributes:
        recording: Where its environments go now.
        repeaters: The modules that send an adapter's numbers again, by another step, to a writer or to wandb.
        trainers_names: Gives the series that a trainer's adapter is about to store.
    """

    def __init__(self, launch: Launch) -> None:
        self.recording: Recording | None = None
        self.roles = Roles()
        self.repeaters: tuple[str, ...] = ()
        self.trainers_names: Callable[[], Container[str]] = tuple
        self.launch = launch
        self._upcoming: Recording | None = None  # of a writer that was made for the next training
        self._by_folder: dict[str, Recording] = {}
        self._by_trainer: weakref.WeakKeyDictionary[Any, Recording] = weakref.WeakKeyDictionary()
        self._by_name: dict[str, Recording] = {}
        self._taken_names = {TOTAL_ENV_STEPS}
        self._said: set[str] = set()
        self._is_opening = self._is_by_hand = self._has_had_a_run = False

    # Environments and trainers

    def recording_for(self, member: Member) -> Recording | None:
        """Give an environment its role for the episodes to come. None if they are not to be recorded."""
        with _script_runs.lock():
            if self._starts_another_training(member) and not self.roles.is_named_evaluation(member):
                self._turn_to(self._upcoming or Recording(self.launch))
            if self.recording is None and not self._has_had_a_run:
                self._turn_to(Recording(self.launch))
            self.roles.assign(member)
            if self.recording is None and not member.is_evaluation:
                self.recording = self._upcoming or Recording(self.launch)
            return self._ready()

    def recording_for_trainer(self, trainer: object, saved_run_name: str | None = None) -> Recording | None:
        """Each trainer has a run of its own, unless the script has opened one. A loaded model returns to its own."""
        with _script_runs.lock():
            current = self.recording
            if current is None or not current.is_scripts:
                known = self._by_trainer.get(trainer) or self._by_name.get(saved_run_name or "")
                unused = None if current is None or current.has_trained else current
                self._turn_to(known or self._upcoming or unused or Recording(self.launch))
            if (recording := self._ready()) is not None:
                recording.has_trainer = self.roles.has_trainer = True
                if not recording.is_scripts:
                    self._by_trainer[trainer] = self._by_name[recording.run.name] = recording
            return recording

    def leave_to_script(self) -> None:
        """It has an adapter or a run of its own, and may log any episode by hand."""
        if not self._is_by_hand:
            self._is_by_hand = True
            self._say("metrana: the script uses metrana itself, so nothing is attached to it.")

    def announce(self, recording: Recording, what: str, remarks: Sequence[str] = ()) -> None:
        run = recording.run
        if not (run.disabled or recording.process):
            place = f"the run {run.name!r} in {_shortened(str(control_of(run).location))}"
            self._say(f"metrana: recording {what} to {place}{''.join(f'; {one}' for one in remarks)}.")

    def _starts_another_training(self, member: Member) -> bool:
        current = self.recording
        if current is None or current.is_scripts or not current.has_trained or not member.is_reset:
            return False
        has_new_learner = not current.has_trainer and current.clock.generation != learner.generation
        is_new = not (member.has_trained or member.is_evaluation)
        return has_new_learner or (self._upcoming is not None and (is_new or not current.folders))

    def _ready(self) -> Recording | None:
        if not self._is_by_hand and self.recording is not None:
            self._opened(self.recording)
        return None if self._is_by_hand else self.recording

    # Runs

    def note_opened(self, run: Run) -> None:
        """Of every `metrana.init`."""
        if not run.disabled:
            self.launch.note_run(run)
        if not self._is_opening:
            self.leave_to_script()
            if not run.disabled:
                self._turn_to(Recording(self.launch, run=run))

    def open(self, name: str | None, *, by: Any, **options: Any) -> Run:
        with _script_runs.lock():
            run = self._init(name, by=by, **options)
            self._turn_to(Recording(self.launch, run=run))
            return run

    def close(self, run: Run, status: str | None) -> None:
        self._forget_if_closed(run)
        self.launch.note_closing(run)
        run.close(status)

    def _forget_if_closed(self, closing: Run | None = None) -> None:
        current = self.recording
        if current is not None and current.is_scripts and (current.run is closing or current.run.closed):
            current.offer(None)
            self.roles.end_trial()
            self.recording = None

    def _init(self, name: str | None, **options: Any) -> Run:
        self._is_opening = True
        try:
            return super().open(name, **options)
        finally:
            self._is_opening = False

    def _opened(self, recording: Recording) -> Run:
        if recording.opened is None and (offer := recording.join()) is not None:
            self._is_by_hand |= offer.is_by_hand
        elif recording.opened is None or recording.opened.closed:
            name = recording.name or f"{made_storable(self.launch.script_name)[:100]}-{time.strftime('%Y%m%d-%H%M%S')}"
            options: dict[str, str] = {}
            if recording.opened is not None:
                name, options = recording.run.name, {"resume_strategy": "allow"}
            recording.opened, recording.seats = Run(name), {}  # disabled, if the store refuses
            with guard.watch("to the store"):
                recording.opened = self._init(name, by="writer", **options)
            if recording is self.recording:
                self._offer(recording)
        self._has_had_a_run = True
        return recording.run

    def _offer(self, recording: Recording) -> None:
        is_open = recording.opened is not None and not (recording.run.disabled or recording.run.closed)
        if not recording.process:
            recording.offer(Offer(recording.run, self._is_by_hand) if is_open else None)

    def _turn_to(self, recording: Recording) -> None:
        previous, self.recording = self.recording, recording
        if recording is self._upcoming:
            self._upcoming = None
        if recording is not previous:
            self.roles = Roles()
            self._has_had_a_run |= recording.is_scripts
            self._offer(recording)
            if previous is not None:
                self._close_if_done(previous)

    def _close_if_done(self, recording: Recording) -> None:
        if recording.opened and not (recording.is_scripts or recording.folders or recording is self.recording):
            with guard.watch("to the run"):
                recording.run.close()

    # The script's own logging

    def note_writer(self, folder: str) -> None:
        """Writers that are made together share a run. One that is made later, under a new name, is for another."""
        if folder not in self._by_folder:
            recording = self.recording
            name = _tensorboard_folders.run_name_for(folder)
            unused = self._upcoming if self._upcoming and not self._upcoming.opened else None
            if recording is None or recording.is_scripts:
                recording = None
            elif says_evaluation(PurePath(folder).name):
                recording = self._upcoming or recording
            elif recording.has_writer and recording.opened:
                recording = unused
            recording = self._by_folder[folder] = recording or Recording(self.launch, name)
            recording.has_writer = True
            if self.recording is None or not (self.recording.is_scripts or self.recording.has_trained):
                self._turn_to(recording)
            elif recording is not self.recording and not self.recording.is_scripts:
                self._upcoming = recording
        self._by_folder[folder].folders.add(folder)

    def note_closed_writer(self, folder: str) -> None:
        if (recording := self._by_folder.get(folder)) is not None:
            recording.folders.discard(folder)
            self._close_if_done(recording)

    def run_for_writer(self, folder: str, may_wait: bool) -> Run | None:
        self._forget_if_closed()
        if self.recording is not None and self.recording.is_scripts:
            return self.recording.run
        if self.recording is None and folder not in self._by_folder:
            self._turn_to(Recording(self.launch))
        recording = self._by_folder.get(folder) or self.recording
        assert recording is not None
        return None if may_wait and recording.opened is None else self._opened(recording)

    def before_log(self, run: Run, names: Collection[str], step: int | None, source: str) -> str | None:
        recording = self.recording
        if recording is None or recording.opened is None or run.disabled:
            return ""
        if not recording.has_trained and run is recording.run and (rl_step := recording.clock.latest):
            control_of(run).reach_rl_step(rl_step)  # its environments are in other processes
        return f"{recording.process}/" if recording.process and run is recording.run else ""

    def scalar_name(self, name: str) -> str | None:
        if self.repeaters and any(is_in(frame, self.repeaters) for frame in callers()):
            return None
        if name in self.trainers_names():
            self._taken_names.add(name)
        return f"script/{name}" if name in self._taken_names else name

    def _say(self, line: str) -> None:
        if line not in self._said:
            self._said.add(line)
            print(line, file=sys.stderr, flush=True)


def _shortened(store: str) -> str:
    return store.removeprefix(os.getcwd() + os.sep)


def get() -> Session:
    session = _script_runs.host()
    assert isinstance(session, Session)
    return session


def begin(_: object) -> None:
    launch = Launch(os.environ[VARIABLE])
    _script_runs.set_host(Session(launch))
    opening_listeners.append(lambda run: get().note_opened(run))
    atexit.register(launch.note_open_at_exit)
    os.register_at_fork(after_in_child=lambda: _script_runs.set_host(Session(launch)))


def hook_writer(module: Any) -> None:
    _tensorboard_mirror.mirror_class(module.SummaryWriter)
    hook(module.SummaryWriter, "__init__", _open_writer)
    hook(module.SummaryWriter, "close", _close_writer)


def _folder_of(writer: Any) -> str:
    return _tensorboard_mirror.real_folder(getattr(writer, "log_dir", None) or writer.logdir)


def _open_writer(original: Callable[..., None], writer: Any, /, *arguments: Any, **keywords: Any) -> None:
    original(writer, *arguments, **keywords)
    if not is_in(next(callers()), (*_TRAINERS, "torch.", "tensorboardX.")):  # the last two, for `add_hparams`
        with _script_runs.lock(), guard.watch("a writer"):
            get().note_writer(_folder_of(writer))


def _close_writer(original: Callable[..., None], writer: Any, /) -> None:
    original(writer)
    with _script_runs.lock(), guard.watch("a writer"):
        get().note_closed_writer(_folder_of(writer))
