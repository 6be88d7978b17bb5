"""Video jobs on disk: rows in SQLite, and an MP4 for each that completed."""

import fcntl
import json
import os
import sqlite3
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from omni_core import Output, SetupError
from omni_server._errors import StorageError

Job = dict[str, Any]  # as the API shows it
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


class Store:
    """Its methods wait for the disk, so call them off the event loop. `expires_at` is null until a job ends."""

    def __init__(self, folder: Path) -> None:
        self._videos, self._turn = folder / "videos", threading.Lock()
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._videos.mkdir(exist_ok=True)
            self._claim = (folder / "lock").open("a")
            fcntl.flock(self._claim, fcntl.LOCK_EX | fcntl.LOCK_NB)
            self._database = sqlite3.connect(folder / "jobs.sqlite", check_same_thread=False)
            self._migrate(folder)
            self._database.execute("PRAGMA foreign_keys = ON")
            known = {f"{name}.mp4" for (name,) in self._database.execute("SELECT id FROM jobs")}
            for path in self._videos.glob("video_*"):
                if path.name not in known:  # half written, or half deleted
                    path.unlink()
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
        """With the number of times that each has started."""
        with self._transaction() as database:
            rows = database.execute("SELECT job, starts FROM jobs WHERE expires_at IS NULL ORDER BY id")
            return [(json.loads(job), starts) for job, starts in rows]

    def request(self, job_id: str) -> dict[str, Any]:
        with self._transaction() as database:
            [fields] = database.execute("SELECT request FROM jobs WHERE id = ?", (job_id,)).fetchone()
            pictures = [
                data
                for (data,) in database.execute("SELECT data FROM pictures WHERE job = ? ORDER BY rowid", (job_id,))
            ]
        return json.loads(fields) | ({"image": pictures} if pictures else {})

    def get(self, job_id: str) -> Job | None:
        with self._transaction() as database:
            row = database.execute("SELECT job FROM jobs WHERE id = ?", (job_id,)).fetchone()
        return row and json.loads(row[0])

    def page(self, after: str | None, count: int, ascending: bool) -> list[Job]:
        """Ids rise with time, so a cursor still works once its job is deleted."""
        order = "id > ? ORDER BY id" if ascending else "id < ? ORDER BY id DESC"
        with self._transaction() as database:
            rows = database.execute(
                f"SELECT job FROM jobs WHERE {order} LIMIT ?", (after or ("" if ascending else "~"), count)
            )
            return [json.loads(job) for (job,) in rows]

    def expired(self, now: float) -> list[str]:
        with self._transaction() as database:
            return [name for (name,) in database.execute("SELECT id FROM jobs WHERE expires_at <= ?", (now,))]

    def delete(self, job_id: str) -> None:
        self.video(job_id).unlink(missing_ok=True)  # first, as a full disk has no room for the journal
        with self._transaction() as database:
            database.execute("DELETE FROM jobs WHERE id = ?", (job_id,))

    def video(self, job_id: str) -> Path:
        return self._videos / f"{job_id}.mp4"

    def save_video(self, job_id: str, output: Output) -> None:
        draft = self.video(job_id).with_suffix(".draft")
        try:
            output.save_video(draft)
            with draft.open("rb") as file:
                os.fsync(file.fileno())
            draft.replace(self.video(job_id))
        except OSError as error:
            raise StorageError(f"the video could not be written: {error.strerror}") from None
        finally:
            draft.unlink(missing_ok=True)

    def close(self) -> None:
        with self._turn:
            self._database.close()
        self._claim.close()
