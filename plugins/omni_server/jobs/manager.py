"""Runs video jobs. Those that have not ended, or whose end could not be written yet, are also held in memory."""

import asyncio
import secrets
import time
from asyncio import to_thread
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from functools import partial
from typing import Any

from omni_core import (
    DeviceLostError,
    EngineDeadError,
    GenerationError,
    Progress,
    QueueFullError,
    Result,
    VideoRequest,
)
from omni_server.errors import DamagedJobError, NotFoundError, StorageError
from omni_server.jobs.queue import MOST_OUTAGES, MOST_STARTS, OpenJob, next_to_start
from omni_server.jobs.records import Job, failure, new_job
from omni_server.jobs.store import Store
from omni_server.service import Service

_POLL_SECONDS = 0.2  # for a worker to come back, or an engine's queue to empty
_RETRY_SECONDS = 1  # after a job could not start


class Jobs:
    def __init__(self, service: Service, store: Store) -> None:
        self._service = service
        self.store = store
        self._open: dict[str, OpenJob] = {}
        self._last_stamp = 0
        self._is_stopping = False
        self._chores: list[asyncio.Task[None]] = []
        self._decoding = asyncio.Lock()
        self._admitting = {name: asyncio.Lock() for name in service.models}  # so that jobs start in order
        service.metrics.waiting_jobs = self._count_waiting

    async def start(self) -> None:
        """Take up the jobs that an earlier run of the server left unfinished."""
        for job, starts in await to_thread(self.store.unfinished):
            self._open[job["id"]] = OpenJob(job, starts)
            await self._resume(self._open[job["id"]])
        self._chores = [asyncio.create_task(self._poll()), asyncio.create_task(self._sweep())]

    async def _resume(self, entry: OpenJob) -> None:
        job = entry.job
        if job["status"] == "failed":  # its row is damaged
            await self._end(entry, {})
            return
        try:
            if job["model"] not in self._service.serving(VideoRequest):
                raise NotFoundError(f"the server was started again without the model {job['model']}")
            if entry.starts >= MOST_STARTS:
                raise GenerationError(f"the server went down {entry.starts} times while this job ran")
            entry.priority = await to_thread(self.store.priority, job["id"])
        except (NotFoundError, GenerationError, DamagedJobError, StorageError) as error:
            await self._end(entry, failure(error))
        else:
            entry.is_waiting = True

    async def stop(self) -> None:
        """Let the jobs in progress finish, if there is time. The others stay queued for the next start."""
        self._is_stopping = True
        for chore in self._chores:
            chore.cancel()
        late = asyncio.create_task(self._service.out_of_time.wait())
        while True:
            under_way = {entry.task: entry for entry in self._open.values() if entry.task}
            if not under_way:
                break
            for task, entry in under_way.items():
                if not task.cancelling() and (late.done() or self._shown(entry)["status"] == "queued"):
                    task.cancel()
            await asyncio.wait(under_way, timeout=_POLL_SECONDS)
        late.cancel()

    async def submit(self, model: str, fields: dict[str, Any]) -> Job:
        """Validate a job and write it down. From then on it survives a restart."""
        pictures = [*fields.get("image", []), *fields.get("control_image", [])]
        turn: AbstractAsyncContextManager[None] = nullcontext()
        if pictures:  # decoded, they can be a thousand times the size of their files
            turn = self._decoding
        async with turn:
            self._check_room(model)
            job, stored = await to_thread(self._validate, self._new_id(), model, fields)
        self._check_room(model)

        entry = self._open[job["id"]] = OpenJob(job, priority=stored["priority"])
        try:
            await to_thread(self.store.add, job, stored, pictures)
        except StorageError:
            del self._open[job["id"]]
            raise
        entry.is_waiting = True
        self._dispatch()
        return dict(job)

    def _new_id(self) -> str:
        self._last_stamp = max(self._last_stamp + 1, time.time_ns())
        return f"video_{self._last_stamp:016x}{secrets.token_hex(8)}"

    def _validate(self, job_id: str, model: str, fields: dict[str, Any]) -> tuple[Job, dict[str, Any]]:
        """The job, and its request as it is stored."""
        [request] = self._service.models[model].engine.validate([fields])
        stored = VideoRequest(**fields).model_dump(mode="json", exclude={"image", "control_image"}, exclude_none=True)
        stored["seed"] = request.seed
        if "control_image" in fields:
            stored["control_image"] = len(fields["control_image"])
        return new_job(job_id, model, request), stored

    async def get(self, job_id: str) -> Job:
        if job_id in self._open:
            return self._shown(self._open[job_id])
        job = await to_thread(self.store.get, job_id)
        if job is None:
            raise NotFoundError(f"no video job {job_id!r:.60}; it may have been deleted, or have expired")
        return job

    async def page(self, after: str | None, count: int, ascending: bool) -> list[Job]:
        jobs = await to_thread(self.store.page, after, count, ascending)
        for index, job in enumerate(jobs):
            if job["id"] in self._open:
                jobs[index] = self._shown(self._open[job["id"]])
        return jobs

    async def delete(self, job_id: str) -> None:
        """Cancel a job if it has not ended, and remove it with its video."""
        await self.get(job_id)
        entry = self._open.get(job_id)
        if entry:
            while entry.task:
                if not entry.task.cancelling():
                    entry.task.cancel()
                await asyncio.wait([entry.task])
            entry.is_waiting = False
        try:
            await to_thread(self.store.delete, job_id)
        except StorageError as error:
            if entry and not entry.job["expires_at"]:  # nothing runs it any more
                entry.job.update(self._ended(failure(error)))
            raise
        self._open.pop(job_id, None)

    def _shown(self, entry: OpenJob) -> Job:
        """A job whose worker is lost will start over, so it reads as queued until a worker is back."""
        job = entry.job
        if entry.in_engine and not self._service.models[job["model"]].engine.status().replicas_ready:
            return job | {"status": "queued", "progress": 0}
        return job

    def _count_waiting(self, model: str) -> int:
        return sum(entry.is_waiting and entry.job["model"] == model for entry in self._open.values())

    def _check_room(self, model: str) -> None:
        limit = self._service.models[model].engine.settings.max_waiting_queue_length
        queued = sum((entry.job["model"], entry.job["status"]) == (model, "queued") for entry in self._open.values())
        if limit and queued >= limit:
            raise QueueFullError(f"the queue is full (max_waiting_queue_length={limit}); try again later")

    async def _poll(self) -> None:
        while True:
            self._dispatch()
            await asyncio.sleep(_POLL_SECONDS)

    def _dispatch(self) -> None:
        if self._is_stopping:
            return
        for entry in next_to_start(self._open.values(), self._service.models):
            entry.is_waiting = False
            entry.in_engine = True
            entry.task = asyncio.create_task(self._run(entry))
            entry.task.add_done_callback(partial(self._after_run, entry))

    def _after_run(self, entry: OpenJob, task: asyncio.Task[None]) -> None:
        entry.task = None
        entry.in_engine = False
        entry.is_waiting = not task.cancelled() and not entry.job["expires_at"]
        self._dispatch()

    async def _run(self, entry: OpenJob) -> None:
        """Give a job one try. Unless the job ends, its start is taken back, as the server has not gone down."""
        is_counted = False

        def count_start(change: int) -> None:
            nonlocal is_counted
            self.store.count_start(entry.job["id"], change)
            is_counted = change > 0

        try:
            with suppress(StorageError):  # a job that cannot be counted waits
                await _to_the_end(count_start, 1)
            if is_counted:
                await self._try(entry)
        finally:
            if is_counted and not entry.job["expires_at"]:
                entry.job.update(status="queued", progress=0)
                with suppress(StorageError):
                    await _to_the_end(count_start, -1)
        if not entry.job["expires_at"]:
            await asyncio.sleep(_RETRY_SECONDS)

    async def _try(self, entry: OpenJob) -> None:
        """Make the video and end the job, unless the engine cannot serve now."""
        try:
            result = await self._generate(entry.job)
            entry.in_engine = False
            self._dispatch()  # the next job runs while this one's video is encoded
            await _to_the_end(self.store.save_video, entry.job["id"], result.outputs[0])
        except QueueFullError:  # other routes filled it, but this job was accepted
            return
        except EngineDeadError as error:
            entry.outages += 1
            if entry.outages >= MOST_OUTAGES:
                cause = DeviceLostError(f"the workers went down {entry.outages} times while this job ran: {error}")
                await self._end(entry, failure(cause))
        except Exception as error:
            await self._end(entry, failure(error))
        else:
            ending = {"status": "completed", "progress": 100, "generator_device": result.generator_device}
            await self._end(entry, ending | {"warnings": result.warnings})

    async def _generate(self, job: Job) -> Result:
        async with self._admitting[job["model"]]:
            fields = await to_thread(self.store.request, job["id"])
            events = self._service.models[job["model"]].stream(fields)
            event = await anext(events)
        async with aclosing(events):
            job["status"] = "in_progress"
            while isinstance(event, Progress):
                job["progress"] = min(100 * event.done // event.total, 99)
                event = await anext(events)
        return event

    async def _end(self, entry: OpenJob, ending: Job) -> None:
        """If the end cannot be written, the job stays in memory, and the sweeper tries again."""
        ended = entry.job | self._ended(ending)
        entry.in_engine = False
        try:
            with suppress(StorageError):
                await _to_the_end(self.store.finish, ended)
                self._open.pop(ended["id"], None)
        finally:
            entry.job = ended

    def _ended(self, ending: Job) -> Job:
        now = time.time()
        return ending | {"completed_at": int(now), "expires_at": int(now + self._service.settings.video_expiry) + 1}

    async def _sweep(self) -> None:
        """Delete the jobs that have expired, and write the ends that could not be written before."""
        while True:
            expired: list[str] = []
            with suppress(StorageError):
                expired = await to_thread(self.store.expired, time.time())
            for job_id in expired:
                with suppress(StorageError):
                    await to_thread(self.store.delete, job_id)
            for job in [entry.job for entry in self._open.values() if entry.job["expires_at"]]:
                with suppress(StorageError):
                    await to_thread(self.store.finish, job)
                    self._open.pop(job["id"], None)
            await asyncio.sleep(min(self._service.settings.video_expiry / 2, 5))


async def _to_the_end(write: Callable[..., None], *arguments: Any) -> None:
    """Run a write on a thread. A cancel waits for it, so that a delete cannot be overtaken by the write."""
    writing = asyncio.ensure_future(to_thread(write, *arguments))
    try:
        await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])
