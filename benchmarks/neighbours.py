"""What a costly request does to the others on `omni serve`, with its default limits.

While each input is served, one client sends small requests to the same model and another asks for /health. A small
request's wait is its time less what it takes alone. A step of the model is the time of one full batch.
"""

import argparse
import asyncio
import http.client
import statistics
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import chat
import embeddings
import psutil
from loopback import Client
from neighbour_inputs import DROPPED, LEFT, ROWS, silent_flac, user
from rich.console import Console
from rich.table import Table
from serving import omni_serve

from omni_diffusers import tiny as tiny_pipelines
from omni_transformers.tiny import save_language_model, save_vision_model, save_whisper

MAX_EXTRA_WAIT = 1.0  # seconds, beyond one step
MAX_HEALTH_SECONDS = 0.25
MAX_GROWTH_MIB = 500
# Growth is measured from the server's start, so what one row leaves behind counts against the next, up to this.
MAX_LEFT_OVER_MIB = 150
SETTLING_SECONDS = 1  # of measuring after the last answer, as freeing a request takes time too


@dataclass(frozen=True)
class ServedModel:
    """A model, and two bodies for its route: a small request, and one that fills a batch."""

    locate: Callable[[Path], object]  # gives a hub name, or fills the folder and gives that
    path: str
    small: dict
    full_step: dict


def chat_model(locate, full_prompts):
    small = {"prompt": "Hello", "max_tokens": 1}
    return ServedModel(locate, "/v1/completions", small, {"prompt": full_prompts, "max_tokens": 1})


def picture_model(build):
    small = {"prompt": "a cat", "size": "16x16", "num_inference_steps": 1}
    return ServedModel(partial(tiny_pipelines.save_tiny, build), "/v1/images/generations", small, small | {"n": 8})


SHORT_RECORDING = {"file": silent_flac(16_000, 0.5)}
SHORT_CHAT = {"messages": user("Hello"), "max_tokens": 1}
MODELS = {
    "chat": chat_model(lambda folder: chat.MODEL, [[100] * 512]),
    "embed": ServedModel(
        lambda folder: embeddings.MODEL, "/v1/embeddings", {"input": "Hello"}, {"input": ["a " * 254] * 8}
    ),
    "tiny-chat": chat_model(partial(save_language_model, "llama"), [[100] * 128] * 4),
    "pictures": picture_model(tiny_pipelines.stable_diffusion),
    "flux": picture_model(tiny_pipelines.flux),
    "speech": ServedModel(save_whisper, "/v1/audio/transcriptions", SHORT_RECORDING, SHORT_RECORDING),
    "vision": ServedModel(partial(save_vision_model, "llava"), "/v1/chat/completions", SHORT_CHAT, SHORT_CHAT),
}


@dataclass
class Measurement:
    """What one row did to the server. Times are in seconds."""

    answers: Counter
    step: float
    wait: float
    health: float
    growth_mib: float
    neighbour_failures: int

    def misses(self, row):
        """The names of the targets that were missed."""
        checks = {
            "answer": set(self.answers) <= set(row.answers),
            "wait": self.wait <= self.step + MAX_EXTRA_WAIT,
            "health": self.health <= MAX_HEALTH_SECONDS,
            "memory": self.growth_mib < MAX_GROWTH_MIB,
            "neighbour failed": not self.neighbour_failures,
        }
        return [name for name, is_met in checks.items() if not is_met]


