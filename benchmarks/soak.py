"""Sends mixed traffic to a server on the simulated device, with disconnects, bad input, oversized work and kills.

Every request must get exactly one outcome, every answer must equal the one that the request got alone, no accepted
video job may be lost, and the server's memory, threads and file handles must not grow.
"""

import argparse
import asyncio
import base64
import io
import json
import random
import tempfile
import time
import wave
from collections import Counter
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import psutil
from harness import Report
from loopback import BIN, Client, running, share
from PIL import Image

from omni_diffusers import tiny
from omni_transformers import tiny as tiny_text

CHAT = "/v1/chat/completions"
RESPONSES = "/v1/responses"
RERANK = "/v1/rerank"
CLASSIFY = "/classify"
TRANSCRIPTIONS = "/v1/audio/transcriptions"
EMBEDDINGS = "/v1/embeddings"
PICTURES = "/v1/images/generations"
VIDEOS = "/v1/videos"
RUN = "/v1/run"
SPEECH = "/v1/audio/speech"
ONE_STEP = {"prompt": "a cat", "num_inference_steps": 1, "extra_params": {"max_sequence_length": 8}}
BAD_REQUESTS = [
    (CHAT, {"model": "chat", "messages": 1}),
    (EMBEDDINGS, {"input": "", "dimensions": 999}),
    (PICTURES, ONE_STEP | {"size": "9x9"}),
    (RESPONSES, {"model": "chat", "input": "a", "structured_outputs": {"regex": "(a"}}),
    (RERANK, {"query": "a", "documents": [1]}),
    (TRANSCRIPTIONS, {"file": "data:audio/wav;base64,AAAA"}),
    (RUN, {"model": "labels", "input": "picture.png"}),
    (SPEECH, {"input": "a", "voice": "nobody"}),
]
NUM_VARIANTS = 8  # of each case
NUM_CLIENTS = 64
NUM_WARM_UP_REQUESTS = 600
# Each case's share of the traffic, in percent.
SHARES = {
    "chat": 14,
    "stream": 8,
    "structured": 5,
    "vision": 4,
    "embedding": 17,
    "rerank": 7,
    "classify": 7,
    "translation": 3,
    "beams": 1,
    "tags": 5,
    "labels": 3,
    "speech": 1,
    "transcription": 2,
    "picture": 6,
    "video": 0.5,
    "too large": 1.5,
    "bad": 10,
    "disconnect": 5,
}
EXPECTED_ERRORS = {"bad": "invalid_request", "too large": "out_of_memory"}
ALLOWED_ERRORS = ("queue_full", "device_lost")  # any request may meet these


def picture_file(variant):
    file = io.BytesIO()
    Image.new("L", (9, 9), 30 * variant).save(file, "PNG")
    return file.getvalue()


def audio_file(variant):
    file = io.BytesIO()
    with wave.open(file, "wb") as sound:
        sound.setparams((1, 2, 16000, 0, "NONE", ""))
        sound.writeframes((9000 * np.sin(np.arange(2000) / (2 + variant))).astype("<i2").tobytes())
    return file.getvalue()


def data_url(file):
    return "data:;base64," + base64.b64encode(file).decode()


@cache
def request_for(case, variant):
    """The path and the body of one variant of a case."""
    chat = {"model": "chat", "messages": [{"role": "user", "content": "a" * variant}], "seed": variant, "max_tokens": 4}
    texts = ["text " * variant + ".", "more"]
    source = [{"role": "user", "content": texts[0]}]
    picture = {"type": "image_url", "image_url": {"url": data_url(picture_file(variant))}}
    requests = {
        "chat": (CHAT, chat),
        "stream": (CHAT, chat | {"stream": True}),
        "structured": (RESPONSES, {"model": "chat", "input": "a", "seed": variant, "guided_regex": "[a-z]{4}"}),
        "vision": (CHAT, chat | {"model": "vision", "messages": [{"role": "user", "content": [picture]}]}),
        "rerank": (RERANK, {"query": "a", "documents": texts}),
        "classify": (CLASSIFY, {"model": "classify", "input": texts}),
        "transcription": (TRANSCRIPTIONS, {"file": data_url(audio_file(variant))}),
        "translation": (CHAT, chat | {"model": "translation", "messages": source, "temperature": 1}),
        "beams": (CHAT, chat | {"model": "beams", "messages": source}),
        "tags": (RUN, {"model": "tags", "input": texts, "parameters": {"ignore_labels": []}}),
        "labels": (RUN, {"model": "labels", "input": data_url(picture_file(variant))}),
        "speech": (SPEECH, {"input": texts[0], "seed": variant, "speed": 4, "response_format": "wav"}),
        "embedding": (EMBEDDINGS, {"input": ["text " * variant + "."] * (1 + variant % 2)}),
        "picture": (PICTURES, ONE_STEP | {"size": "8x8", "seed": variant}),
        "video": (VIDEOS, ONE_STEP | {"size": "16x16", "num_frames": 1, "seed": variant}),
        "too large": (PICTURES, ONE_STEP | {"size": "4096x4096"}),
        "bad": BAD_REQUESTS[variant % len(BAD_REQUESTS)],
        "disconnect": (CHAT, chat | {"max_tokens": 200, "stream": variant % 2 == 1}),
    }
    return requests[case]


