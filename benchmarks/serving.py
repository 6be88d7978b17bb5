"""`omni serve` against other ways to serve the same models in float32, and its latency under a flood."""

import argparse
import asyncio
import json
import statistics
import sys
import time

import chat
import embeddings
import psutil
from harness import Contender, Report, speedup
from loopback import BIN, Client, running, share

PICTURES, STEPS = "google/ddpm-cifar10-32", 10


def omni_serve(model, *flags):
    return running(BIN / "omni", "serve", model, "--platform", "cpu", *flags)


def plain_route(port):
    import fastapi
    import uvicorn

    app, encode = fastapi.FastAPI(), embeddings.stock("float32")
    app.get("/health")(lambda: {})

    @app.post("/v1/embeddings")
    def embed(body: dict):
        return {"data": [{"embedding": encode(body["input"]).tolist()}]}

    uvicorn.run(app, host="127.0.0.1", port=port, log_level="warning")


def seconds_for(port, clients, path, bodies, units=lambda reply: 1):
    """For each unit of work."""
    done = []

    async def do(client, body):
        status, content = await client.call(path, body)
        assert status == 200, content
        done.append(units(content))

    started = time.perf_counter()
    asyncio.run(share(port, clients, bodies, do))
    return (time.perf_counter() - started) / sum(done)


def compare(report, label, target, rounds, theirs, ours):
    times = [(theirs(), ours()) for _ in range(rounds + 1)][1:]
    ratio, spread = speedup(*zip(*times, strict=True))
    rates = " / ".join(f"{1 / statistics.median(column):.3g}" for column in list(zip(*times, strict=True))[::-1])
    report.add(label, ratio, at_least=target, notes=f"{spread}; {rates} a second")


def gib_of(process):
    parent = psutil.Process(process.pid)
    return sum(one.memory_info().rss for one in (parent, *parent.children())) / 2**30


def completion_tokens(reply):
    return json.loads(reply)["usage"]["completion_tokens"]


def measure_chat(report, rounds):
    bodies = [
        {"model": chat.MODEL, "messages": [{"role": "user", "content": prompt}], "max_tokens": length, "temperature": 0}
        for prompt, length in chat.MANY
    ]
    stock = (
        BIN / "transformers",
        "serve",
        chat.MODEL,
        "--continuous-batching",
        "--dtype",
        "float32",
        "--device",
        "cpu",
    )

    def timed(port, other):
        def run():
            psutil.Process(other.pid).suspend()  # transformers serve keeps a core busy while it is idle
            try:
                return seconds_for(port, 16, "/v1/chat/completions", bodies, completion_tokens)
            finally:
                psutil.Process(other.pid).resume()

        return run

    with omni_serve(chat.MODEL) as (ours, process), running(*stock, "--host", "127.0.0.1") as (theirs, rival):
        label = "Chat, 16 clients, against transformers serve"
        compare(report, label, 4, rounds, timed(theirs, process), timed(ours, rival))
        report.add("Its memory, GiB", gib_of(process), at_most=3, notes=f"transformers serve: {gib_of(rival):.1f}")


def measure_embeddings(report, rounds):
    bodies = [{"input": text} for text in embeddings.texts(640)]

    def timed(port):
        return lambda: seconds_for(port, 32, "/v1/embeddings", bodies)

    with omni_serve(embeddings.MODEL) as (ours, _), running(sys.executable, __file__) as (theirs, _):
        compare(report, "Embeddings, 32 clients, against a plain route", 3, rounds, timed(theirs), timed(ours))


def offline():
    from omni_core import Omni

    omni = Omni(PICTURES, platform="cpu")
    return lambda bodies: len(omni.generate(bodies))


def measure_pictures(report, rounds):
    bodies = [{"seed": seed, "num_inference_steps": STEPS} for seed in range(16)]
    with omni_serve(PICTURES) as (port, _), Contender(offline) as alone:
        served = lambda: seconds_for(port, 8, "/v1/images/generations", bodies)  # noqa: E731
        compare(
            report,
            "Pictures, 8 clients, against offline",
            0.9,
            rounds,
            lambda: alone.time(bodies) / len(bodies),
            served,
        )


def measure_flood(report, rounds):
    with omni_serve(PICTURES, "--max-waiting-queue-length", 8) as (port, _):
        for name, times in asyncio.run(flood(port)).items():
            worst = statistics.quantiles(times, n=100)[98] * 1000
            report.add(
                f"Under a flood of 64 clients: {name}, 99th percentile, ms",
                worst,
                at_most=100,
                notes=f"of {len(times)}",
            )


async def flood(port):
    times = {"a rejection": [], "/health": []}

    async def do(client, seed):
        started = time.perf_counter()
        if (await client.call("/v1/images/generations", {"seed": seed, "num_inference_steps": STEPS}))[0] == 503:
            times["a rejection"].append(time.perf_counter() - started)

    flooding, watcher = asyncio.ensure_future(share(port, 64, range(10_000), do)), Client(port)
    while not flooding.done():
        started = time.perf_counter()
        assert (await watcher.call("/health"))[0] == 200
        times["/health"].append(time.perf_counter() - started)
        await asyncio.sleep(0.01)
    watcher.close()
    await flooding
    return times


def main():
    parts = {
        "chat": measure_chat,
        "embeddings": measure_embeddings,
        "pictures": measure_pictures,
        "flood": measure_flood,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--parts", nargs="+", default=list(parts), choices=parts)
    parser.add_argument("--port", type=int, help="Be the plain route.")
    options, report = parser.parse_args(), Report()
    if options.port:
        return plain_route(options.port)
    for name in options.parts:
        parts[name](report, options.rounds)
    report.finish()


if __name__ == "__main__":
    main()
