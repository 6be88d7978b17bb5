"""The routes that describe the server: its health, its metrics and its models."""

from fastapi import APIRouter, Request as HttpRequest
from fastapi.responses import JSONResponse, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from omni_server.context import service_of
from omni_server.service import Service

router = APIRouter()


@router.get("/health")
async def health(request: HttpRequest) -> Response:
    """Says how many replicas of each model are ready. It is a 503 only while none is; a full queue is healthy."""
    models = service_of(request).models
    ready = {name: omni.engine.status().replicas_ready for name, omni in models.items()}
    if all(ready.values()):
        return JSONResponse({"status": "ok", "replicas_ready": ready})
    if any(ready.values()):
        return JSONResponse({"status": "degraded", "replicas_ready": ready})
    return JSONResponse({"status": "down", "replicas_ready": ready}, 503)


@router.get("/metrics", response_class=Response)
async def metrics(request: HttpRequest) -> Response:
    """Gives the server's metrics, in Prometheus's text format."""
    return Response(generate_latest(service_of(request).metrics.registry), media_type=CONTENT_TYPE_LATEST)


@router.get("/v1/models")
async def models(request: HttpRequest) -> Response:
    """Lists the served models, and the adapters of language models."""
    service = service_of(request)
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
