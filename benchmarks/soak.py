"""Mixed traffic on the simulated device, with disconnects, bad input, out-of-memory errors and killed workers."""

import argparse
import asyncio
import base64
import io
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path

import numpy as np
import psutil
from harness import Report
from loopback import BIN, Client, running, share
from PIL import Image

from omni_diffusers import tiny
from omni_transformers.tiny import save_encoder, save_language_model

CHAT, EMBED, DRAW, VIDEOS = "/v1/chat/completions", "/v1/embeddings", "/v1/images/generations", "/v1/videos"
SHORT = {"prompt": "a cat", "num_inference_steps": 1, "extra_params": {"max_sequence_length": 8}}
VARIANTS = 8
KINDS = {  # its share of the traffic, and its request for a variant
    "chat": (25, lambda v: (CHAT, {"messages": [{"role": "user", "content": "a" * v}], "seed": v, "max_tokens": 4})),
    "stream": (10, lambda v: (CHAT, KINDS["chat"][1](v)[1] | {"stream": True})),
    "embedding": (42, lambda v: (EMBED, {"input": ["text " * v + "."] * (1 + v % 2)})),
    "picture": (6, lambda v: (DRAW, {**SHORT, "size": "8x8", "seed": v})),
    "video": (0.5, lambda v: (VIDEOS, {**SHORT, "size": "16x16", "num_frames": 1, "seed": v})),
    "too large": (1.5, lambda v: (DRAW, {**SHORT, "size": "4096x4096"})),
    "bad": (
        10,
        lambda v: [(CHAT, {"messages": 1}), (EMBED, {"input": "a" * 999}), (DRAW, {**SHORT, "size": "9x9"})][v % 3],
    ),
    "disconnect": (5, lambda v: (CHAT, KINDS["chat"][1](v)[1] | {"max_tokens": 200, "stream": bool(v % 2)})),
}


def value_of(kind, content):
    if kind == "stream":
        assert content.endswith(b"data: [DONE]\n\n")
        events = [json.loads(line[6:]) for line in content.split(b"\n\n")[:-2]]
        return None if "error" in events[-1] else "".join(event["choices"][0]["delta"]["content"] for event in events)
    reply = json.loads(content)
    if kind == "picture":
        return np.asarray(Image.open(io.BytesIO(base64.b64decode(reply["data"][0]["b64_json"]))), int)
    return (
        reply["choices"][0]["message"]["content"]
        if kind == "chat"
        else np.array([i["embedding"] for i in reply["data"]])
    )


