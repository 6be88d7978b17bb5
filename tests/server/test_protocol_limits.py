"""Heads that are too large and clients that stall, on real sockets. The test moves the clock."""

import asyncio
import socket
import time
from contextlib import asynccontextmanager
from types import SimpleNamespace

import pytest

from omni_server.transport import connections
from omni_server.transport.server import HttpServer, bind
from support.serving import eventually, service_for

HEALTH = b"GET /health HTTP/1.1\r\nHost: a\r\n"
CHUNKED = (
    b"POST /v1/completions HTTP/1.1\r\nHost: a\r\nContent-Type: application/json\r\nTransfer-Encoding: chunked\r\n"
)
KEY = b"Authorization: Bearer k\r\n"


@pytest.fixture(scope="module")
def http_server():
    return HttpServer(service_for({}, api_key="k", body_timeout=30, request_time_limit=600))


@pytest.fixture
def connect(http_server, monkeypatch):
    """Opens a connection that has sent some bytes. Its `is_open_after` lets so many seconds pass on the server."""
    clock = SimpleNamespace(now=time.monotonic())
    monkeypatch.setattr(connections, "time", SimpleNamespace(monotonic=lambda: clock.now))

    async def is_open_after(seconds):
        await http_server.on_tick(0)
        clock.now += seconds
        await http_server.on_tick(0)
        await asyncio.sleep(0)
        return bool(http_server.server_state.connections)

    @asynccontextmanager
    async def connect(data):
        listener = bind("127.0.0.1", 0)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        if not http_server.config.loaded:
            http_server.config.load()
        http_server.lifespan = http_server.config.lifespan_class(http_server.config)
        await http_server.startup([listener])
        reader, writer = await asyncio.open_connection(*listener.getsockname(), limit=4096)
        await eventually(lambda: http_server.server_state.connections)
        [served] = http_server.server_state.connections
        writer.write(data)
        try:
            yield SimpleNamespace(reader=reader, writer=writer, served=served, is_open_after=is_open_after)
        finally:
            writer.transport.abort()
            http_server.servers[0].close()
            await eventually(lambda: not http_server.server_state.connections and not http_server.server_state.tasks)

    return connect


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (HEALTH + b"a: " + b"b" * 60_000 + b"\r\n\r\n", 200),
        (HEALTH + b"a: " + b"b" * 70_000 + b"\r\n\r\n", 431),
        (HEALTH + b"a: " + b"b" * 3_000_000, 431),
        (HEALTH + b"a:b\r\n" * 300_000, 431),
        (HEALTH + b"a:b\r\n" * 300 + b"\r\n", 431),
        (b"GET /v1/models?" + b"a" * 3_000_000, 431),
    ],
    ids=["large", "too large", "endless header", "endless headers", "too many", "endless path"],
)
def test_a_head_has_a_limit_that_comes_before_the_key(connect, head, status):
    async def scenario():
        async with connect(head) as client:
            await client.writer.drain()
            assert int((await client.reader.readline()).split()[1]) == status
            if status == 431:
                assert b'"headers_too_large"' in await client.reader.read()
                assert not await client.is_open_after(31)

    asyncio.run(scenario())


@pytest.mark.parametrize("trailer", [b"a:b\r\n" * 300, b"a: " + b"b" * 200_000], ids=["many", "long"])
def test_a_trailer_has_the_same_limit(connect, trailer):
    async def scenario():
        async with connect(CHUNKED + KEY + b"\r\n1\r\n{\r\n0\r\n" + trailer) as client:
            await eventually(client.served.transport.is_closing)
            assert not client.served.cycle.response_started

    asyncio.run(scenario())


def test_requests_cannot_pile_up_on_one_connection(connect):
    async def scenario():
        async with connect((HEALTH + b"Padding: " + b"a" * 600 + b"\r\n\r\n") * 400) as client:
            answers = b""
            while piece := await client.reader.read(2**16):
                answers += piece
                assert answers.count(b"200 OK") < 400

    asyncio.run(scenario())


@pytest.mark.parametrize(
    ("earlier", "pieces"),
    [(b"", [b"G", b"E"]), (HEALTH + b"\r\n", [b"G", b"E"]), (CHUNKED + b"\r\n", [b"1", b"0"])],
    ids=["new", "after an answer", "refused body"],
)
def test_a_trickle_does_not_keep_a_connection(connect, earlier, pieces):
    async def scenario():
        async with connect(earlier) as client:
            if earlier:
                await client.reader.readuntil(b"}")
                await eventually(lambda: client.served.cycle.response_complete)
            for piece, stays in zip(pieces, [True, False], strict=True):
                heard = client.served.last_active
                await client.is_open_after(1)
                client.writer.write(piece)
                await eventually(lambda heard=heard: client.served.last_active > heard)
                assert await client.is_open_after(20) == stays

    asyncio.run(scenario())


def test_a_connection_is_not_kept_after_the_end_of_a_refused_body(connect):
    async def scenario():
        async with connect(CHUNKED + b"\r\n") as client:
            await eventually(lambda: client.served.cycle and client.served.cycle.response_complete)
            client.writer.write(b"0\r\n\r\n")
            await eventually(lambda: client.served.timeout_keep_alive_task is None)
            assert not await client.is_open_after(31)

    asyncio.run(scenario())


def test_a_silent_connection_is_dropped_and_a_request_under_way_is_not(connect):
    async def scenario():
        async with connect(b"") as client:
            assert [await client.is_open_after(20) for _ in range(2)] == [True, False]
        async with connect(CHUNKED + KEY + b"\r\n") as client:
            await eventually(lambda: client.served.cycle)
            assert await client.is_open_after(100)

    asyncio.run(scenario())


def test_a_client_that_does_not_read_is_dropped_when_its_time_is_up(connect):
    async def scenario():
        async with connect(b"GET /openapi.json HTTP/1.1\r\nHost: a\r\n\r\n" * 60) as client:
            await eventually(lambda: client.served.flow.write_paused)
            assert await client.is_open_after(500)
            for _ in range(10):  # it reads slowly, past its time
                await client.reader.readexactly(100_000)
                assert await client.is_open_after(20)
            assert not await client.is_open_after(31)

    asyncio.run(scenario())
