"""Requests that could harm the others on a server: each is as costly as the default limits let it be, or more."""

import base64
import io
import json
import random
from collections.abc import Callable
from dataclasses import dataclass

from PIL import Image

JSON = "application/json"
MULTIPART = "multipart/form-data; boundary=edge"
URLENCODED = "application/x-www-form-urlencoded"
VOCABULARY = 49_152  # of the chat model
LEFT = "left"  # in place of a status: the work is long, and the client leaves before its end
PICTURE = {"prompt": "a cat", "num_inference_steps": 2, "size": "16x16"}


@dataclass(frozen=True)
class Row:
    """One costly request, which is a row of the benchmark's table."""

    model: str  # a key of `neighbours.MODELS`
    path: str
    body: Callable[[], object]  # gives bytes, or what becomes JSON
    answers: tuple  # any other shows that the row did not test what it was meant to
    content_type: str = JSON
    copies: int = 1  # sent at the same time
    seconds: float = 10  # after which the client leaves

    def encoded(self):
        body = self.body()
        if isinstance(body, bytes):
            return body
        return json.dumps(body, separators=(",", ":")).encode()


def user(text):
    return [{"role": "user", "content": text}]


def data_url(picture):
    file = io.BytesIO()
    picture.save(file, "PNG", compress_level=1)
    return f"data:image/png;base64,{base64.b64encode(file.getvalue()).decode()}"


def flat(width, height):
    return data_url(Image.new("1", (width, height)))


def noise(side):
    return data_url(Image.frombytes("RGB", (side, side), random.Random(0).randbytes(3 * side * side)))


def token_ids(inputs, length):
    generator = random.Random(0)
    return [[101, *generator.choices(range(1000, 30_000), k=length - 2), 102] for _ in range(inputs)]


def extreme_sampling():
    extremes = {"temperature": 1e39, "repetition_penalty": 1e39, "top_p": 0.9}
    return {"messages": user("Hello there"), "max_tokens": 4, **extremes}


def bias_for_many_prompts():
    return {"prompt": ["Once upon a time"] * 2048, "logit_bias": dict.fromkeys(range(VOCABULARY), -1)}


def near_misses_of_the_boundary():
    head = b'--edge\r\nContent-Disposition: form-data; name="image"; filename="a"\r\n\r\n'
    return head + b"\r\n--edge-x" * 3_000_000 + b"\r\n--edge--\r\n"


ROWS = {
    "extreme-sampling": Row("chat", "chat/completions", extreme_sampling, (200, 400)),
    "256-prompts": Row("chat", "completions", lambda: {"prompt": ["Once upon a time"] * 256}, (200, LEFT)),
    "bias-for-2048-prompts": Row("chat", "completions", bias_for_many_prompts, (200, LEFT)),
    "2m-floats": Row("chat", "completions", lambda: {"prompt": [1] + [0.5] * 2_000_000}, (400,)),
    "400k-floats": Row("chat", "completions", lambda: {"prompt": [1] + [0.5] * 399_000}, (400,)),
    "10m-lists": Row("chat", "chat/completions", lambda: {"messages": user("Hi"), "metadata": [[]] * 10**7}, (400,)),
    "1m-messages": Row("chat", "chat/completions", lambda: {"messages": user("") * 10**6}, (400,)),
    "32k-messages": Row("chat", "chat/completions", lambda: {"messages": user("Hello there " * 50) * 32_768}, (400,)),
    "30mb-of-escapes": Row("chat", "chat/completions", lambda: {"messages": user("\n" * 15_000_000 + "😀")}, (400,)),
    "30mb-of-spaces": Row("embed", "embeddings", lambda: {"input": " " * 30_000_000}, (200, 400)),
    "5m-token-ids": Row(
        "embed", "embeddings", lambda: {"input": token_ids(2048, 2700), "truncate_prompt_tokens": 16}, (200, LEFT)
    ),
    "16m-digits": Row("embed", "embeddings", lambda: {"input": [[1] * 8100] * 2048}, (400,), seconds=60),
    "40-large-bodies": Row(
        "embed", "embeddings", lambda: {"input": "a", "user": [[]] * 10**7}, (400, 503), copies=40, seconds=60
    ),
    "32k-outputs": Row(
        "tiny-chat", "completions", lambda: {"prompt": ["a"] * 2048, "n": 16, "stream": True}, (200, LEFT)
    ),
    "1m-logprobs": Row(
        "tiny-chat",
        "completions",
        lambda: {"prompt": ["a"] * 2048, "max_tokens": 23, "ignore_eos": True, "logprobs": 20},
        (200,),
        seconds=300,
    ),
    "thin-picture": Row(
        "pictures", "images/edits", lambda: {"prompt": "a cat", "image": flat(8, 200_000), "width": 16384}, (400,)
    ),
    "49mp-edits": Row(
        "pictures", "images/edits", lambda: PICTURE | {"image": flat(7000, 7000)}, (200, 503, LEFT), copies=24
    ),
    "31mb-picture": Row("pictures", "images/edits", lambda: PICTURE | {"image": noise(2780)}, (200, LEFT)),
    "30mb-urlencoded": Row(
        "pictures", "images/edits", lambda: b"prompt=" + b"%20" * 10**7, (400,), URLENCODED, seconds=60
    ),
    "30mb-multipart": Row("pictures", "images/edits", near_misses_of_the_boundary, (400, LEFT), MULTIPART),
    "limit-as-text": Row(
        "flux", "images/generations", lambda: PICTURE | {"extra_params": {"max_sequence_length": "40000"}}, (400,)
    ),
}
