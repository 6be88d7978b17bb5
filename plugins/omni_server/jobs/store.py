"""Keeps video jobs on disk: a row in SQLite for each, and an MP4 for each that completed.

A file is removed only together with the row that names it. Nothing else shows that this server made a file, so the
folder is never swept: its database may be new, or an older copy.
"""

import json
import os
import re
import sqlite3
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import filelock

from omni_core import Output, SetupError
from omni_io import write_mp4, written_aside
from omni_server.api_keys import NO_KEY
from omni_server.errors import StorageError
from omni_server.jobs.records import ID_PATTERN, JsonObject, StoredVideoRequest, VideoJob, read_job, read_request

# The schema's version is the number of these that have run. `expires_at` is null until a job ends, and `starts` counts
# the job's tries that were cut off by the server going down, and the one under way.
_MIGRATIONS = [
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, job TEXT NOT NULL, request TEXT NOT NULL, expires_at REAL,
        starts INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX jobs_by_expiry ON jobs (expires_at);
    CREATE TABLE pictures (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
    CREATE INDEX pictures_by_job ON pictures (job);
    """,
    """
    ALTER TABLE jobs ADD COLUMN owner TEXT NOT NULL DEFAULT '';
    CREATE INDEX jobs_by_owner ON jobs (owner, id);
    """,
]
# SQLite lets any column hold anything, and Python fails a whole query over one text that is not UTF-8.
_JOB_COLUMNS = "id, CAST(job AS BLOB), CAST(expires_at AS REAL), CAST(owner AS BLOB)"
_HAS_A_VALID_ID = f"typeof(id) = 'text' AND id GLOB 'video_{'[0-9a-f]' * 32}'"


class VideoJobStore:
    """The video jobs in one folder, which no other server may use meanwhile.

    Its methods wait for the disk, so call them off the event loop. They raise `StorageError` if the disk fails.
    """

    def __init__(self, folder: Path) -> None:
        self._videos = folder / "videos"
        self._database_lock = threading.Lock()
        try:
            with ExitStack() as opened:
                folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._videos.mkdir(exist_ok=True)
                opened.enter_context(filelock.FileLock(folder / "lock", timeout=0, thread_local=False))
                self._database = sqlite3.connect(folder / "jobs.sqlite", check_same_thread=False)
                opened.enter_context(closing(self._database))
                self._migrate(folder)
                self._database.execute("PRAGMA foreign_keys = ON")
                self._opened = opened.pop_all()
        except filelock.Timeout:
            raise SetupError(f"another server is using {folder}; give this one its own --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot keep video jobs in {folder}: {error}") from None

    def close(self) -> None:
        with self._database_lock:
            self._opened.close()

    # Writing

    def add(self, job: VideoJob, request: StoredVideoRequest, pictures: list[bytes]) -> None:
        with self._transaction() as database:
            row = (job.id, job.owner, json.dumps(job.as_json()), json.dumps(request.as_json()))
            database.execute("INSERT INTO jobs (id, owner, job, request) VALUES (?, ?, ?, ?)", row)
            database.executemany("INSERT INTO pictures VALUES (?, ?)", [(job.id, data) for data in pictures])

    def add_to_starts(self, job_id: str, change: int) -> None:
        with self._transaction() as database:
            database.execute("UPDATE jobs SET starts = starts + ? WHERE id = ?", (change, job_id))

    def finish(self, job: VideoJob) -> None:
        """Write how a job ended, and drop its pictures."""
        with self._transaction() as database:
            row = (json.dumps(job.as_json()), job.expires_at, job.id)
            database.execute("UPDATE jobs SET job = ?, expires_at = ? WHERE id = ?", row)
            database.execute("DELETE FROM pictures WHERE job = ?", (job.id,))

    def save_video(self, job_id: str, output: Output) -> None:
        """Write a job's MP4. It gets its final name only once it is whole and on disk."""
        assert output.fps is not None
        try:
            with written_aside(self.video_path(job_id)) as draft:
                write_mp4(output.frames, output.fps, draft, output.audio, output.sample_rate)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
        except OSError as error:
            raise StorageError(f"the video could not be written: {error.strerror}") from None

    def delete(self, job_id: str) -> None:
        """Remove a job's files, and then its row.

        In that order, a full disk gets room for SQLite's journal, and no file is left that no row names.
        """
        try:
            for path in [self.video_path(job_id), *self._drafts(job_id)]:
                _remove_file(path)
        except OSError as error:
            raise StorageError(f"the video could not be deleted: {error.strerror}") from None
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    # Reading. A job whose row is damaged reads as failed.

    def get(self, job_id: str) -> VideoJob | None:
        if not re.fullmatch(ID_PATTERN, job_id):
            return None
        with self._transaction() as database:
            row = database.execute(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE id = ?", (job_id,)).fetchone()
        if row is None:
            return None
        return read_job(*row)

    def page(self, after: str | None, count: int, ascending: bool, owners: Sequence[str] = (NO_KEY,)) -> list[VideoJob]:
        """Return up to `count` jobs of these owners that follow an id. Ids rise with time, so its job may be gone."""
        if ascending:
            order = "id > ? ORDER BY id"
            cursor = after or ""
        else:
            order = "id < ? ORDER BY id DESC"
            cursor = after or "~"  # which sorts after every id
        is_theirs = f"owner IN ({', '.join('?' * len(owners))})"
        query = f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {_HAS_A_VALID_ID} AND {is_theirs} AND {order} LIMIT ?"
        with self._transaction() as database:
            rows = database.execute(query, (*owners, cursor, count)).fetchall()
        return [read_job(*row) for row in rows]

    def unfinished(self) -> list[tuple[VideoJob, int]]:
        """Return each job that has not ended, oldest first, with its number of starts."""
        query = (
            f"SELECT {_JOB_COLUMNS}, CAST(starts AS INTEGER) FROM jobs "
            f"WHERE expires_at IS NULL AND {_HAS_A_VALID_ID} ORDER BY id"
        )
        with self._transaction() as database:
            rows = database.execute(query).fetchall()
        return [(read_job(*row), starts) for *row, starts in rows]

    def expired(self, now: float) -> list[str]:
        """Return the ids of the jobs that are due to be deleted."""
        with self._transaction() as database:
            rows = database.execute(f"SELECT id FROM jobs WHERE expires_at <= ? AND {_HAS_A_VALID_ID}", (now,))
            return [job_id for (job_id,) in rows]

    def request(self, job_id: str) -> StoredVideoRequest:
        """Return a job's request, without its pictures. Raises `DamagedVideoJobError` if it cannot be read."""
        with self._transaction() as database:
            [data] = database.execute("SELECT CAST(request AS BLOB) FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return read_request(data)

    def request_fields(self, job_id: str) -> JsonObject:
        """Return the fields of a job's request, with its pictures. Raises `DamagedVideoJobError` if it is damaged."""
        request = self.request(job_id)
        with self._transaction() as database:
            query = "SELECT CAST(data AS BLOB) FROM pictures WHERE job = ? ORDER BY rowid"
            pictures = [data for (data,) in database.execute(query, (job_id,))]
        return request.with_pictures(pictures)

    def video_path(self, job_id: str) -> Path:
        return self._videos / f"{job_id}.mp4"

    def _drafts(self, job_id: str) -> list[Path]:
        """The unfinished videos that a killed server may have left, in a folder of schema 1 too."""
        return [*self._videos.glob(f"{job_id}.partial-*.mp4"), self._videos / f"{job_id}.draft"]

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._database_lock, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise StorageError(f"the job store failed: {error}") from None

    def _migrate(self, folder: Path) -> None:
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise SetupError(
                f"the jobs in {folder} have schema {version}, and this omni-core knows {len(_MIGRATIONS)}; upgrade it"
            )
        for number, script in enumerate(_MIGRATIONS[version:], start=version + 1):
            self._database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")


def _remove_file(path: Path) -> None:
    """Remove a plain file. The server makes no folders or links here, so one with a job's name is somebody else's."""
    if path.is_file() and not path.is_symlink():
        path.unlink(missing_ok=True)
