"""The routes that describe the server: its health, its readiness, its metrics and its models."""

from fastapi import APIRouter, Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_server.context import service_of
from omni_server.service import Service

router = APIRouter()


@router.get("/health")
async def health(request: HttpRequest) -> Response:
    """Says whether the server is alive. It is a 503 only while every model has lost all its replicas."""
    service = service_of(request)
    replicas = _replicas_ready(service)
    if service.loading:
        status = "loading"
    elif all(replicas.values()):
        status = "ok"
    else:
        status = "degraded" if any(replicas.values()) else "down"
    return JSONResponse({"status": status, "replicas_ready": replicas}, 503 if status == "down" else 200)


@router.get("/ready")
async def ready(request: HttpRequest, model: str | None = None) -> Response:
    """Is a 200 only while every model, or the named one, can take requests. A full queue still counts as ready."""
    service = service_of(request)
    replicas = _replicas_ready(service)
    if model is not None:
        name = service.adapters.get(model) or service.aliases.get(model, model)
        if name not in replicas and not service.loading:
            service.find_model(name)  # this raises
        replicas = {name: replicas[name]} if name in replicas else replicas
    if service.shutdown.is_announced:
        status = "stopping"
    elif replicas.keys() & service.loading:
        status = "loading"
    else:
        status = "ready" if all(replicas.values()) else "down"
    return JSONResponse({"status": status, "replicas_ready": replicas}, 200 if status == "ready" else 503)


def _replicas_ready(service: Service) -> dict[str, int]:
    loaded = {name: omni.engine.status().replicas_ready for name, omni in service.models.items()}
    return dict.fromkeys(service.names, 0) | loaded


@router.get("/metrics", response_class=Response)
async def metrics(request: HttpRequest) -> Response:
    """Gives the server's metrics, in Prometheus's text format."""
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: HttpRequest) -> Response:
    """Lists the served models, and the adapters of language models."""
    service = service_of(request)
    service.require_all_loaded()
    names = [*service.models, *service.adapters]
    return JSONResponse({"object": "list", "data": [_describe_model(service, name) for name in names]})


@router.get("/v1/models/{name:path}")
async def model(request: HttpRequest, name: str) -> Response:
    """Describes one served model."""
    service = service_of(request)
    return JSONResponse(_describe_model(service, name if name in service.adapters else service.find_model(name)))


def _describe_model(service: Service, name: str) -> dict[str, object]:
    parent = {"parent": service.adapters[name]} if name in service.adapters else {}
    return {"id": name, "object": "model", "created": service.started_at, "owned_by": "omni-core", **parent}
