"""Text and video. A later one replaces that of the same name, episode and env step."""

import logging
from typing import NamedTuple

import sqlalchemy as sa

from metrana.model.video import Video
from metrana.store import tables
from metrana.store.databases.bulk import replacing_older
from metrana.store.names import Names
from metrana.store.records.contexts import WriteContext
from metrana.store.records.kind import Entry, Records
from metrana.store.records.within_episodes import WithinEpisodes, whole_table
from metrana.store.tables import VIDEO_CHUNK_BYTES

_log = logging.getLogger("metrana")


class MediaPlace(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    name: str
    env_step: int
    metric: str
    labels: str
    rl_step: int
    logged_at: int


class Text(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    name: str
    env_step: int
    metric: str
    labels: str
    rl_step: int
    logged_at: int
    text: str


class VideoChunk(NamedTuple):
    environment: str
    episode: int
    evaluation: int
    name: str
    env_step: int
    byte_offset: int
    metric: str
    labels: str
    rl_step: int
    logged_at: int
    container: str
    fps: float
    frames: int
    size: int
    data: bytes


class Texts(WithinEpisodes[Text]):
    name = "texts"
    table = tables.texts
    parts = (whole_table(name, table, 64),)
    id_columns = (table.c.environment_id,)
    on_conflict = replacing_older(table)
    row = Text


class Videos(WithinEpisodes[VideoChunk]):
    """An entry ends with a place, and a video or the encoder that has been given its last frame."""

    name = "videos"
    table = tables.videos
    parts = (whole_table(name, table, 16),)
    id_columns = (table.c.environment_id,)
    row = VideoChunk

    @classmethod
    def gather(cls, entries: list[Entry], names: Names) -> Records:
        chunks = []
        for _, _, place, source in entries:
            try:
                video = source if isinstance(source, Video) else source.result()
            except Exception as error:  # the rest of the batch must still be stored
                _log.error("The video %r of episode %d in %r is lost: %s", place.metric, place.episode, place[0], error)
                continue
            about = (*place[5:], video.container, video.fps, video.frames, len(video.data))
            for offset in range(0, len(video.data), VIDEO_CHUNK_BYTES):
                chunks.append(
                    VideoChunk._make([*place[:5], offset, *about, video.data[offset : offset + VIDEO_CHUNK_BYTES]])
                )
        return cls(chunks)

    def write(self, connection: sa.Connection, context: WriteContext) -> None:
        videos: dict[tuple[str, int, int, str, int], list[VideoChunk]] = {}
        for chunk in self.rows:
            if not chunk.byte_offset:
                videos[chunk[:5]] = []
            videos[chunk[:5]].append(chunk)
        for (environment, *place), chunks in videos.items():
            key = [context.ids.environment_ids(connection, [environment], create=True).item(), *place]
            same = [column == value for column, value in zip(self.table.primary_key, key, strict=False)]
            stored_at = connection.scalar(sa.select(sa.func.max(self.table.c.logged_at)).where(*same))
            if stored_at is None or stored_at <= chunks[0].logged_at:
                connection.execute(sa.delete(self.table).where(*same))
                self.insert(connection, context, chunks)