class Bench:
    """A warm server of one model."""

    def __init__(self, model, port, process):
        self._model = model
        self._port = port
        server = psutil.Process(process.pid)
        self._processes = [server, *server.children(recursive=True)]
        self._step = asyncio.run(self._usual_seconds(model.full_step))
        self._alone = asyncio.run(self._usual_seconds(model.small))
        self._start_mib = self._mib()

    def growth_mib(self):
        return self._mib() - self._start_mib

    def _mib(self):
        total = 0
        for process in self._processes:
            with suppress(psutil.NoSuchProcess):
                total += process.memory_info().rss
        return total / 2**20

    async def _usual_seconds(self, body):
        times = []
        with closing(Client(self._port)) as client:
            for _ in range(4):
                started = time.perf_counter()
                status, content = await client.call(self._model.path, body)
                assert status == 200, content
                times.append(time.perf_counter() - started)
        return statistics.median(times[1:])

    async def measure(self, row):
        body = row.encoded()
        over = asyncio.Event()
        watchers = asyncio.gather(
            self._repeat(over, self._model.path, self._model.small),
            self._repeat(over, "/health"),
            self._peak_growth(over),
        )
        with ThreadPoolExecutor(row.copies) as senders:
            sending = [senders.submit(send, self._port, row, body) for _ in range(row.copies)]
            answers = await asyncio.gather(*map(asyncio.wrap_future, sending))
        await asyncio.sleep(SETTLING_SECONDS)
        over.set()
        (slowest, failures), (health, health_failures), growth = await asyncio.wait_for(watchers, 120)
        wait = max(slowest - self._alone, 0)
        return Measurement(Counter(answers), self._step, wait, health, growth, failures + health_failures)

    async def _repeat(self, over, path, body=None):
        """The worst time of a request that is sent again and again, and how often it failed."""
        worst = 0
        failures = 0
        with closing(Client(self._port)) as client:
            while not over.is_set():
                started = time.perf_counter()
                status, _ = await client.call(path, body)
                worst = max(worst, time.perf_counter() - started)
                if status != 200:
                    failures += 1
                await asyncio.sleep(0.02)
        return worst, failures

    async def _peak_growth(self, over):
        peak = 0
        while not over.is_set():
            peak = max(peak, self.growth_mib())
            await asyncio.sleep(0.01)
        return peak


def send(port, row, body):
    """The status of the answer, which is read to its end unless the row's time runs out first."""
    deadline = time.monotonic() + row.seconds
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=row.seconds)) as connection:
        try:
            if row.is_raw:
                connection.send(body)
            else:
                connection.request("POST", f"/v1/{row.path}", body, {"Content-Type": row.content_type})
            if not row.reads:
                time.sleep(row.seconds)
                return LEFT
            with http.client.HTTPResponse(connection.sock) as reply:
                reply.begin()
                while reply.read(2**16):
                    if time.monotonic() > deadline:
                        return LEFT
                return reply.status
        except TimeoutError:
            return LEFT
        except ConnectionError:
            return DROPPED


def measure_rows(model, names):
    """Each row's name and measurement. The server is replaced when a row has left its memory higher."""
    names = list(names)
    with tempfile.TemporaryDirectory() as folder:
        location = model.locate(Path(folder))
        while names:
            with omni_serve(location) as (port, process):
                bench = Bench(model, port, process)
                is_fresh = True
                while names and is_fresh:
                    name = names.pop(0)
                    yield name, asyncio.run(bench.measure(ROWS[name]))
                    is_fresh = bench.growth_mib() < MAX_LEFT_OVER_MIB


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"Default: all of {', '.join(ROWS)}.")
    chosen = parser.parse_args().rows or list(ROWS)
    for name in set(chosen) - set(ROWS):
        parser.error(f"there is no row named {name}")

    targets = (
        f"Targets: a wait of one step and {MAX_EXTRA_WAIT:g} s, /health in {MAX_HEALTH_SECONDS} s, "
        f"and growth under {MAX_GROWTH_MIB} MiB."
    )
    columns = ("Input", "Model", "Answers", "Step, s", "Worst wait, s", "/health, s", "Growth, MiB", "Missed")
    table = Table(*columns, caption=targets)
    has_missed = False
    for key, model in MODELS.items():
        names = [name for name in chosen if ROWS[name].model == key]
        if not names:
            continue
        for name, found in measure_rows(model, names):
            misses = found.misses(ROWS[name])
            answers = ", ".join(f"{count} x {answer}" for answer, count in found.answers.items())
            seconds = (f"{value:.2f}" for value in (found.step, found.wait, found.health))
            table.add_row(name, key, answers, *seconds, f"{found.growth_mib:.0f}", ", ".join(misses))
            if misses:
                has_missed = True
            print(f"measured {name}", file=sys.stderr)
    Console(width=140).print(table)
    raise SystemExit(int(has_missed))


if __name__ == "__main__":
    main()
