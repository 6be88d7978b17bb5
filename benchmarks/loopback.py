"""Servers on loopback, and a client that is light enough to share two cores with them."""

import asyncio
import json
import socket
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

BIN = Path(sys.executable).parent


@contextmanager
def running(*command):
    """Yields the port, which is added to the command, and the process."""
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]
    process = subprocess.Popen(
        [*map(str, command), "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        deadline = time.monotonic() + 300
        while True:
            assert process.poll() is None, f"{command} ended"
            assert time.monotonic() < deadline, f"{command} did not start"
            with suppress(OSError), urllib.request.urlopen(f"http://127.0.0.1:{port}/health"):
                break
            time.sleep(0.2)
        yield port, process
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(40)
        process.kill()


class Client:
    """One connection that is kept alive."""

    def __init__(self, port):
        self._port, self._writer = port, None

    async def send(self, path, body=None, method=None):
        if not self._writer or self._reader.at_eof():
            self.close()
            self._reader, self._writer = await asyncio.open_connection("127.0.0.1", self._port)
        data = b"" if body is None else json.dumps(body).encode()
        head = f"{method or ('GET' if body is None else 'POST')} {path} HTTP/1.1\r\nHost: localhost\r\n"
        self._writer.write(
            f"{head}Content-Type: application/json\r\nContent-Length: {len(data)}\r\n\r\n".encode() + data
        )

    async def call(self, path, body=None, method=None):
        """The status and the body."""
        await self.send(path, body, method)
        head = (await self._reader.readuntil(b"\r\n\r\n")).lower()
        if b"content-length:" in head:
            content = await self._reader.readexactly(int(head.split(b"content-length:")[1].split()[0]))
        else:
            content = b""
            while size := int(await self._reader.readline(), 16):
                content += (await self._reader.readexactly(size + 2))[:-2]
            await self._reader.readline()
        return int(head.split()[1]), content

    def close(self):
        if self._writer:
            self._writer.close()
        self._writer = None


async def share(port, clients, jobs, do):
    """Each client takes the next job when it has done one."""
    jobs = iter(jobs)

    async def work(client):
        for job in jobs:
            await do(client, job)
        client.close()

    await asyncio.wait_for(asyncio.gather(*(work(Client(port)) for _ in range(clients))), 3600)
