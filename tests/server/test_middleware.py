"""Refusals that come before the routing and the body. Under a flood, they must cost as little as they can."""

import asyncio
import gc
import weakref

import pytest

from omni_core import AsyncOmni
from omni_server.app import make_app
from support.serving import service_for


@pytest.fixture(scope="module")
def app(llama, bert):
    """An application whose engines have closed, so that they refuse every call."""
    with AsyncOmni(llama) as chat, AsyncOmni(bert) as encoder:
        return make_app(service_for({"llama": chat, "bert": encoder}))


class Connection:
    """One POST, as an ASGI server would present it."""

    def __init__(self):
        self.was_read = False
        self.status = None

    async def post(self, app, path):
        headers = [(b"content-type", b"application/json")]
        scope = {"type": "http", "method": "POST", "path": path, "query_string": b"", "headers": headers}
        await app(scope, self.receive, self.send)

    async def receive(self):
        self.was_read = True
        return {"type": "http.request", "body": b"{}"}

    async def send(self, message):
        self.status = message.get("status", self.status)


@pytest.mark.parametrize("path", ["/v1/chat/completions", "/v1/completions", "/v1/embeddings"])
def test_a_request_that_no_model_has_room_for_is_refused_unread(app, path):
    connection = Connection()
    asyncio.run(connection.post(app, path))
    assert connection.status == 503
    assert not connection.was_read


def test_a_route_is_not_refused_for_the_queues_of_other_kinds(app):
    connection = Connection()
    asyncio.run(connection.post(app, "/v1/images/generations"))
    assert connection.status == 400  # it has no model


def test_a_refused_request_is_freed_without_the_garbage_collector(app):
    """Under a flood, the collector's pauses would be the slowest answers."""

    async def refuse_one():
        connection = Connection()
        await connection.post(app, "/v1/embeddings")
        assert connection.status == 503
        return weakref.ref(connection)

    gc.disable()
    try:
        reference = asyncio.run(refuse_one())
        assert reference() is None
    finally:
        gc.enable()
