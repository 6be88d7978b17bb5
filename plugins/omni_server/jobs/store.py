"""Video jobs on disk: rows in SQLite, and an MP4 for each that completed.

A file is removed only together with the row that names it. Nothing else shows that this server made a file, so the
folder is never swept: its database may be new, or an older copy.
"""

import fcntl
import json
import os
import re
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from omni_core import Output, SetupError
from omni_server.errors import DamagedJobError, StorageError
from omni_server.jobs.records import ID_PATTERN, Job, read_job, read_request

_MIGRATIONS = [  # the schema's version is the number of these that have run
    """
    CREATE TABLE jobs (
        id TEXT PRIMARY KEY, job TEXT NOT NULL, request TEXT NOT NULL, expires_at REAL,
        starts INTEGER NOT NULL DEFAULT 0
    );
    CREATE INDEX jobs_by_expiry ON jobs (expires_at);
    CREATE TABLE pictures (job TEXT NOT NULL REFERENCES jobs ON DELETE CASCADE, data BLOB NOT NULL);
    CREATE INDEX pictures_by_job ON pictures (job);
    """
]
# SQLite lets any column hold anything, and Python fails a whole query over one text that is not UTF-8.
_JOB_COLUMNS = "id, CAST(job AS BLOB), CAST(expires_at AS REAL)"
_IS_A_JOB = f"typeof(id) = 'text' AND id GLOB 'video_{'[0-9a-f]' * 32}'"


