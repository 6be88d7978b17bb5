"""A video job as the API shows it, and how to read one from a row that may be damaged."""

import time
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from omni_core import InvalidRequestError, VideoRequest
from omni_core.sdk import list_problems
from omni_server.errors import DamagedJobError, answer_to, message_of

ID_PATTERN = r"^video_[0-9a-f]{32}$"
Job = dict[str, Any]  # has the fields of `_JobShape`


class _Failure(BaseModel):
    code: str
    message: str


class _JobShape(BaseModel):
    """The defaults stand in for what a damaged row no longer says."""

    model_config = ConfigDict(allow_inf_nan=False)

    id: str
    object: Literal["video"] = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = 0
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None
    prompt: str | None = None
    seconds: str | None = None
    size: str | None = None
    num_frames: int | None = None
    fps: float | None = None
    seed: int | None = None
    generator_device: str | None = None
    remixed_from_video_id: None = None
    error: _Failure | None = None
    warnings: list[str] = []  # shown once the job has completed


class _StoredRequest(BaseModel):
    """Where a stored request differs from the core's. Its pictures have a table of their own."""

    model_config = ConfigDict(extra="allow")

    seed: int
    priority: int = 0
    image: None = None  # the core would take a text for a path
    control_image: int = Field(0, ge=0)  # how many there are


def new_job(job_id: str, model: str, request: Any) -> Job:
    """The job for a `VideoRequest` whose defaults and seed have been filled in."""
    job = _JobShape(
        id=job_id,
        model=model,
        status="queued",
        created_at=int(time.time()),
        prompt=request.prompt,
        seconds=f"{request.num_frames / request.fps:.4g}",
        size=f"{request.width}x{request.height}",
        num_frames=request.num_frames,
        fps=request.fps,
        seed=request.seed,
        generator_device=request.generator_device,
    )
    return job.model_dump(exclude={"warnings"})


def failure(error: Exception) -> Job:
    """The fields that mark a job as failed by this error."""
    return {"status": "failed", "error": {"code": answer_to(error).code, "message": message_of(error)}}


def read_job(job_id: str, data: bytes, expires_at: float | None) -> Job:
    """The job that a row holds, or a failed job in its place if the row is damaged."""
    try:
        job = _JobShape.model_validate_json(data)
    except ValidationError as error:
        return _damaged_job(job_id, list_problems(error))
    has_ended = job.status in ("completed", "failed")
    if job.id != job_id:
        return _damaged_job(job_id, "it holds the id of another job")
    if has_ended != (expires_at is not None):
        return _damaged_job(job_id, f"its expiry does not fit its status, {job.status}")
    if job.status == "failed" and job.error is None:
        return _damaged_job(job_id, "it has failed, and names no cause")
    if "warnings" in job.model_fields_set:
        return job.model_dump()
    return job.model_dump(exclude={"warnings"})


def _damaged_job(job_id: str, cause: str) -> Job:
    nanoseconds = int(job_id.removeprefix("video_")[:16], 16)  # an id begins with the time of its job
    job = _JobShape(id=job_id, model="", status="failed", created_at=nanoseconds // 10**9)
    error = DamagedJobError(f"the job's record is damaged: {cause}")
    return job.model_dump(exclude={"warnings"}) | failure(error)


def read_request(data: bytes) -> dict[str, Any]:
    """The fields of a stored request. Raises `DamagedJobError` unless they make a `VideoRequest`."""
    try:
        stored = _StoredRequest.model_validate_json(data)
        VideoRequest(**stored.model_dump(exclude={"control_image"}))
    except ValidationError as error:
        raise DamagedJobError(f"the job's stored request is damaged: {list_problems(error)}") from None
    except InvalidRequestError as error:
        raise DamagedJobError(f"the job's stored request is damaged: {error}") from None
    return stored.model_dump(exclude_unset=True)
