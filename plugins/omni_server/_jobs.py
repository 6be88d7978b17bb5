"""Runs video jobs. Those that have not ended, or whose end could not be written yet, are also held in memory."""

import asyncio
import secrets
import time
from asyncio import to_thread
from contextlib import suppress
from typing import Any

from omni_core import GenerationError, Progress, QueueFullError, Result, VideoRequest
from omni_server._errors import NotFoundError, StorageError, answer_to, message_of
from omni_server._service import Service
from omni_server._store import Job, Store

ID_PATTERN = r"^video_[0-9a-f]{32}$"
_MOST_STARTS = 3  # a job may be what brings the server down
_RETRY_SECONDS = 0.2


class Jobs:
    def __init__(self, service: Service, store: Store) -> None:
        self._service, self.store = service, store
        self._live: dict[str, Job] = {}
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._last_stamp = 0
        self._admitting = {name: asyncio.Lock() for name in service.models}  # so that jobs start in order

    async def start(self) -> None:
        for job, starts in await to_thread(self.store.unfinished):
            self._live[job["id"]] = job
            self._launch(job, starts)
        self._sweeper = asyncio.create_task(self._sweep())

    async def stop(self) -> None:
        """Let those under way finish, if there is time. The others stay queued for the next start."""
        self._sweeper.cancel()
        for name in self._with_status("queued"):
            self._tasks[name].cancel()
        ending: asyncio.Future[Any] = asyncio.gather(*self._tasks.values(), return_exceptions=True)
        late = asyncio.ensure_future(self._service.out_of_time.wait())
        await asyncio.wait([ending, late], return_when=asyncio.FIRST_COMPLETED)
        for name in self._with_status("in_progress"):
            with suppress(StorageError):
                self.store.count_start(name, -1)  # it was not the job's fault
        late.cancel()
        ending.cancel()
        await asyncio.wait([ending])

    async def submit(self, model: str, fields: dict[str, Any]) -> Job:
        engine = self._service.models[model].engine
        self._check_room(model)
        [request] = await to_thread(engine.validate, [fields])
        self._check_room(model)
        self._last_stamp = max(self._last_stamp + 1, time.time_ns())
        job = _new_job(f"video_{self._last_stamp:016x}{secrets.token_hex(8)}", model, request)
        asked = VideoRequest(**fields).model_dump(mode="json", exclude={"image"}, exclude_none=True)
        self._live[job["id"]] = job
        try:
            await to_thread(self.store.add, job, asked | {"seed": request.seed}, fields.get("image", []))
        except StorageError:
            del self._live[job["id"]]
            raise
        self._launch(job, 0)
        return dict(job)

    async def get(self, job_id: str) -> Job:
        if job := self._live.get(job_id) or await to_thread(self.store.get, job_id):
            return job
        raise NotFoundError(f"no video job {job_id!r:.60}; it may have been deleted, or have expired")

    async def page(self, after: str | None, count: int, ascending: bool) -> list[Job]:
        return [self._live.get(job["id"], job) for job in await to_thread(self.store.page, after, count, ascending)]

    async def delete(self, job_id: str) -> None:
        await self.get(job_id)
        if task := self._tasks.get(job_id):
            task.cancel()
            await asyncio.wait([task])
        try:
            await to_thread(self.store.delete, job_id)
        except StorageError as error:
            if (job := self._live.get(job_id)) and not job["expires_at"]:  # nothing runs it any more
                job.update(self._ended(_failure(error)))
            raise
        self._live.pop(job_id, None)

    def _with_status(self, status: str) -> list[str]:
        return [name for name, job in self._live.items() if job["status"] == status and name in self._tasks]

    def _check_room(self, model: str) -> None:
        limit = self._service.models[model].engine.settings.max_waiting_queue_length
        if limit and sum((job["model"], job["status"]) == (model, "queued") for job in self._live.values()) >= limit:
            raise QueueFullError(f"the queue is full (max_waiting_queue_length={limit}); try again later")

    def _launch(self, job: Job, starts: int) -> None:
        task = self._tasks[job["id"]] = asyncio.create_task(self._run(job, starts))
        task.add_done_callback(lambda _: self._tasks.pop(job["id"]))

    async def _run(self, job: Job, starts: int) -> None:
        try:
            if job["model"] not in self._service.serving(VideoRequest):
                raise NotFoundError(f"the server was started again without the model {job['model']}")
            if starts >= _MOST_STARTS:
                raise GenerationError(f"the server went down {starts} times while this job ran")
            result = await self._generate(job)
            await _to_the_end(self.store.save_video, job["id"], result.outputs[0])
            ending = {"status": "completed", "progress": 100, "generator_device": result.generator_device}
            ending["warnings"] = result.warnings
        except Exception as error:
            ending = _failure(error)
        ended = job | self._ended(ending)
        try:
            await _to_the_end(self.store.finish, ended)
            del self._live[job["id"]]
        except StorageError:
            job.update(ended)

    def _ended(self, ending: Job) -> Job:
        now = time.time()
        return ending | {"completed_at": int(now), "expires_at": int(now + self._service.settings.video_expiry) + 1}

    async def _generate(self, job: Job) -> Result:
        omni = self._service.models[job["model"]]
        while True:
            try:
                async with self._admitting[job["model"]]:
                    events = omni.stream(await to_thread(self.store.request, job["id"]))
                    event = await anext(events)
                break
            except QueueFullError:  # other routes filled it, but this job was accepted
                await asyncio.sleep(_RETRY_SECONDS)
        try:
            job["status"] = "in_progress"
            with suppress(StorageError):
                await to_thread(self.store.count_start, job["id"])
            while isinstance(event, Progress):
                job["progress"] = min(100 * event.done // event.total, 99)
                event = await anext(events)
            return event
        finally:
            await events.aclose()

    async def _sweep(self) -> None:
        while True:
            with suppress(StorageError, OSError):
                for name in await to_thread(self.store.expired, time.time()):
                    await to_thread(self.store.delete, name)
                for job in [job for job in self._live.values() if job["expires_at"]]:
                    await to_thread(self.store.finish, job)
                    self._live.pop(job["id"], None)
            await asyncio.sleep(min(self._service.settings.video_expiry / 2, 5))


async def _to_the_end(write: Any, *arguments: Any) -> None:
    """A cancel waits for it, so that a delete cannot be overtaken by the write."""
    writing = asyncio.ensure_future(to_thread(write, *arguments))
    try:
        await asyncio.shield(writing)
    finally:
        await asyncio.wait([writing])


def _failure(error: Exception) -> Job:
    return {"status": "failed", "error": {"code": answer_to(error).code, "message": message_of(error)}}


def _new_job(job_id: str, model: str, request: Any) -> Job:
    return {
        "id": job_id,
        "object": "video",
        "model": model,
        "status": "queued",
        "progress": 0,
        "created_at": int(time.time()),
        "completed_at": None,
        "expires_at": None,
        "prompt": request.prompt,
        "seconds": f"{request.num_frames / request.fps:.4g}",
        "size": f"{request.width}x{request.height}",
        "num_frames": request.num_frames,
        "fps": request.fps,
        "seed": request.seed,
        "generator_device": request.generator_device,
        "remixed_from_video_id": None,
        "error": None,
    }