def traffic(count, seed):
    """A random list of requests, each as its case and its variant."""
    generator = random.Random(seed)
    cases = generator.choices(list(SHARES), list(SHARES.values()), k=count)
    return [(case, generator.randrange(NUM_VARIANTS)) for case in cases]


def answer_in(case, content):
    """The text, pixels, samples or numbers in a successful response. It is None for a stream that ended in an error."""
    if case == "stream":
        return streamed_text(content)
    if case == "speech":
        with wave.open(io.BytesIO(content)) as sound:
            return np.frombuffer(sound.readframes(sound.getnframes()), "<i2") / 2**15
    reply = json.loads(content)
    if case in ("tags", "labels"):
        return np.array([each["score"] for item in reply["data"] for each in item["output"]])
    if case in ("chat", "vision", "translation", "beams"):
        return reply["choices"][0]["message"]["content"]
    if case == "structured":
        return reply["output"][0]["content"][0]["text"]
    if case == "transcription":
        return reply["text"]
    if case == "rerank":
        return np.array([item["relevance_score"] for item in reply["results"]])
    if case == "classify":
        return np.array([item["probs"] for item in reply["data"]])
    if case == "picture":
        file = base64.b64decode(reply["data"][0]["b64_json"])
        return np.asarray(Image.open(io.BytesIO(file)), int)
    return np.array([item["embedding"] for item in reply["data"]])


def streamed_text(content):
    *events, last_event = content.removesuffix(b"\n\n").split(b"\n\n")
    assert last_event == b"data: [DONE]"
    chunks = [json.loads(event.removeprefix(b"data: ")) for event in events if not event.startswith(b":")]
    if "error" in chunks[-1]:
        return None
    return "".join(chunk["choices"][0]["delta"]["content"] for chunk in chunks)


class Soak:
    """Sends requests to one server, and keeps count of what became of them."""

    def __init__(self, port, process):
        self.port = port
        self.outcomes = Counter()
        self.wrong = []  # the requests whose answer or error was not the expected one
        self.jobs = []  # the id and the variant of each accepted video job that has not been checked
        self._server = psutil.Process(process.pid)
        self._first_answers = {}  # by case and variant

    async def ask(self, client, request):
        case, variant = request
        path, body = request_for(case, variant)
        if case == "disconnect":
            await client.send(path, body)
            await asyncio.sleep(0.02 * variant)
            client.close()
            self.outcomes["left"] += 1
            return

        status, content = await client.call(path, body)
        outcome = self._check_response(case, variant, status, content)
        if outcome != EXPECTED_ERRORS.get(case, "ok") and outcome not in ALLOWED_ERRORS:
            self.wrong.append((request, content))
        self.outcomes[outcome] += 1
        if outcome == "queue_full":
            await asyncio.sleep(1)  # as Retry-After asks

    def _check_response(self, case, variant, status, content):
        """Check the answer in a response, and return the request's outcome: "ok", or an error's code."""
        if status != 200:
            return json.loads(content)["error"]["code"]
        if case == "video":
            self.jobs.append((json.loads(content)["id"], variant))
        elif case not in EXPECTED_ERRORS:
            answer = answer_in(case, content)
            if answer is None:
                return "device_lost"
            if not self._is_like_the_first(case, variant, answer):
                self.wrong.append((case, variant))
        return "ok"

    def _is_like_the_first(self, case, variant, answer):
        """Whether an answer equals the first one to the same request, which ran alone."""
        if case == "stream":
            case = "chat"
        first = self._first_answers.setdefault((case, variant), answer)
        if case == "picture":
            return np.abs(first - answer).max() <= 1
        if isinstance(first, np.ndarray):
            return first.shape == answer.shape and np.abs(first - answer).max() <= 1e-4
        return first == answer

    async def settle(self):
        """Wait for every video job and every worker. Returns the jobs that did not complete."""
        incomplete = []
        with closing(Client(self.port)) as client:
            while self.jobs:
                job_id, variant = self.jobs.pop(0)
                job = await wait_for_job(client, job_id)
                if job.get("status") != "completed":
                    incomplete.append(job)
                    continue
                _, video = await client.call(f"{VIDEOS}/{job_id}/content")
                if not self._is_like_the_first("video", variant, video):
                    self.wrong.append(job)
        await self._wait_until_healthy()
        return incomplete

    async def _wait_until_healthy(self):
        with closing(Client(self.port)) as client:
            async with asyncio.timeout(120):
                while True:
                    _, content = await client.call("/health")
                    if json.loads(content)["status"] == "ok":
                        return
                    await asyncio.sleep(0.2)

    async def kill_workers(self, num_kills, num_requests):
        """Kill a random worker again and again, at even intervals of the traffic."""
        generator = random.Random(1)
        for kill in range(1, num_kills + 1):
            while self.outcomes.total() < num_requests * kill / (num_kills + 2):
                await asyncio.sleep(0.05)
            await self._wait_until_healthy()  # so that it is a serving worker that dies
            generator.choice(self._server.children()).kill()
            await asyncio.sleep(1)

    async def resources(self):
        """What the server and its workers hold once they are idle."""
        await asyncio.sleep(1)
        processes = [self._server, *self._server.children()]
        return {
            "Memory": sum(process.memory_info().rss for process in processes),
            "Threads": sum(process.num_threads() for process in processes),
            "File handles": sum(process.num_fds() for process in processes),
        }


