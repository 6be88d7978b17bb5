"""Starts servers on loopback, and has an HTTP client that is light enough to share two cores with them."""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import closing, contextmanager, suppress
from pathlib import Path

BIN = Path(sys.executable).parent
START_SECONDS = 300
STOP_SECONDS = 40
MAX_RUN_SECONDS = 7200


@contextmanager
def running(*command):
    """Run a server's command with `--port` and a free port. Yields the port and the process, once it is healthy."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    arguments = [str(part) for part in (*command, "--port", port)]
    process = subprocess.Popen(arguments, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        _wait_until_healthy(process, port)
        yield port, process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(STOP_SECONDS)
        process.kill()


def _wait_until_healthy(process, port):
    deadline = time.monotonic() + START_SECONDS
    while True:
        assert process.poll() is None, f"{process.args} ended"
        assert time.monotonic() < deadline, f"{process.args} did not start"
        with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health") as response:
            if b'"loading"' not in response.read():  # the other servers have no /ready
                return
        time.sleep(0.2)


class Client:
    """One connection that is kept alive. A request with a body is a POST of JSON, and one without is a GET."""

    def __init__(self, port):
        self._port = port
        self._reader = None
        self._writer = None

    async def send(self, path, body=None):
        """Send a request, and do not wait for its answer."""
        if self._writer is None or self._reader.at_eof():
            self.close()
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        method = "GET"
        data = b""
        if body is not None:
            method = "POST"
            data = json.dumps(body).encode()
        head = (
            f"{method} {path} HTTP/1.1\r\nHost: localhost\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n"
        )
        self._writer.write(head.encode() + data)

    async def call(self, path, body=None):
        """Send a request, and return the status and the body of its answer."""
        await self.send(path, body)
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        status = int(head.split()[1])
        _, has_length, rest = head.partition(b"content-length:")
        if has_length:
            return status, await self._reader.readexactly(int(rest.split()[0]))
        return status, await self._read_chunks()

    async def _read_chunks(self):
        chunks = []
        while True:
            size = int(await self._reader.readline(), 16)
            chunk = await self._reader.readexactly(size + len(b"\r\n"))
            if size == 0:
                return b"".join(chunks)
            chunks.append(chunk[:size])

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


async def share(port, num_clients, items, handle):
    """Await `handle(client, item)` for each item. Each client takes the next item when it has finished one."""
    remaining = iter(items)

    async def work():
        with closing(Client(port)) as client:
            for item in remaining:
                await handle(client, item)

    async with asyncio.timeout(MAX_RUN_SECONDS):
        await asyncio.gather(*(work() for _ in range(num_clients)))
