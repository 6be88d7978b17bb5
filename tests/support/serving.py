"""A real server on loopback, in a process of its own or on a thread, and the same routes without a socket."""

import asyncio
import base64
import io
import re
import socket
import subprocess
import tempfile
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager, suppress

import av
import httpx2 as httpx
import openai
import psutil
from PIL import Image

import omni_core as oc
from omni_server.app import make_app
from omni_server.jobs.manager import VideoJobManager
from omni_server.jobs.store import VideoJobStore
from omni_server.limits import RequestLimits
from omni_server.service import Loaded, Service
from omni_server.settings import ServerSettings
from omni_server.transport.server import HttpServer, bind
from support.helpers import OMNI, wait_until


class _Clients:
    """The clients of a server. `client` is OpenAI's, and `http` a plain one."""

    def __init__(self, url, key=None):
        self.url = url
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self.http = httpx.Client(base_url=url, headers={"Authorization": f"Bearer {key}"}, timeout=120)

    def metric(self, name, model):
        return float(re.search(rf'^omni_{name}{{model="{model}"}} (\S+)', self.http.get("/metrics").text, re.M)[1])

    def count(self, name, **labels):
        return count_in(self.http.get("/metrics").text, name, **labels)

    def begin_post(self, path, size, start=b""):
        """A connection on which the head of a request has been sent, and the start of its body of `size` bytes."""
        connection = socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), timeout=60)
        head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Type: application/json\r\nContent-Length: {size}\r\n\r\n"
        connection.sendall(head.encode() + start)
        return connection

    def wait_for(self, name, model, value):
        wait_until(lambda: self.metric(name, model) == value)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.http.close()


class Server(_Clients):
    """`omni serve` for these models, by name. With a `port`, it does not wait for them to load."""

    def __init__(self, models, *flags, key=None, command=None, port=0):
        names = ["--served-model-name", ",".join(models), *(["--api-key", key] if key else [])]
        command = command or [OMNI, "serve", *models.values(), "--port", port, *names, *flags]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": self._log}
        self.process = subprocess.Popen(list(map(str, command)), **streams, text=True)
        announced = [f"http://127.0.0.1:{port}"] if port else re.search(r"http://\S+", self.process.stdout.readline())
        assert announced, self.log()
        super().__init__(announced[0], key)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def workers(self):
        """The worker processes, in the order of the models."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)

    def __exit__(self, *exception):
        super().__exit__()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        self.process.communicate()
        self._log.close()


class ThreadServer(_Clients):
    """A `Service` on a real socket, served by a thread. It spares the seconds that a new Python takes to import."""

    def __init__(self, service):
        listener = bind("127.0.0.1", 0)
        self._server = HttpServer(service)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        wait_until(lambda: self._server.started)
        super().__init__(f"http://127.0.0.1:{listener.getsockname()[1]}")

    def __exit__(self, *exception):
        try:
            assert 'status="500"' not in self.http.get("/metrics").text
        finally:
            super().__exit__()
            self._server.should_exit = True
            self._thread.join(60)


def status_on(connection):
    return int(connection.recv(4096).split()[1])


@contextmanager
def suspended(worker):
    """Stop a worker process, so that no work ends until the test lets it."""
    worker.suspend()
    try:
        yield
    finally:
        with suppress(psutil.NoSuchProcess):
            worker.resume()


def is_gone(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


class ExecutorControl:
    """A plugin whose executor, "controlled", runs the worker on a thread. A test can stall it, or report a loss."""

    OMNI_INTERFACE = 2

    def __init__(self):
        self.observer = None  # call it to tell the engine what has become of the replica
        self.num_batches = 0
        self.stall_after = None  # batches; later ones are never answered

    @oc.hookimpl
    def omni_executors(self):
        control = self

        class ControlledExecutor(oc.Executor):
            name = "controlled"

            def __init__(self, spec, observer):
                control.observer = observer
                self._thread = ThreadPoolExecutor(1)
                self._worker = self._thread.submit(oc.Worker, spec).result()
                self.cache_tokens = self._worker.runner.cache_tokens

            def submit(self, replica, batch):
                control.num_batches += 1
                if control.stall_after is not None and control.num_batches > control.stall_after:
                    return Future()
                return self._thread.submit(self._worker.handle, batch)

            def release(self, replica, message):
                self._thread.submit(self._worker.handle, message)

            def close(self):
                self._thread.shutdown()

        return [ControlledExecutor]

    def open(self, model, *plugins, **settings):
        settings |= {"platform": "cpu", "distributed_executor_backend": "controlled"}
        return oc.AsyncOmni(model, plugins=[self, *plugins], **settings)


def service_for(models, store=None, **settings):
    """The `Service` of these `AsyncOmni`s, by name. With a `VideoJobStore`, it has video jobs too."""
    server_settings = ServerSettings(**settings)
    limits = RequestLimits(server_settings)
    for omni in models.values():
        omni.engine.policy = limits.check  # tests share their engines, and each may serve them with other limits
    jobs = None
    if store:
        jobs = VideoJobManager(models, store, server_settings.video_expiry)
    service = Service(server_settings, limits, list(models))
    service.add(Loaded(models, jobs=jobs))
    return service


@asynccontextmanager
async def in_process(models, data_dir=None, **settings):
    """A client of the routes for these `AsyncOmni`s, by name. With a folder, there are video jobs too."""
    if data_dir is None:
        yield _client_of(service_for(models, **settings))
        return
    with closing(VideoJobStore(data_dir)) as store:
        service = service_for(models, store, **settings)
        await service.jobs.start()
        try:
            yield _client_of(service)
        finally:
            service.shutdown.out_of_time.set()
            await service.jobs.stop(service.shutdown.out_of_time)


def _client_of(service):
    client = httpx.AsyncClient(transport=httpx.ASGITransport(make_app(service)), base_url="http://in-process")
    client.service = service
    return client


async def eventually(condition):
    """Wait, without blocking the event loop, until the condition holds. It may be an async function."""
    deadline = time.monotonic() + 90
    while True:
        holds = condition()
        if asyncio.iscoroutine(holds):
            holds = await holds
        if holds:
            return
        assert time.monotonic() < deadline
        await asyncio.sleep(0.01)


def count_in(metrics, name, **labels):
    """A counter's value in the text of /metrics."""
    spelled = ",".join(f'{label}="{value}"' for label, value in sorted(labels.items()))
    found = re.search(rf"^omni_{name}_total{{{spelled}}} (\S+)", metrics, re.M)
    return float(found[1]) if found else 0


def png(picture):
    file = io.BytesIO()
    picture.save(file, "PNG")
    return file.getvalue()


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def frames_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