class Store:
    """Its methods wait for the disk, so call them off the event loop. `expires_at` is null until a job ends."""

    def __init__(self, folder: Path) -> None:
        self._videos = folder / "videos"
        self._turn = threading.Lock()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._videos.mkdir(exist_ok=True)
            self._claim = (folder / "lock").open("a")
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = sqlite3.connect(folder / "jobs.sqlite", check_same_thread=False)
            self._migrate(folder)
            self._database.execute("PRAGMA foreign_keys = ON")
        except BlockingIOError:
            raise SetupError(f"another server is using {folder}; give this one its own --data-dir") from None
        except (OSError, sqlite3.Error) as error:
            raise SetupError(f"cannot keep video jobs in {folder}: {error}") from None

    def _migrate(self, folder: Path) -> None:
        [version] = self._database.execute("PRAGMA user_version").fetchone()
        if version > len(_MIGRATIONS):
            raise SetupError(
                f"the jobs in {folder} have schema {version}, and this omni-core knows {len(_MIGRATIONS)}; upgrade it"
            )
        for number, script in enumerate(_MIGRATIONS[version:], version + 1):
            self._database.executescript(f"BEGIN; {script}; PRAGMA user_version = {number}; COMMIT;")

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with self._turn, self._database:
                yield self._database
        except sqlite3.Error as error:
            raise StorageError(f"the job store failed: {error}") from None

    def add(self, job: Job, request: dict[str, Any], pictures: list[bytes]) -> None:
        """The pictures are the request's images, then its control images; `request["control_image"]` counts those."""
        with self._transaction() as database:
            row = (job["id"], json.dumps(job), json.dumps(request))
            database.execute("INSERT INTO jobs (id, job, request) VALUES (?, ?, ?)", row)
            database.executemany("INSERT INTO pictures VALUES (?, ?)", [(job["id"], data) for data in pictures])

    def count_start(self, job_id: str, change: int = 1) -> None:
        with self._transaction() as database:
            database.execute("UPDATE jobs SET starts = starts + ? WHERE id = ?", (change, job_id))

    def finish(self, job: Job) -> None:
        with self._transaction() as database:
            row = (json.dumps(job), job["expires_at"], job["id"])
            database.execute("UPDATE jobs SET job = ?, expires_at = ? WHERE id = ?", row)
            database.execute("DELETE FROM pictures WHERE job = ?", (job["id"],))

    def unfinished(self) -> list[tuple[Job, int]]:
        """Each job that has not ended, with the number of times that it has started. A damaged one reads as failed."""
        query = f"SELECT {_JOB_COLUMNS}, CAST(starts AS INTEGER) FROM jobs WHERE expires_at IS NULL AND {_IS_A_JOB}"
        with self._transaction() as database:
            rows = database.execute(f"{query} ORDER BY id").fetchall()
        return [(read_job(job_id, data, expires_at), starts) for job_id, data, expires_at, starts in rows]

    def priority(self, job_id: str) -> int:
        """The priority of a job's request. Raises `DamagedJobError` if the request cannot be read."""
        return self._fields(job_id).get("priority", 0)

    def request(self, job_id: str) -> dict[str, Any]:
        """The fields of a job's request, with its pictures. Raises `DamagedJobError` if they cannot be read."""
        fields = self._fields(job_id)
        with self._transaction() as database:
            query = "SELECT CAST(data AS BLOB) FROM pictures WHERE job = ? ORDER BY rowid"
            pictures = [data for (data,) in database.execute(query, (job_id,))]
        first_control = len(pictures) - fields.pop("control_image", 0)
        if first_control < 0:
            raise DamagedJobError("the job's stored request is damaged: its control images are missing")
        if pictures[:first_control]:
            fields["image"] = pictures[:first_control]
        if pictures[first_control:]:
            fields["control_image"] = pictures[first_control:]
        return fields

    def _fields(self, job_id: str) -> dict[str, Any]:
        with self._transaction() as database:
            [data] = database.execute("SELECT CAST(request AS BLOB) FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return read_request(data)

    def get(self, job_id: str) -> Job | None:
        if not re.fullmatch(ID_PATTERN, job_id):
            return None
        with self._transaction() as database:
            row = database.execute(f"SELECT {_JOB_COLUMNS} FROM jobs WHERE id = ?", (job_id,)).fetchone()
        if row is None:
            return None
        return read_job(*row)

    def page(self, after: str | None, count: int, ascending: bool) -> list[Job]:
        """Ids rise with time, so a cursor still works once its job is deleted."""
        if ascending:
            order, cursor = "id > ? ORDER BY id", after or ""
        else:
            order, cursor = "id < ? ORDER BY id DESC", after or "~"
        with self._transaction() as database:
            query = f"SELECT {_JOB_COLUMNS} FROM jobs WHERE {_IS_A_JOB} AND {order} LIMIT ?"
            rows = database.execute(query, (cursor, count)).fetchall()
        return [read_job(*row) for row in rows]

    def expired(self, now: float) -> list[str]:
        with self._transaction() as database:
            rows = database.execute(f"SELECT id FROM jobs WHERE expires_at <= ? AND {_IS_A_JOB}", (now,))
            return [job_id for (job_id,) in rows]

    def delete(self, job_id: str) -> None:
        """The files go first: a full disk has no room for the journal, and without the row nothing would name them."""
        try:
            _remove_file(self.video(job_id))
            _remove_file(self._draft(job_id))
        except OSError as error:
            raise StorageError(f"the video could not be deleted: {error.strerror}") from None
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def video(self, job_id: str) -> Path:
        return self._videos / f"{job_id}.mp4"

    def _draft(self, job_id: str) -> Path:
        return self._videos / f"{job_id}.draft"

    def save_video(self, job_id: str, output: Output) -> None:
        draft = self._draft(job_id)
        try:
            output.save_video(draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(self.video(job_id))
        except OSError as error:
            with suppress(OSError):
                _remove_file(draft)
            raise StorageError(f"the video could not be written: {error.strerror}") from None

    def close(self) -> None:
        with self._turn:
            self._database.close()
        self._claim.close()


def _remove_file(path: Path) -> None:
    """The server makes no folders or links here, so one that has a job's name is somebody else's."""
    if path.is_file() and not path.is_symlink():
        path.unlink(missing_ok=True)
