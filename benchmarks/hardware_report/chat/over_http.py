"""Streams replies from an `omni serve` process on loopback, with a connection for each chat."""

import asyncio
import importlib
import json
import time
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from loopback import Client, running

from hardware_report.chat.timing import Arrival, Reply, StreamReplies
from hardware_report.context import OMNI_COMMAND, SkipError
from hardware_report.models.workloads import Requests, token_ids

_ROUND_SECONDS = 300

Chunks = list[tuple[float, bytes]]  # each with the seconds since the requests were sent


@contextmanager
def serving(model: Path, settings: Mapping[str, object], log_file: Path) -> Iterator[StreamReplies]:
    """Start a server, and give a function that sends it requests. Raises `SkipError` if its packages are missing."""
    try:
        importlib.import_module("omni_server.cli")
    except ImportError as error:
        raise SkipError(f"`omni serve` needs a package that cannot be imported: {error}") from None

    flags = [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]
    command = [*OMNI_COMMAND, "serve", model, "--host=127.0.0.1", "--log-level=warning", *flags]
    # `running` discards the server's output, which would say why it failed.
    with running("sh", "-c", 'exec "$@" 2>>"$0"', log_file, *command) as (port, _):
        yield lambda requests: stream_over_http(port, requests)


def stream_over_http(port: int, requests: Requests) -> list[Reply]:
    """Send all the requests at once. The chunks are parsed only afterwards, so that the client keeps up."""
    streams = asyncio.run(_receive_all(port, requests))
    return [_parse_reply(request, chunks) for request, chunks in zip(requests, streams, strict=True)]


class _StreamingClient(Client):
    """A client that notes when each chunk of an answer arrives."""

    async def stream(self, path: str, body: dict[str, Any], started: float) -> Chunks:
        await self.send(path, body)
        head = await self._reader.readuntil(b"\r\n\r\n")
        status = int(head.split()[1])
        if status != 200:
            raise RuntimeError(f"the server answered {status}: {(await self._reader.read(500)).decode()}")
        chunks = []
        while True:
            size = int(await self._reader.readuntil(b"\r\n"), 16)
            chunk = await self._reader.readexactly(size + len(b"\r\n"))
            if size == 0:
                return chunks
            chunks.append((time.perf_counter() - started, chunk[:size]))


async def _receive_all(port: int, requests: Requests) -> list[Chunks]:
    started = time.perf_counter()

    async def receive(request: dict[str, Any]) -> Chunks:
        with closing(_StreamingClient(port)) as client:
            return await client.stream("/v1/completions", request | {"stream": True}, started)

    async with asyncio.timeout(_ROUND_SECONDS):
        return await asyncio.gather(*map(receive, requests))


def _parse_reply(request: dict[str, Any], chunks: Chunks) -> Reply:
    """Read the tokens out of a stream's text. A chunk may hold several events, and an event several tokens."""
    reply = Reply(request)
    unfinished = b""
    for seconds, chunk in chunks:
        *events, unfinished = (unfinished + chunk).split(b"\n\n")
        num_before = len(reply.tokens)
        for event in events:
            if event.startswith(b"data: {"):
                _add_event(reply, json.loads(event.removeprefix(b"data: ")))
        if len(reply.tokens) > num_before:
            reply.arrivals.append(Arrival(seconds, len(reply.tokens)))
    return reply


def _add_event(reply: Reply, event: dict[str, Any]) -> None:
    if "error" in event:
        raise RuntimeError(f"a stream ended with an error: {event['error']}")
    reply.tokens += token_ids(event["choices"][0]["text"])
    reply.generator_device = event.get("generator_device")  # the last event has it
