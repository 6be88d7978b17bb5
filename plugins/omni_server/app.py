"""Puts the routes together."""

from importlib.metadata import version
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from omni_core import InvalidRequestError
from omni_server.errors import MethodNotAllowedError, NotFoundError, error_response
from omni_server.jobs.manager import Jobs
from omni_server.middleware import Gate
from omni_server.routes import chat, images, kinds, videos
from omni_server.service import Service, service_of

router = APIRouter()


@router.get("/health")
async def health(request: Request) -> Response:
    """503 only while no worker can serve. A full queue is healthy."""
    ready = {name: omni.engine.status().replicas_ready for name, omni in service_of(request).models.items()}
    state = "ok" if all(ready.values()) else "degraded" if any(ready.values()) else "down"
    return JSONResponse({"status": state, "replicas_ready": ready}, 503 if state == "down" else 200)


@router.get("/metrics", response_class=Response)
async def metrics(request: Request) -> Response:
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


def _model(service: Service, name: str) -> dict[str, Any]:
    return {"id": name, "object": "model", "created": service.started, "owned_by": "omni-core"}


@router.get("/v1/models")
async def models(request: Request) -> Response:
    service = service_of(request)
    return JSONResponse({"object": "list", "data": [_model(service, name) for name in service.models]})


@router.get("/v1/models/{name:path}")
async def model(request: Request, name: str) -> Response:
    if name not in service_of(request).models:
        raise NotFoundError(f"no model named {name!r:.100}")
    return JSONResponse(_model(service_of(request), name))


async def _framework_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):
        [problem, *_] = error.errors()
        return error_response(InvalidRequestError(f"{problem['loc'][-1]}: {problem['msg']}"))
    assert isinstance(error, HTTPException)
    kind = {404: NotFoundError, 405: MethodNotAllowedError}.get(error.status_code, InvalidRequestError)
    response = error_response(kind(f"{request.method} {request.scope['path']:.100}: {error.detail}"))
    response.headers.update(error.headers or {})
    return response


def make_app(service: Service, jobs: Jobs | None) -> FastAPI:
    handlers: Any = {HTTPException: _framework_error, RequestValidationError: _framework_error}
    app = FastAPI(title="omni-core", version=version("omni-core"), redoc_url=None, exception_handlers=handlers)
    app.state.service, app.state.jobs = service, jobs
    for routes in (kinds.router, chat.router, images.router, videos.router, router):
        app.include_router(routes)
    app.add_middleware(Gate, service=service)
    return app
