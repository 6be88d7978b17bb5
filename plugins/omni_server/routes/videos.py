"""`/v1/videos`."""

import asyncio
import tempfile
import time
from pathlib import Path
from typing import Annotated, Any, Literal
from urllib.parse import quote

from fastapi import APIRouter, Query, Request
from fastapi.responses import FileResponse, JSONResponse, Response

from omni_core import InvalidRequestError, Output, VideoRequest
from omni_server.errors import JobFailedError, NotFoundError, StorageError
from omni_server.jobs.manager import Jobs
from omni_server.jobs.records import ID_PATTERN
from omni_server.protocol.bodies import documented, read_body
from omni_server.protocol.visual import UPLOAD, adapt_visual
from omni_server.service import service_of

router = APIRouter(prefix="/v1/videos")
_BODY = documented(VideoRequest, ("image", "n"), form=True, input_reference=UPLOAD, control_image=UPLOAD)
_POLL = {"openai-poll-after-ms": "250"}


def _jobs(request: Request) -> Jobs:
    if request.app.state.jobs is None:
        raise NotFoundError("this server has no video model")
    return request.app.state.jobs


def _read_order(request: Request, fields: dict[str, Any]) -> tuple[str, dict[str, Any]]:
    """The model's name, and the fields of the core's request."""
    service = service_of(request)
    name = service.choose(fields.pop("model", None), VideoRequest)
    adapt_visual(fields)
    wanted = VideoRequest(**fields)
    service.check_limits(wanted)
    if wanted.n != 1:
        raise InvalidRequestError("n: a job makes one video; send one job for each seed")
    return name, fields


@router.post("", openapi_extra=_BODY)
async def create(request: Request) -> Response:
    """Accepts a job, which then survives a restart."""
    name, fields = await read_body(request, _read_order, forms=True)
    return JSONResponse(await _jobs(request).submit(name, fields))


@router.post("/sync", openapi_extra=_BODY, response_class=Response)
async def create_and_wait(request: Request) -> Response:
    """Answers with the MP4 itself."""
    service = service_of(request)
    name, fields = await read_body(request, _read_order, forms=True)
    [result] = await service.wait_for(request, service.models[name].generate([fields]))
    headers = {
        "X-Model": quote(name),
        "X-Inference-Time-S": f"{time.monotonic() - request.state.started:.3f}",
        "X-Seed": str(result.seed),
        "X-Generator-Device": result.generator_device,
    } | ({"X-Warnings": quote("; ".join(result.warnings), " ,;")} if result.warnings else {})
    return Response(await asyncio.to_thread(_mp4, result.outputs[0]), media_type="video/mp4", headers=headers)


def _mp4(output: Output) -> bytes:
    try:
        with tempfile.TemporaryDirectory() as folder:  # moving the index to the front takes a file
            output.save_video(path := Path(folder, "video.mp4"))
            return path.read_bytes()
    except OSError as error:
        raise StorageError(f"the video could not be written: {error.strerror}") from None


@router.get("")
async def list_jobs(
    request: Request,
    after: Annotated[str | None, Query(pattern=ID_PATTERN)] = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    jobs = await _jobs(request).page(after, limit + 1, order == "asc")
    ends = (
        {"first_id": jobs[0]["id"], "last_id": jobs[:limit][-1]["id"]} if jobs else {"first_id": None, "last_id": None}
    )
    return JSONResponse({"object": "list", "data": jobs[:limit], **ends, "has_more": len(jobs) > limit})


@router.get("/{video_id}")
async def retrieve(request: Request, video_id: str) -> Response:
    """A job that failed is a 200 too."""
    return JSONResponse(await _jobs(request).get(video_id), headers=_POLL)


@router.delete("/{video_id}")
async def delete(request: Request, video_id: str) -> Response:
    """Also cancels it."""
    await _jobs(request).delete(video_id)
    return JSONResponse({"id": video_id, "object": "video.deleted", "deleted": True})


@router.get("/{video_id}/content", response_class=FileResponse)
async def content(request: Request, video_id: str, variant: Literal["video"] = "video") -> Response:
    job = await _jobs(request).get(video_id)
    if job["status"] == "failed":
        raise JobFailedError(f"the job failed: {job['error']['message']}")
    path = _jobs(request).store.video(job["id"])
    if job["status"] != "completed" or not path.is_file():
        raise NotFoundError(f"the job is {job['status']}, and has no video")
    return FileResponse(path, media_type="video/mp4")