class Soak:
    def __init__(self, port, process):
        self.port, self.process = port, psutil.Process(process.pid)
        self.solo, self.jobs, self.outcomes, self.wrong = {}, [], Counter(), []

    async def ask(self, client, job):
        kind, variant = job
        path, body = KINDS[kind][1](variant)
        if kind == "disconnect":
            await client.send(path, body)
            await asyncio.sleep(0.02 * variant)
            self.outcomes["left"] += 1
            return client.close()
        status, content = await client.call(path, body)
        outcome = "ok" if status == 200 else json.loads(content)["error"]["code"]
        if status == 200 and kind == "video":
            self.jobs.append((json.loads(content)["id"], variant))
        elif status == 200 and kind not in ("bad", "too large"):
            if (value := value_of(kind, content)) is None:
                outcome = "device_lost"
            elif not self.is_like_solo(kind, variant, value):
                self.wrong.append(job)
        expected = {"bad": "invalid_request", "too large": "out_of_memory"}.get(kind, "ok")
        if outcome not in (expected, "queue_full", "device_lost"):
            self.wrong.append((job, content))
        self.outcomes[outcome] += 1
        if outcome == "queue_full":
            await asyncio.sleep(1)  # as Retry-After asks

    def is_like_solo(self, kind, variant, value):
        solo = self.solo.setdefault(("chat" if kind == "stream" else kind, variant), value)
        return (
            np.abs(solo - value).max() <= (1 if kind == "picture" else 1e-4)
            if isinstance(value, np.ndarray)
            else solo == value
        )

    async def settle(self):
        """Wait for every job and every worker. Returns the jobs that did not complete."""
        client, failed = Client(self.port), []
        while self.jobs:
            name, variant = self.jobs.pop(0)
            while (job := json.loads((await client.call(f"{VIDEOS}/{name}"))[1])).get("status") in (
                "queued",
                "in_progress",
            ):
                await asyncio.sleep(0.2)
            if job.get("status") != "completed":
                failed.append(job)
            elif not self.is_like_solo("video", variant, (await client.call(f"{VIDEOS}/{name}/content"))[1]):
                self.wrong.append(job)
        client.close()
        await self.until_healthy()
        return failed

    async def until_healthy(self):
        client = Client(self.port)
        async with asyncio.timeout(120):
            while json.loads((await client.call("/health"))[1])["status"] != "ok":
                await asyncio.sleep(0.2)
        client.close()

    async def kill_workers(self, count, total):
        chance = random.Random(1)
        for kill in range(count):
            while self.outcomes.total() < total * (kill + 1) / (count + 2):
                await asyncio.sleep(0.05)
            await self.until_healthy()  # so that it is a serving worker that dies
            chance.choice(self.process.children()).kill()
            await asyncio.sleep(1)

    async def levels(self):
        await asyncio.sleep(1)
        family = [self.process, *self.process.children()]
        measures = {
            "Memory": lambda p: p.memory_info().rss,
            "Threads": psutil.Process.num_threads,
            "File handles": psutil.Process.num_fds,
        }
        return {name: sum(map(measure, family)) for name, measure in measures.items()}


def traffic(count, seed):
    chance = random.Random(seed)
    return [
        (kind, chance.randrange(VARIANTS))
        for kind in chance.choices(list(KINDS), [w for w, _ in KINDS.values()], k=count)
    ]


async def soak(run, count, kills):
    for job in [(kind, variant) for kind in ("chat", "embedding", "picture", "video") for variant in range(VARIANTS)]:
        await share(run.port, 1, [job], run.ask)
        assert not await run.settle()
    await share(run.port, 64, traffic(600, 0), run.ask)
    assert not await run.settle()
    warm, started = await run.levels(), time.monotonic()
    run.outcomes.clear()
    await asyncio.gather(share(run.port, 64, traffic(count, 1), run.ask), run.kill_workers(kills, count))
    report, accepted, unfinished = Report(), len(run.jobs), await run.settle()
    lost = [job for job in unfinished if job.get("status") != "failed"]
    notes = f"{dict(run.outcomes)} in {time.monotonic() - started:.0f} s"
    report.add("Requests without exactly one outcome", abs(count - run.outcomes.total()), at_most=0, notes=notes)
    report.add("Wrong answers", len(run.wrong), at_most=0, notes=str(run.wrong[:2])[:200] if run.wrong else "")
    report.add(
        "Jobs lost", len(lost), at_most=0, notes=f"of {accepted}; {len(unfinished) - len(lost)} failed with a cause"
    )
    for name, level in (await run.levels()).items():
        report.add(f"{name}, over the warm level", level / warm[name], at_most=1.05, notes=f"{level} / {warm[name]}")
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--kills", type=int, default=10)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = [save_language_model("llama", folder / "chat"), save_encoder("bert", folder / "embedding")]
        models += [tiny.save_tiny(build, folder / build.__name__) for build in (tiny.flux, tiny.wan)]
        flags = [
            "--platform",
            "sim",
            "--sim-memory",
            "24MB",
            "--max-waiting-queue-length",
            48,
            "--data-dir",
            folder / "data",
        ]
        with running(BIN / "omni", "serve", *models, *flags, "--max-generated-image-size", 4096**2) as server:
            report = asyncio.run(soak(Soak(*server), options.requests, options.kills))
    report.finish()


if __name__ == "__main__":
    main()
