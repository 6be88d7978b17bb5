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
DROPPED = "dropped"  # in place of a status: the server closed the connection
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
    is_raw: bool = False  # the body is all that the client sends, so it stands for the headers too
    reads: bool = True  # if not, the client takes no byte of the answer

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


def silent_flac(rate, seconds, channels=1, stated_seconds=None):
    """A valid FLAC file as a data URL. Each 15 bytes or so hold 65,535 samples, and the header may state any length."""
    frame_size = min(round(rate * seconds), 2**16 - 1)
    form = rate << 44 | (channels - 1) << 41 | 15 << 36 | round(rate * (stated_seconds or seconds))
    parts = [b"fLaC\x80\0\0\x22", 2 * frame_size.to_bytes(2), bytes(6), form.to_bytes(8), bytes(16)]
    for index in range(round(rate * seconds) // frame_size):
        number = chr(index).encode(errors="surrogatepass")
        header = bytes([0xFF, 0xF8, 0x70, (channels - 1) << 4 | 8]) + number + (frame_size - 1).to_bytes(2)
        parts.append(with_crc(with_crc(header, 0x107) + bytes(3 * channels), 0x18005))
    return f"data:audio/flac;base64,{base64.b64encode(b''.join(parts)).decode()}"


def with_crc(data, polynomial):
    width = polynomial.bit_length() - 1
    remainder = int.from_bytes(data) << width
    while remainder.bit_length() > width:
        remainder ^= polynomial << (remainder.bit_length() - width - 1)
    return data + remainder.to_bytes(width // 8)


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


def recording(*form, answers, copies=1, **header):
    def body():
        return {"file": silent_flac(*form, **header)}

    return Row("speech", "audio/transcriptions", body, answers, copies=copies, seconds=30)


def thin_chat_picture():
    return {"messages": user([{"type": "image_url", "image_url": {"url": flat(1, 1500)}}]), "max_tokens": 1}


def many_patterns():
    schema = {"type": "object", "patternProperties": {f"^k{index}_": {} for index in range(400)}}
    return {"messages": user("Hi"), "max_tokens": 4, "guided_json": schema}


def unfinished_headers(size):
    return b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nX-Filler: " + b"a" * size


def long_stream():
    return {"prompt": ["a"] * 64, "max_tokens": 120, "ignore_eos": True, "logprobs": 5, "stream": True}


def echo_with_logprobs():
    return {"prompt": [100] * 4000, "echo": True, "logprobs": 20, "n": 16, "max_tokens": 1}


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
    "16hz-flac": recording(16, 4096, answers=(400,)),
    "understated-flacs": recording(16_000, 3590, stated_seconds=1, answers=(200, 503, LEFT), copies=10),
    "655khz-flacs": recording(655_350, 600, 8, stated_seconds=1, answers=(400,), copies=2),
    "thin-chat-picture": Row("vision", "chat/completions", thin_chat_picture, (400,)),
    "400-patterns": Row("tiny-chat", "chat/completions", many_patterns, (200, 400), seconds=60),
    "100mb-header": Row("tiny-chat", "", lambda: unfinished_headers(10**8), (431,), is_raw=True),
    "silent-clients": Row("tiny-chat", "", bytes, (DROPPED,), copies=260, seconds=90, is_raw=True),
    "half-a-header": Row(
        "tiny-chat", "", lambda: unfinished_headers(9), (DROPPED,), copies=260, seconds=90, is_raw=True
    ),
    "non-reading-clients": Row("tiny-chat", "completions", long_stream, (LEFT,), copies=8, seconds=30, reads=False),
    "echo-logprobs-n": Row("chat", "completions", echo_with_logprobs, (400,)),
}
