"""A video job and its request as the database holds them, and how to read a row that may be damaged."""

import time
from collections.abc import Callable, Mapping
from typing import Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from omni_core import InvalidRequestError, VideoRequest
from omni_core.sdk import list_problems
from omni_server.api_keys import NO_KEY
from omni_server.errors import DamagedVideoJobError, error_info, message_of

ID_PATTERN = r"^video_[0-9a-f]{32}$"  # the first 16 digits are the job's time, in nanoseconds
JsonObject = dict[str, object]


class VideoJobFailure(BaseModel):
    """Why a video job failed."""

    code: str
    message: str


class VideoJob(BaseModel):
    """A video job, as the API shows it. The defaults stand in for what a damaged row no longer says."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    id: str
    object: Literal["video"] = "video"
    model: str
    status: Literal["queued", "in_progress", "completed", "failed"]
    progress: int = 0  # in percent
    created_at: int
    completed_at: int | None = None
    expires_at: int | None = None  # set when the job ends
    prompt: str | None = None
    seconds: str | None = None
    size: str | None = None
    num_frames: int | None = None
    fps: float | None = None
    seed: int | None = None
    generator_device: str | None = None
    remixed_from_video_id: None = None  # OpenAI's clients expect the field
    error: VideoJobFailure | None = None
    warnings: list[str] | None = None  # set when the job has completed
    digest: str | None = None  # of the frames of a bit-exact video, before they are encoded
    owner: str = Field(NO_KEY, exclude=True)  # the id of the client that made it, which has a column of its own

    @property
    def has_ended(self) -> bool:
        return self.expires_at is not None

    def as_json(self) -> JsonObject:
        return self.model_dump(exclude={name for name in ("warnings", "digest") if getattr(self, name) is None})

    def with_messages(self, change: Callable[[str], str]) -> Self:
        """A copy whose warnings and error have gone through a function."""
        warnings = self.warnings and [change(warning) for warning in self.warnings]
        error = self.error and VideoJobFailure(code=self.error.code, message=change(self.error.message))
        return self.model_copy(update={"warnings": warnings, "error": error})

    def queued(self) -> Self:
        """A copy that waits to start from the beginning."""
        return self.model_copy(update={"status": "queued", "progress": 0})

    def in_progress(self, progress: int) -> Self:
        return self.model_copy(update={"status": "in_progress", "progress": progress})

    def completed(self, generator_device: str | None, warnings: list[str], digest: str | None = None) -> Self:
        changes = {"status": "completed", "progress": 100, "generator_device": generator_device, "warnings": warnings}
        return self.model_copy(update={**changes, "digest": digest})

    def failed(self, error: Exception) -> Self:
        failure = VideoJobFailure(code=error_info(error).code, message=message_of(error))
        return self.model_copy(update={"status": "failed", "error": failure})

    def ended(self, seconds_to_keep: float) -> Self:
        """A copy that has ended now, and expires after this time."""
        now = time.time()
        return self.model_copy(update={"completed_at": int(now), "expires_at": int(now + seconds_to_keep) + 1})


class StoredVideoRequest(BaseModel):
    """A video job's request. Its other fields are those of a `VideoRequest`. Its pictures are stored apart."""

    model_config = ConfigDict(extra="allow")

    seed: int
    priority: int = 0
    image: None = None  # the core would take a text for a path
    control_image: int = Field(0, ge=0)  # how many of the job's pictures are control images; those come last

    def as_json(self) -> JsonObject:
        return self.model_dump(exclude_unset=True)

    def with_pictures(self, pictures: list[bytes]) -> JsonObject:
        """The fields of the `VideoRequest`. Raises `DamagedVideoJobError` if pictures are missing."""
        fields = self.model_dump(exclude_unset=True, exclude={"control_image"})
        num_images = len(pictures) - self.control_image
        if num_images < 0:
            raise DamagedVideoJobError("the job's stored request is damaged: its control images are missing")
        if num_images:
            fields["image"] = pictures[:num_images]
        if self.control_image:
            fields["control_image"] = pictures[num_images:]
        return fields


def new_video_job(job_id: str, owner: str, model: str, request: VideoRequest) -> VideoJob:
    """Make the job for a request whose defaults and seed have been filled in."""
    seconds = None
    if request.num_frames and request.fps:
        seconds = f"{request.num_frames / request.fps:.4g}"
    return VideoJob(
        id=job_id,
        owner=owner,
        model=model,
        status="queued",
        created_at=int(time.time()),
        prompt=request.prompt,
        seconds=seconds,
        size=f"{request.width}x{request.height}",
        num_frames=request.num_frames,
        fps=request.fps,
        seed=request.seed,
        generator_device=request.generator_device,
    )


def request_to_store(fields: Mapping[str, object], seed: int | None) -> tuple[StoredVideoRequest, list[bytes]]:
    """Split a request, as the client gave it, into what is stored as JSON and its pictures. It keeps this seed."""
    request = VideoRequest(**fields)
    stored = request.model_dump(mode="json", exclude={"image", "control_image"}, exclude_none=True)
    stored["seed"] = seed
    pictures = list(request.image or [])
    if request.control_image:
        stored["control_image"] = len(request.control_image)
        pictures += request.control_image
    return StoredVideoRequest(**stored), pictures


def read_job(job_id: str, data: bytes, expires_at: float | None, owner: bytes) -> VideoJob:
    """Return the job that a row holds, or a failed job in its place if the row is damaged."""
    return _parse_job(job_id, data, expires_at).model_copy(update={"owner": owner.decode(errors="replace")})


def _parse_job(job_id: str, data: bytes, expires_at: float | None) -> VideoJob:
    try:
        job = VideoJob.model_validate_json(data)
    except ValidationError as error:
        return _damaged_job(job_id, list_problems(error))
    is_final = job.status in ("completed", "failed")
    if job.id != job_id:
        return _damaged_job(job_id, "it holds the id of another job")
    if is_final != (expires_at is not None):
        return _damaged_job(job_id, f"its expiry does not fit its status, {job.status}")
    if job.status == "failed" and job.error is None:
        return _damaged_job(job_id, "it has failed, and names no cause")
    return job


def _damaged_job(job_id: str, cause: str) -> VideoJob:
    nanoseconds = int(job_id.removeprefix("video_")[:16], 16)
    job = VideoJob(id=job_id, model="", status="failed", created_at=nanoseconds // 10**9)
    return job.failed(DamagedVideoJobError(f"the job's record is damaged: {cause}"))


def read_request(data: bytes) -> StoredVideoRequest:
    """Return the request that a row holds. Raises `DamagedVideoJobError` unless it makes a valid `VideoRequest`."""
    try:
        stored = StoredVideoRequest.model_validate_json(data)
        VideoRequest(**stored.model_dump(exclude={"control_image"}))
    except ValidationError as error:
        raise DamagedVideoJobError(f"the job's stored request is damaged: {list_problems(error)}") from None
    except InvalidRequestError as error:
        raise DamagedVideoJobError(f"the job's stored request is damaged: {error}") from None
    return stored
