"""The requests that each model is given. Importing this module loads no torch."""

from typing import Any

Requests = list[dict[str, Any]]

MODELS = {
    "chat": "A language model like Llama 3.1 8B",
    "embedding": "An encoder like BERT-large",
    "sd": "A UNet like Stable Diffusion 1.5's",
    "flux": "A transformer like FLUX.1-dev's",
    "wan": "A video transformer like Wan2.1 14B's",
}

_SENTENCE = "a lighthouse on a cliff at dawn with gulls over a calm sea "

# The CPU must repeat these, and check each op, so they are small even for models of the full size.
_PARITY_FIELDS = {
    "sd": {"width": 128, "height": 128},
    "flux": {"width": 128, "height": 128, "extra_params": {"max_sequence_length": 32}},
    "wan": {"width": 64, "height": 64, "num_frames": 5, "extra_params": {"max_sequence_length": 32}},
}
_SMALL_PICTURE = {"width": 64, "height": 64}
_SPEED_FIELDS = {
    "sd": {"width": 512, "height": 512, "num_inference_steps": 10},
    "flux": {"width": 1024, "height": 1024, "num_inference_steps": 6},
    "wan": {"width": 832, "height": 480, "num_frames": 9, "num_inference_steps": 4},
}


def parity_request(name: str, size: str) -> dict[str, Any]:
    """The one request that parity compares."""
    if name == "chat":
        return {"prompt": _text(24), "seed": 0, "max_tokens": 4, "ignore_eos": True}
    if name == "embedding":
        return {"input": _text(100)}
    request = {"prompt": _text(20), "seed": 0, "num_inference_steps": 2, **_PARITY_FIELDS[name]}
    if size == "small":
        request |= _SMALL_PICTURE
    return request


def speed_requests(name: str, size: str) -> tuple[str, Requests]:
    """A description of the requests that are timed together, and the requests. The first is also timed alone."""
    is_full = size == "full"
    if name == "chat":
        return _chats(count=32, longest_reply=48) if is_full else _chats(count=8, longest_reply=16)
    if name == "embedding":
        return _passages(count=512 if is_full else 32)

    fields = _SPEED_FIELDS[name] if is_full else _PARITY_FIELDS[name] | _SMALL_PICTURE | {"num_inference_steps": 3}
    count = 2 if name == "wan" else 4
    about = f"{fields['width']}x{fields['height']}, {fields['num_inference_steps']} steps"
    if name == "wan":
        about = f"{fields['num_frames']} frames of {about}"
    requests = [{"prompt": _text(20 + seed), "seed": seed, **fields} for seed in range(count)]
    return f"{about}; stock takes them as one batch", requests


def _chats(count: int, longest_reply: int) -> tuple[str, Requests]:
    requests = []
    for number in range(count):
        reply_length = longest_reply * (4 - number % 4) // 4
        prompt = _text(32 + number * 37 % 224)
        requests.append({"prompt": prompt, "max_tokens": reply_length, "temperature": 0, "ignore_eos": True})
    about = f"prompts of 32 to 256 tokens, with greedy replies of {longest_reply // 4} to {longest_reply}"
    return f"{about}; stock generates them as one padded batch", requests


def _passages(count: int) -> tuple[str, Requests]:
    requests = [{"input": _text(16 + (112 + number * 37) % 240)} for number in range(count)]
    return "texts of 16 to 256 tokens; stock takes them in batches of 32, sorted by length", requests


def _text(length: int) -> str:
    """A text of so many characters, each of which is a token of the report's models."""
    return (_SENTENCE * (length // len(_SENTENCE) + 1))[:length]
