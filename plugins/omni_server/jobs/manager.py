"""Runs video jobs, from their acceptance to their expiry."""

import asyncio
import secrets
import time
from asyncio import to_thread
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager, aclosing, nullcontext, suppress
from functools import partial
from pathlib import Path

from omni_core import (
    AsyncOmni,
    DeviceLostError,
    EngineDeadError,
    GenerationError,
    Progress,
    QueueFullError,
    Result,
    VideoRequest,
)
from omni_server.api_keys import Client
from omni_server.errors import DamagedVideoJobError, NotFoundError, StorageError, attributing_to_fields
from omni_server.jobs.queue import MAX_OUTAGES, MAX_STARTS, OpenVideoJob, next_to_start
from omni_server.jobs.records import StoredVideoRequest, VideoJob, new_video_job, request_to_store
from omni_server.jobs.store import VideoJobStore
from omni_server.local_paths import public_name

_POLL_SECONDS = 0.2  # for a worker to come back, or an engine's queue to empty
_RETRY_SECONDS = 1  # after a job could not start
_MAX_SWEEP_SECONDS = 5  # between two looks for expired jobs


class VideoJobManager:
    """Accepts video jobs, gives them to their engines in order, and writes down how they end.

    Every job is in the store. Those that have not ended, or whose end could not be written yet, are also in memory.
    """

    def __init__(
        self,
        models: Mapping[str, AsyncOmni],
        store: VideoJobStore,
        seconds_to_keep: float,
        aliases: Mapping[str, str] | None = None,
    ) -> None:
        """A job of schema 1 may name its model by a path. `aliases` gives the served name for each such path."""
        self._aliases = aliases or {}
        self._models = {
            name: omni for name, omni in models.items() if issubclass(omni.engine.request_type, VideoRequest)
        }
        self._store = store
        self._seconds_to_keep = seconds_to_keep
        self._open: dict[str, OpenVideoJob] = {}  # by id
        self._num_being_validated: Counter[str] = Counter()  # by model
        self._last_timestamp = 0
        self._is_stopping = False
        self._background_tasks: list[asyncio.Task[None]] = []
        self._decoding_lock = asyncio.Lock()
        self._starting_locks = {name: asyncio.Lock() for name in self._models}

    # Starting and stopping with the server

    async def start(self) -> None:
        """Take up the jobs that an earlier run of the server left unfinished."""
        for record, starts in await to_thread(self._store.unfinished):
            name = self._aliases.get(record.model, record.model)
            job = OpenVideoJob(record.model_copy(update={"model": name}), starts=starts)
            self._open[record.id] = job
            await self._resume(job)
        self._background_tasks = [asyncio.create_task(self._poll()), asyncio.create_task(self._sweep())]

    async def _resume(self, job: OpenVideoJob) -> None:
        """Queue an unfinished job again, or end it if it cannot run."""
        record = job.record
        if record.status == "failed":  # its row is damaged
            await self._end(job, record)
            return
        try:
            if record.model not in self._models:
                raise NotFoundError(f"the server was started again without the model {record.model}")
            if job.starts >= MAX_STARTS:
                raise GenerationError(f"the server went down {job.starts} times while this job ran")
            request = await to_thread(self._store.request, record.id)
        except (NotFoundError, GenerationError, DamagedVideoJobError, StorageError) as error:
            await self._end(job, record.failed(error))
        else:
            job.priority = request.priority
            job.is_waiting = True

    async def stop(self, out_of_time: asyncio.Event) -> None:
        """Let the jobs in progress finish, until the event is set. The others stay queued for the next start."""
        self._is_stopping = True
        for task in self._background_tasks:
            task.cancel()
        while True:
            under_way = {job.task: job for job in self._open.values() if job.task}
            if not under_way:
                return
            for task, job in under_way.items():
                must_end = out_of_time.is_set() or self._current_record(job).status == "queued"
                if must_end and not task.cancelling():
                    task.cancel()
            await asyncio.wait(under_way, timeout=_POLL_SECONDS)

    # What the routes ask for

    async def submit(self, client: Client, model: str, fields: Mapping[str, object]) -> VideoJob:
        """Validate a job and write it down. From then on it survives a restart."""
        self._models[model].engine.check_room(on_their_way=self._count_on_their_way(model))
        turn: AbstractAsyncContextManager[None] = nullcontext()
        if "image" in fields or "control_image" in fields:  # decoded, they can be a thousand times their files' size
            turn = self._decoding_lock
        self._num_being_validated[model] += 1
        try:
            async with turn:
                record, request, pictures = await to_thread(self._validate, self._new_id(), client, model, fields)
        finally:
            self._num_being_validated[model] -= 1

        job = OpenVideoJob(record, priority=request.priority)
        self._open[record.id] = job
        try:
            await to_thread(self._store.add, record, request, pictures)
        except StorageError:
            del self._open[record.id]
            raise
        job.is_waiting = True
        self._dispatch()
        return record

    async def get(self, client: Client, job_id: str) -> VideoJob:
        """Return one of a client's jobs as it is now, or raise `NotFoundError`."""
        record: VideoJob | None
        if job_id in self._open:
            record = self._current_record(self._open[job_id])
        else:
            record = await to_thread(self._store.get, job_id)
        if record is None or record.owner not in client.job_owners:
            raise NotFoundError(f"no video job {job_id!r:.60}; it may have been deleted, or have expired")
        return self._with_public_name(record)

    async def page(self, client: Client, after: str | None, count: int, ascending: bool) -> list[VideoJob]:
        """Return up to `count` of a client's jobs that follow the id `after`, as they are now."""
        records = await to_thread(self._store.page, after, count, ascending, client.job_owners)
        for index, record in enumerate(records):
            if record.id in self._open:
                records[index] = self._current_record(self._open[record.id])
        return [self._with_public_name(record) for record in records]

    async def delete(self, client: Client, job_id: str) -> None:
        """Cancel one of a client's jobs if it has not ended, and remove it with its video."""
        await self.get(client, job_id)
        job = self._open.get(job_id)
        if job:
            while job.task:
                if not job.task.cancelling():
                    job.task.cancel()
                await asyncio.wait([job.task])
            job.is_waiting = False
        try:
            await to_thread(self._store.delete, job_id)
        except StorageError as error:
            if job and not job.record.has_ended:  # nothing runs it any more
                job.record = job.record.failed(error).ended(self._seconds_to_keep)
            raise
        self._open.pop(job_id, None)

    def video_path(self, job_id: str) -> Path:
        return self._store.video_path(job_id)

    def count_waiting(self, model: str) -> int:
        """How many of a model's jobs wait for a slot in its engine."""
        return sum(1 for job in self._open.values() if job.is_waiting and job.record.model == model)

    def _count_on_their_way(self, model: str) -> int:
        """How many jobs will go to a model's engine before one that arrives now. They count against its queue limit."""
        count = self._num_being_validated[model]
        for job in self._open.values():
            if job.record.model == model and not job.is_start_counted and not job.record.has_ended:
                count += 1
        return count

    def _new_id(self) -> str:
        """Make an id that sorts after all earlier ones, and cannot be guessed."""
        self._last_timestamp = max(self._last_timestamp + 1, time.time_ns())
        return f"video_{self._last_timestamp:016x}{secrets.token_hex(8)}"

    def _validate(
        self, job_id: str, client: Client, model: str, fields: Mapping[str, object]
    ) -> tuple[VideoJob, StoredVideoRequest, list[bytes]]:
        """Have the engine accept a request without queueing it. Returns the job, and the request in its stored form."""
        with attributing_to_fields({*VideoRequest.model_fields, *fields}):
            [filled_in] = self._models[model].engine.validate([fields])
            request, pictures = request_to_store(fields, filled_in.seed)
        return new_video_job(job_id, client.id, model, filled_in), request, pictures

    def _with_public_name(self, record: VideoJob) -> VideoJob:
        """A copy of the record that names its model without a local path."""
        name = self._aliases.get(record.model, record.model)
        if name and name not in self._models:
            name = public_name(name)
        return record.model_copy(update={"model": name})

    def _current_record(self, job: OpenVideoJob) -> VideoJob:
        """The job as a client sees it. One whose worker is lost will start over, so it reads as queued meanwhile."""
        if job.has_slot and not self._models[job.record.model].engine.status().replicas_ready:
            return job.record.queued()
        return job.record

    # Running the jobs

    async def _poll(self) -> None:
        while True:
            self._dispatch()
            await asyncio.sleep(_POLL_SECONDS)

    def _dispatch(self) -> None:
        """Start a task for each job whose turn has come."""
        if self._is_stopping:
            return
        for job in next_to_start(self._open.values(), self._models):
            job.is_waiting = False
            job.has_slot = True
            job.task = asyncio.create_task(self._run(job))
            job.task.add_done_callback(partial(self._after_run, job))

    def _after_run(self, job: OpenVideoJob, task: asyncio.Task[None]) -> None:
        job.task = None
        job.has_slot = False
        job.is_start_counted = False
        job.is_waiting = not task.cancelled() and not job.record.has_ended
        self._dispatch()

    async def _run(self, job: OpenVideoJob) -> None:
        """Give a job one try. The disk counts only tries that a crash cut off, so any other try is taken back."""
        try:
            await self._try(job)
        finally:
            if job.is_start_counted and not job.record.has_ended:
                job.record = job.record.queued()
                with suppress(StorageError):
                    await _write_uninterrupted(partial(self._count_start, job, is_counted=False))
        if not job.record.has_ended:
            await asyncio.sleep(_RETRY_SECONDS)

    async def _try(self, job: OpenVideoJob) -> None:
        """Make the video and end the job. If the job cannot run now for no fault of its own, leave it as it is."""
        try:
            result = await self._generate(job)
            job.has_slot = False
            self._dispatch()  # the next job runs while this one's video is encoded
            await _write_uninterrupted(partial(self._store.save_video, job.record.id, result.outputs[0]))
        except QueueFullError:  # other routes filled the queue, but this job was accepted
            return
        except EngineDeadError as error:
            job.outages += 1
            if job.outages >= MAX_OUTAGES:
                cause = DeviceLostError(f"the workers went down {job.outages} times while this job ran: {error}")
                await self._end(job, job.record.failed(cause))
        except Exception as error:
            if job.is_start_counted:  # otherwise the disk refused the count, and the job waits
                await self._end(job, job.record.failed(error))
        else:
            await self._end(job, job.record.completed(result.generator_device, result.warnings, result.digest))

    async def _generate(self, job: OpenVideoJob) -> Result:
        model = job.record.model
        # Tasks get this lock in the order of dispatch, as long as it is the first thing that they wait for. Each holds
        # it until its first step, so jobs start in that order however the disk's threads are scheduled.
        async with self._starting_locks[model]:
            await _write_uninterrupted(partial(self._count_start, job, is_counted=True))
            fields = await to_thread(self._store.request_fields, job.record.id)
            events = self._models[model].stream(fields)
            event = await anext(events)
        async with aclosing(events):
            job.record = job.record.in_progress(0)
            while isinstance(event, Progress):
                job.record = job.record.in_progress(min(100 * event.done // event.total, 99))
                event = await anext(events)
        return event

    def _count_start(self, job: OpenVideoJob, is_counted: bool) -> None:
        """Add the try under way to the job's starts on disk, or take it back."""
        self._store.add_to_starts(job.record.id, 1 if is_counted else -1)
        job.is_start_counted = is_counted  # on the writing thread, so that a cancel cannot come between the two

    async def _end(self, job: OpenVideoJob, outcome: VideoJob) -> None:
        """Write a job's outcome. If that fails, the job stays in memory, and `_sweep` tries again."""
        record = outcome.ended(self._seconds_to_keep)
        job.has_slot = False
        try:
            with suppress(StorageError):
                await _write_uninterrupted(partial(self._store.finish, record))
                self._open.pop(record.id, None)
        finally:
            job.record = record

    async def _sweep(self) -> None:
        """Again and again, delete the jobs that have expired, and write the ends that could not be written before."""
        while True:
            expired: list[str] = []
            with suppress(StorageError):
                expired = await to_thread(self._store.expired, time.time())
            for job_id in expired:
                with suppress(StorageError):
                    await to_thread(self._store.delete, job_id)

            unwritten = [job.record for job in self._open.values() if job.record.has_ended]
            for record in unwritten:
                with suppress(StorageError):
                    await to_thread(self._store.finish, record)
                    self._open.pop(record.id, None)
            await asyncio.sleep(min(self._seconds_to_keep / 2, _MAX_SWEEP_SECONDS))


async def _write_uninterrupted(write: Callable[[], None]) -> None:
    """Run a write on a thread. A cancel waits for it, so that a delete cannot be overtaken by the write."""
    writing = asyncio.ensure_future(to_thread(write))
    try:
        await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])
