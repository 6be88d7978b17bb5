"""A real server in a process of its own, on loopback."""

import base64
import io
import re
import subprocess
import tempfile
from contextlib import suppress

import av
import httpx2 as httpx
import openai
import psutil
from PIL import Image

from support.helpers import OMNI, wait_until


class Server:
    def __init__(self, models, *flags, key=None):
        names = ["--served-model-name", ",".join(models), *(["--api-key", key] if key else [])]
        command = [OMNI, "serve", *models.values(), "--port", 0, *names, *flags]
        self._log = tempfile.TemporaryFile("w+")  # noqa: SIM115
        self.process = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=self._log, text=True)
        announced = re.search(r"http://\S+", self.process.stdout.readline())
        assert announced, self.log()
        self.url = announced[0]
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=key or "none", max_retries=0, timeout=120)
        self.http = httpx.Client(base_url=self.url, headers={"Authorization": f"Bearer {key}"}, timeout=120)

    def log(self):
        self._log.seek(0)
        return self._log.read()

    def workers(self):
        """In the order of the models."""
        return sorted(psutil.Process(self.process.pid).children(), key=lambda child: child.pid)

    def metric(self, name, model):
        return float(re.search(rf'^omni_{name}{{model="{model}"}} (\S+)', self.http.get("/metrics").text, re.M)[1])

    def wait_for(self, name, model, value):
        wait_until(lambda: self.metric(name, model) == value)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.client.close()
        self.http.close()
        self.process.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(20)
        self.process.kill()
        self.process.communicate()
        self._log.close()


def png(picture):
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def data_url(picture):
    return f"data:image/png;base64,{base64.b64encode(png(picture)).decode()}"


def decoded(text):
    return Image.open(io.BytesIO(base64.b64decode(text.rpartition(",")[2])))


def frames_of(mp4):
    with av.open(io.BytesIO(mp4)) as container:
        return [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
