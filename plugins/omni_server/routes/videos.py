"""The routes of video models, under `/v1/videos`."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Annotated, Literal
from urllib.parse import quote

from fastapi import Query, Request as HttpRequest
from fastapi.responses import FileResponse, JSONResponse, Response

from omni_core import Output, VideoRequest
from omni_server.context import client_of, context_of, service_of, wait_for
from omni_server.errors import NotFoundError, StorageError, VideoJobFailedError, field_error
from omni_server.jobs.manager import VideoJobManager
from omni_server.jobs.records import ID_PATTERN, VideoJob
from omni_server.protocol.openapi import Body, UploadedFile
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.parsing.forms import MULTIPART
from omni_server.protocol.replies.headers import digest_header
from omni_server.protocol.requests.fields import INTEGER, Fields, validate_field
from omni_server.protocol.requests.visual import adapt_visual
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()
_BODY = Body(
    [VideoRequest],
    omit=["image", "n"],
    other_fields={"input_reference": UploadedFile, "control_image": UploadedFile},
    media_type=MULTIPART,
)
_POLL_HEADERS = {"openai-poll-after-ms": "250"}  # how often OpenAI's clients should ask about a job


@router.model_route("/v1/videos", _BODY)
async def create(request: HttpRequest) -> Response:
    """Accepts a video job, which then survives a restart of the server."""
    model, fields = await read_body(request, _parse_body, accepts_forms=True)
    job = await _jobs_of(request).submit(client_of(request), model, fields)
    return JSONResponse(job.as_json())


@router.model_route("/v1/videos/sync", _BODY, queues=[VideoRequest], response_class=Response)
async def create_and_wait(request: HttpRequest) -> Response:
    """Makes a video while the client waits, and answers with the MP4 itself."""
    model, fields = await read_body(request, _parse_body, accepts_forms=True)
    [result] = await wait_for(request, context_of(request).generate(model, [fields]))
    headers = {
        "X-Model": quote(model),
        "X-Inference-Time-S": f"{time.monotonic() - context_of(request).started:.3f}",
        "X-Seed": str(result.seed),
        "X-Generator-Device": result.generator_device,
        **digest_header([result.digest]),
    }
    mp4 = await asyncio.to_thread(_encode_mp4, result.outputs[0])
    return Response(mp4, media_type="video/mp4", headers=headers)


@router.get("/v1/videos")
async def list_jobs(
    request: HttpRequest,
    after: Annotated[str | None, Query(pattern=ID_PATTERN)] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """Lists the video jobs, a page at a time. `after` may name a job that has been deleted."""
    found = await _jobs_of(request).page(client_of(request), after, limit + 1, ascending=order == "asc")
    page = found[:limit]
    body = {
        "object": "list",
        "data": [job.with_messages(service_of(request).without_paths).as_json() for job in page],
        "first_id": page[0].id if page else None,
        "last_id": page[-1].id if page else None,
        "has_more": len(found) > limit,
    }
    return JSONResponse(body)


@router.get("/v1/videos/{video_id}")
async def retrieve(request: HttpRequest, video_id: str) -> Response:
    """Gives a job's status. Fetching a failed job returns 200, with the cause in `error`."""
    job = await _get_job(request, video_id)
    return JSONResponse(job.as_json(), headers=_POLL_HEADERS)


@router.delete("/v1/videos/{video_id}")
async def delete(request: HttpRequest, video_id: str) -> Response:
    """Deletes a job with its video, and cancels the job if it has not ended."""
    await _jobs_of(request).delete(client_of(request), video_id)
    return JSONResponse({"id": video_id, "object": "video.deleted", "deleted": True})


@router.get("/v1/videos/{video_id}/content", response_class=FileResponse)
async def content(request: HttpRequest, video_id: str, variant: Literal["video"] = "video") -> Response:
    """Gives the MP4 of a completed job."""
    job = await _get_job(request, video_id)
    if job.status == "failed" and job.error:
        raise VideoJobFailedError(f"the job failed: {job.error.message}")
    path = _jobs_of(request).video_path(job.id)
    if job.status != "completed" or not path.is_file():
        raise NotFoundError(f"the job is {job.status}, and has no video")
    return FileResponse(path, media_type="video/mp4", headers=digest_header([job.digest]))


def _jobs_of(request: HttpRequest) -> VideoJobManager:
    jobs = service_of(request).jobs
    if jobs is None:
        service_of(request).require_all_loaded()
        raise NotFoundError("this server has no video model")
    return jobs


async def _get_job(request: HttpRequest, video_id: str) -> VideoJob:
    """Return one of the client's jobs, and note its warnings for the response."""
    job = await _jobs_of(request).get(client_of(request), video_id)
    job = job.with_messages(service_of(request).without_paths)
    context_of(request).warn(job.warnings or [])
    return job


def _parse_body(service: Service, fields: Fields) -> tuple[str, Fields]:
    """Return the model that a body asks for, and the fields of its `VideoRequest`."""
    model = service.choose_model(fields.pop("model", None), VideoRequest)
    adapt_visual(fields)
    if validate_field("n", fields.get("n", 1), INTEGER) != 1:
        raise field_error("n", "a job makes one video; send one job for each seed")
    return model, service.with_defaults(model, fields)


def _encode_mp4(output: Output) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:  # moving the MP4's index to the front takes a file
            path = Path(folder, "video.mp4")
            output.save_video(path)
            return path.read_bytes()
    except OSError as error:
        raise StorageError(f"the video could not be written: {error.strerror}") from None
