"""Compares `omni serve` with other ways to serve the same models in float32, and measures its latency under a flood."""

import argparse
import asyncio
import json
import statistics
import sys
import time
from contextlib import closing, contextmanager
from functools import partial

import chat
import embeddings
import psutil
from harness import Contender, Report, speedup
from loopback import BIN, Client, running, share

PICTURE_MODEL = "google/ddpm-cifar10-32"
PICTURE_STEPS = 10


def omni_serve(model, *flags):
    return running(BIN / "omni", "serve", model, "--platform", "cpu", *flags)


def transformers_serve(model):
    flags = ["--continuous-batching", "--dtype", "float32", "--device", "cpu", "--host", "127.0.0.1"]
    return running(BIN / "transformers", "serve", model, *flags)


def serve_plain_route(port):
    """Serve embeddings as one would by hand: a FastAPI route that calls sentence-transformers."""
    import fastapi
    import uvicorn

    app = fastapi.FastAPI()
    encode = embeddings.stock("float32")

    @app.get("/health")
    def health():
        return {}

    @app.post("/v1/embeddings")
    def embed(body: dict):
        return {"data": [{"embedding": encode(body["input"]).tolist()}]}

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def seconds_per_unit(port, num_clients, path, bodies, count_units=lambda reply: 1):
    """Send all the bodies, and return the time for each unit of work. By default a reply is one unit."""
    units = []

    async def ask(client, body):
        status, reply = await client.call(path, body)
        assert status == 200, reply
        units.append(count_units(reply))

    started = time.perf_counter()
    asyncio.run(share(port, num_clients, bodies, ask))
    return (time.perf_counter() - started) / sum(units)


def compare(report, label, target, rounds, time_theirs, time_ours):
    """Time both sides in turns, after a round that warms them up, and report how much faster ours is."""
    time_theirs()
    time_ours()
    theirs = []
    ours = []
    for _ in range(rounds):
        theirs.append(time_theirs())
        ours.append(time_ours())
    ratio, spread = speedup(theirs, ours)
    rates = f"{1 / statistics.median(ours):.3g} / {1 / statistics.median(theirs):.3g} a second"
    report.add(label, ratio, at_least=target, notes=f"{spread}; {rates}")


def gib_of(process):
    """The memory of a server and its workers."""
    parent = psutil.Process(process.pid)
    return sum(member.memory_info().rss for member in (parent, *parent.children())) / 2**30


@contextmanager
def suspended(process):
    psutil.Process(process.pid).suspend()
    try:
        yield
    finally:
        psutil.Process(process.pid).resume()


def completion_tokens(reply):
    return json.loads(reply)["usage"]["completion_tokens"]


def measure_chat(report, rounds):
    bodies = [
        {"model": chat.MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": length, "temperature": 0}
        for prompt, length in chat.MANY
    ]

    def time_server(port, other_server):
        with suspended(other_server):  # transformers serve keeps a core busy while it is idle
            return seconds_per_unit(port, 16, "/v1/chat/completions", bodies, completion_tokens)

    with (
        omni_serve(chat.MODEL, "--no-enable-prefix-caching") as (our_port, ours),  # the rounds repeat their prompts
        transformers_serve(chat.MODEL) as (their_port, theirs),
    ):
        time_theirs = partial(time_server, their_port, other_server=ours)
        time_ours = partial(time_server, our_port, other_server=theirs)
        compare(report, "Chat, 16 clients, against transformers serve", 4, rounds, time_theirs, time_ours)
        report.add("Its memory, GiB", gib_of(ours), at_most=3, notes=f"transformers serve: {gib_of(theirs):.1f}")


def measure_embeddings(report, rounds):
    bodies = [{"input": text} for text in embeddings.texts(640)]
    with omni_serve(embeddings.MODEL) as (our_port, _), running(sys.executable, __file__) as (their_port, _):
        time_theirs = partial(seconds_per_unit, their_port, 32, "/v1/embeddings", bodies)
        time_ours = partial(seconds_per_unit, our_port, 32, "/v1/embeddings", bodies)
        compare(report, "Embeddings, 32 clients, against a plain route", 3, rounds, time_theirs, time_ours)


def offline_pictures():
    """Load the picture model without a server, and return the function to time."""
    from omni_core import Omni

    omni = Omni(PICTURE_MODEL, platform="cpu")
    return lambda bodies: len(omni.generate(bodies))


def picture_body(seed):
    return {"seed": seed, "num_inference_steps": PICTURE_STEPS}


def measure_pictures(report, rounds):
    bodies = [picture_body(seed) for seed in range(16)]
    with omni_serve(PICTURE_MODEL) as (port, _), Contender(offline_pictures) as offline:

        def time_offline():
            return offline.time(bodies) / len(bodies)

        time_served = partial(seconds_per_unit, port, 8, "/v1/images/generations", bodies)
        compare(report, "Pictures, 8 clients, against offline", 0.9, rounds, time_offline, time_served)


def measure_flood(report, rounds):
    with omni_serve(PICTURE_MODEL, "--max-waiting-queue-length", 8) as (port, _):
        latencies = asyncio.run(flood(port))
    for name, seconds in latencies.items():
        milliseconds = 1000 * statistics.quantiles(seconds, n=100)[98]
        label = f"Under a flood of 64 clients: {name}, 99th percentile, ms"
        report.add(label, milliseconds, at_most=100, notes=f"of {len(seconds)}")


async def flood(port):
    """Ask for far more pictures than the queue holds. Returns the times of the rejections and of `/health`."""
    rejections = []
    health_checks = []

    async def ask(client, seed):
        started = time.perf_counter()
        status, _ = await client.call("/v1/images/generations", picture_body(seed))
        if status == 503:
            rejections.append(time.perf_counter() - started)

    flooding = asyncio.create_task(share(port, 64, range(10_000), ask))
    with closing(Client(port)) as watcher:
        while not flooding.done():
            started = time.perf_counter()
            status, _ = await watcher.call("/health")
            assert status == 200
            health_checks.append(time.perf_counter() - started)
            await asyncio.sleep(0.01)
    await flooding
    return {"a rejection": rejections, "/health": health_checks}


PARTS = {"chat": measure_chat, "embeddings": measure_embeddings, "pictures": measure_pictures, "flood": measure_flood}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=list(PARTS), choices=PARTS)
    parser.add_argument("--port", type=int, help="Serve the plain route for embeddings on this port, and measure none.")
    options = parser.parse_args()
    if options.port:
        serve_plain_route(options.port)
        return

    report = Report()
    for name in options.parts:
        PARTS[name](report, options.rounds)
    report.finish()


if __name__ == "__main__":
    main()