async def wait_for_job(client, job_id):
    """Return the job once it has ended, or the server's error if it does not know the job."""
    while True:
        _, content = await client.call(f"{VIDEOS}/{job_id}")
        job = json.loads(content)
        if job.get("status") not in ("queued", "in_progress"):
            return job
        await asyncio.sleep(0.2)


async def warm_up(soak):
    """Get each request's answer alone, and then bring the server's resources to their level under load."""
    for case in [case for case in SHARES if case not in ("stream", "disconnect", *EXPECTED_ERRORS)]:
        for variant in range(NUM_VARIANTS):
            await share(soak.port, 1, [(case, variant)], soak.ask)
            assert not await soak.settle()
    await share(soak.port, NUM_CLIENTS, traffic(NUM_WARM_UP_REQUESTS, seed=0), soak.ask)
    assert not await soak.settle()
    soak.outcomes.clear()


async def measure(soak, num_requests, num_kills):
    await warm_up(soak)
    warm = await soak.resources()
    started = time.monotonic()
    sending = share(soak.port, NUM_CLIENTS, traffic(num_requests, seed=1), soak.ask)
    await asyncio.gather(sending, soak.kill_workers(num_kills, num_requests))
    num_jobs = len(soak.jobs)
    incomplete = await soak.settle()
    num_failed = sum(1 for job in incomplete if job.get("status") == "failed")

    report = Report()
    miscounted = abs(num_requests - soak.outcomes.total())
    outcomes = f"{dict(soak.outcomes)} in {time.monotonic() - started:.0f} s"
    report.add("Requests without exactly one outcome", miscounted, at_most=0, notes=outcomes)
    examples = ", ".join(str(request) for request in soak.wrong[:2])
    report.add("Wrong answers", len(soak.wrong), at_most=0, notes=examples[:200])
    jobs = f"of {num_jobs}; {num_failed} failed with a cause"
    report.add("Jobs lost", len(incomplete) - num_failed, at_most=0, notes=jobs)
    for name, level in (await soak.resources()).items():
        report.add(f"{name}, over the warm level", level / warm[name], at_most=1.05, notes=f"{level} / {warm[name]}")
    return report


def save_searching_model(folder):
    """An encoder-decoder whose generation settings ask for beams."""
    path = tiny_text.save_encoder_decoder("bart", folder) / "generation_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"num_beams": 2}))
    return folder


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=100_000)
    parser.add_argument("--kills", type=int, default=100)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        models = [
            tiny_text.save_language_model("llama", folder / "chat"),
            tiny_text.save_encoder("bert", folder / "embedding"),
            tiny_text.save_vision_model("llava", folder / "vision"),
            tiny_text.save_classifier("bert", folder / "rerank", num_labels=1),
            tiny_text.save_classifier("bert", folder / "classify", num_labels=3),
            tiny_text.save_whisper(folder / "speech"),
            tiny_text.save_encoder_decoder("t5", folder / "translation"),
            save_searching_model(folder / "beams"),
            tiny_text.save_tagger("bert", folder / "tags"),
            tiny_text.save_picture_classifier(folder / "labels"),
            tiny_text.save_vits(folder / "voice"),
            tiny.save_tiny(tiny.flux, folder / "flux"),
            tiny.save_tiny(tiny.wan, folder / "wan"),
        ]
        flags = ["--platform", "sim", "--sim-memory", "24MB", "--data-dir", folder / "data"]
        flags += ["--tensor-parallel-size", 2]  # for the two language models
        flags += ["--served-model-name", ",".join(model.name for model in models)]
        flags += ["--max-waiting-queue-length", 48, "--max-generated-image-size", 4096**2]
        with running(BIN / "omni", "serve", *models, *flags) as (port, process):
            report = asyncio.run(measure(Soak(port, process), options.requests, options.kills))
    report.finish()


if __name__ == "__main__":
    main()
