"""The answers to a writer's questions, from an offline folder alone. `metrana.store.runs.questions` lists them."""

from pathlib import Path
from typing import Any

import zstandard

from metrana.model.clock import now_micros
from metrana.model.limits import MAX_POSITION
from metrana.model.series import Scale
from metrana.store.names import identity_from_json, identity_to_json
from metrana.store.offline.files import REQUEST, IncompleteError, Request, RunFiles, publish_file, publish_folder
from metrana.store.offline.journal import Part, Standing
from metrana.store.offline.positions import Positions
from metrana.store.records import wire
from metrana.store.runs.delivery import RunGoneError
from metrana.store.runs.opening import judge_rewind
from metrana.store.tables import CRASHED_AFTER_MILLIS, NO_EPISODE


def create_run(folder: Path, **arguments: Any) -> dict[str, Any]:
    files = RunFiles.named(folder, arguments["name"], arguments["project"], arguments["workspace"])
    created = files.create({**arguments, "at": now_micros()}).arguments
    if created["writer"] != arguments["writer"]:
        return {"existing": created["run"]}
    return {**_identity(created), "rewinds": int(created["rl_step"] is not None), "store_time": created["at"]}


def _identity(created: dict[str, Any]) -> dict[str, Any]:
    place = {key: created[key] for key in ("name", "project", "workspace")}
    return {"uid": created["run"], **place, "created_at": created["at"] // 1000}


class _WriterView:
    """How far one writer's files have been read."""

    def __init__(self, folder: Path, opened_at: int | None) -> None:
        self.part, self.offset = Part(folder, 1), 0
        self.standing = Standing() if opened_at is None else Standing(heard_at=opened_at, status="running")
        self.opened_at = opened_at or 0

    def read_on(self, positions: Positions, rewinds: list[int]) -> None:
        """`rewinds` are the RL steps of all the run's rewinds."""
        while not self.standing.closed:
            # The frames come first, since a sync may delete them as soon as there is a seal.
            for frame, data in () if self.part.seal() else self.part.frames(self.offset):
                envelope, batch = wire.decode(data)
                later_rewinds = rewinds[envelope.rewinds :]
                positions.add_batch(batch.split(min(later_rewinds))[0] if later_rewinds else batch)
                self.standing, self.offset = self.standing.after(envelope), frame.end
            if (seal := self.part.seal()) is None:
                return
            try:
                positions.add_encoded(
                    self.part.positions(), min(rewinds[seal.standing.rewinds :], default=MAX_POSITION)
                )
            except zstandard.ZstdError:
                raise IncompleteError(f"{self.part.seal_path} is half-written or damaged") from None
            self.standing, self.part, self.offset = seal.standing, self.part.next, 0


class OfflineRun:
    """Call `refresh` before each question. Only what is new is read again."""

    def __init__(self, files: RunFiles, uid: str | None = None) -> None:
        if not files.path.exists():
            raise RunGoneError(f"the run is not in {files.path.parent}, or this host does not see that folder")
        self._files, self._creation = files, files.creation()
        self.identity = _identity(self._creation.arguments)
        if uid not in (None, self.identity["uid"]):
            raise RunGoneError
        self._start_over([])

    def refresh(self) -> None:
        writers, latest = self._files.listing()
        if latest > len(self._rewinds) or not self._writers:
            self._start_over(self._files.rewinds(self._creation, latest))
            first = self._creation.arguments["writer"]
            self._writers[first] = _WriterView(self._files.path / first, self._creation.at)
        for folder in (self._files.path / uid for uid in writers if uid not in self._writers):
            opened_at = Request.read(folder / REQUEST).at if (folder / REQUEST).exists() else None
            self._writers[folder.name] = _WriterView(folder, opened_at)
        for writer in self._writers.values():
            writer.read_on(self.positions, [rewind.arguments["rl_step"] for rewind in self._rewinds])

    @property
    def status(self) -> str:
        """The latest that anybody has reported, or "crashed"."""
        reports = [(request.at, "running") for request in (self._creation, *self._rewinds)]
        for writer in self._writers.values():
            reports.append((writer.opened_at, "running"))
            if writer.standing.status is not None and writer.standing.rewinds == len(self._rewinds):
                reports.append((writer.standing.heard_at, writer.standing.status))
        status = max(reports, key=lambda report: report[0])[1]
        return "crashed" if status == "running" and self._silent_millis > CRASHED_AFTER_MILLIS else status

    def resume_run(
        self,
        writer: str,
        experiment: str | None = None,
        description: str | None = None,
        rl_step: int | None = None,
        may_share: bool = False,
        environments: list[str] | None = None,
        last_heartbeat: int | None = None,
    ) -> dict[str, Any]:
        later = None
        while rl_step is not None:
            is_needed, later = judge_rewind(
                rl_step,
                self._latest_rewind,
                self.positions.later_than,
                environments,
                may_be_shared=may_share and self.status == "running",
                was_heard=self._heard_at // 1000 != last_heartbeat,
            )
            if not is_needed or self._rewind(rl_step):
                break
        described = self.describe_run()
        details = {"experiment": experiment, "description": description}
        reached = rl_step if later else described["latest_rl_step"]
        request = self._request("replay_resume", described["store_time"], writer=writer, rl_step=reached, **details)
        publish_folder(self._files.path / writer, request)
        described["rivals"] = self._any_alive(self._others(writer))
        return {**described, **self.identity, "later": later and list(map(sorted, later))}

    def read_silence(self, rl_step: int) -> dict[str, Any]:
        is_in_doubt = self.status == "running" and self._latest_rewind == rl_step and self.positions.later_than(rl_step)
        silent_secs = max(self._silent_millis, 0) / 1000 if is_in_doubt else None
        return {"heartbeat": self._heard_at // 1000, "silent_secs": silent_secs}

    def settle_rewind(self, rewinds: int, rl_step: int, is_needed: bool) -> dict[str, Any]:
        if is_needed and len(self._rewinds) == rewinds:
            self._rewind(rl_step)
        return self.describe_run()

    def describe_run(self) -> dict[str, Any]:
        digests = dict.fromkeys(identity.digest for identity in self.positions.series())
        return {
            "name": self.identity["name"],
            "rewinds": len(self._rewinds),
            "store_time": self._time,
            "latest_rl_step": self.positions.latest_rl_step(),
            "series": digests | self.positions.last_points(),
        }

    def read_positions(self, writer: str, series: Any) -> dict[str, Any]:
        """Who logged in which environment is not kept, so while another writer lives, all count as contested."""
        answer, others = self._positions_of(series), self._others(writer)
        contested = list(answer["positions"]) if self._any_alive(others) else []
        return {**answer, "rivals": bool(others), "contested": contested, "version": self._version(writer)}

    def take_streams(self, writer: str, series: Any, names: list[str], version: int) -> dict[str, Any]:
        answer, is_contested = self._positions_of(series), self._any_alive(self._others(writer))
        answer["positions"] = {name: answer["positions"][name] for name in names if name in answer["positions"]}
        if answer["positions"] and is_contested:
            claimed = {"series": series, "names": list(answer["positions"]), "version": version}
            request = self._request("take_streams", self._time, writer=writer, **claimed)
            (self._files.path / writer).mkdir(mode=0o700, exist_ok=True)
            publish_file(self._files.path / writer / f"claim-{request.at}.json", request.encode())
        return {**({} if version == self._version(writer) else answer), "rivals": is_contested}

    def read_environments(self) -> dict[str, list[int]]:
        return self.positions.of_environments()

    def read_cut_off_episodes(self) -> list[dict[str, list[int]]]:
        return [self.positions.cut_off_episodes(evaluation) for evaluation in (False, True)]

    def read_last_points(self, series: list[Any]) -> list[list[float] | None]:
        points = self.positions.last_points()
        return [points.get(identity_from_json(one).digest) for one in series]

    def read_result_series(self, prefix: str) -> list[list[Any]]:
        return [identity_to_json(one) for one in self.positions.series(Scale.EPISODE) if one.metric.startswith(prefix)]

    def _start_over(self, rewinds: list[Request]) -> None:
        self._rewinds, self.positions = rewinds, Positions(by_rl_step=False)
        self._writers: dict[str, _WriterView] = {}

    def _rewind(self, rl_step: int) -> bool:
        """False if another job has rewound the run since it was last read."""
        request = self._request(
            "settle_rewind", self._time, rewinds=len(self._rewinds), rl_step=rl_step, is_needed=True
        )
        is_ours = publish_folder(self._files.rewind_folder(len(self._rewinds) + 1), request)
        self._start_over(self._files.rewinds(self._creation, len(self._rewinds) + 1))
        self.refresh()
        return is_ours

    def _request(self, question: str, at: int, **arguments: object) -> Request:
        seen = {uid: writer.standing.sequence for uid, writer in self._writers.items()}
        return Request(question, {"run": self.identity["uid"], "at": at, **arguments}, seen)

    def _positions_of(self, series: Any) -> dict[str, Any]:
        positions = self.positions.of_series(identity_from_json(series))
        return {"episodic": next((one[0] != NO_EPISODE for one in positions.values()), None), "positions": positions}

    def _others(self, writer: str) -> list[Standing]:
        """Those that have not closed."""
        return [one.standing for uid, one in self._writers.items() if uid != writer and not one.standing.closed]

    def _any_alive(self, writers: list[Standing]) -> bool:
        return any(one.heard_at > self._time - CRASHED_AFTER_MILLIS * 1000 for one in writers)

    def _version(self, writer: str) -> int:
        return len(self._rewinds) + sum(one.standing.sequence for uid, one in self._writers.items() if uid != writer)

    @property
    def _latest_rewind(self) -> int | None:
        return self._rewinds[-1].arguments["rl_step"] if self._rewinds else None

    @property
    def _heard_at(self) -> int:
        return max([*(one.standing.heard_at for one in self._writers.values()), *(one.at for one in self._rewinds)])

    @property
    def _silent_millis(self) -> int:
        return (now_micros() - self._heard_at) // 1000

    @property
    def _time(self) -> int:
        """This host's, but after all that the run's writers have done, whatever their clocks say."""
        return max(now_micros(), self._heard_at + 1)
