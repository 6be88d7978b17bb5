"""The requests that each model is given. Importing this module loads no torch."""

import random
import string
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

Requests = list[dict[str, Any]]

MODELS = {
    "chat": "A language model like Llama 3.1 8B",
    "embedding": "An encoder like BERT-large",
    "sd": "A UNet like Stable Diffusion 1.5's",
    "flux": "A transformer like FLUX.1-dev's",
    "wan": "A video transformer like Wan2.1 14B's",
}

MAX_MODEL_LEN = 2048  # it keeps the KV cache of a small model from taking much of the device

_SENTENCE = "a lighthouse on a cliff at dawn with gulls over a calm sea "

# The CPU must repeat these, and check each op, so they are small even for models of the full size.
_PARITY_FIELDS = {
    "sd": {"width": 128, "height": 128},
    "flux": {"width": 128, "height": 128, "extra_params": {"max_sequence_length": 32}},
    "wan": {"width": 64, "height": 64, "num_frames": 5, "extra_params": {"max_sequence_length": 32}},
}
_SMALL_PICTURE = {"width": 64, "height": 64}
_SPEED_FIELDS = {
    "sd": {"width": 512, "height": 512, "num_inference_steps": 20},
    "flux": {"width": 1024, "height": 1024, "num_inference_steps": 12},
    "wan": {"width": 832, "height": 480, "num_frames": 9, "num_inference_steps": 4},
}

_PROMPT_VOCABULARY = 8000  # the small model has no more tokens than this
_OTHER_SEEDS = 1000


@dataclass(frozen=True)
class ChatLoad:
    """Chats that are sent at the same moment."""

    num_chats: int
    prompt_tokens: int
    reply_tokens: int
    temperature: float = 0  # 0 or 1
    top_p: float = 1
    is_seeded: bool = False

    @property
    def is_sampled(self) -> bool:
        return self.temperature > 0

    @property
    def name(self) -> str:
        parts = ["1 chat" if self.num_chats == 1 else f"{self.num_chats} chats"]
        if self.is_sampled:
            parts.append("sampled")
        if self.top_p < 1:
            parts.append(f"top_p {self.top_p}")
        if self.is_seeded:
            parts.append("seeded")
        return ", ".join(parts)

    @property
    def about(self) -> str:
        return f"distinct prompts of {self.prompt_tokens} tokens, with streamed replies of {self.reply_tokens}"

    def requests(self, round_number: int) -> Requests:
        """Each load and round has random prompts of its own, so that none is found in the prefix cache."""
        generator = random.Random(f"{self.name}, round {round_number}")
        fields = {"max_tokens": self.reply_tokens, "temperature": self.temperature, "top_p": self.top_p, "top_k": 0}
        requests = []
        for number in range(self.num_chats):
            prompt = token_text(generator.choices(range(_PROMPT_VOCABULARY), k=self.prompt_tokens))
            request = {"prompt": prompt, "ignore_eos": True, **fields}
            if self.is_seeded:
                request["seed"] = number
            requests.append(request)
        return requests


def chat_loads(size: str) -> list[ChatLoad]:
    """Greedy loads of three sizes, and then the largest with sampling. A full chat's mean context is 1,024 tokens."""
    counts, lengths = ((1, 32, 128), (960, 128)) if size == "full" else ((1, 4, 8), (64, 32))
    greedy = [ChatLoad(count, *lengths) for count in counts]
    sampled = [ChatLoad(counts[-1], *lengths, temperature=1, top_p=top_p) for top_p in (1, 0.9)]
    return greedy + sampled


def token_text(tokens: Iterable[int]) -> str:
    """Spell tokens as the timed language model's tokenizer does: a word for each, such as t17."""
    return " ".join(f"t{token}" for token in tokens)


def token_ids(text: str) -> list[int]:
    """The tokens of a text that `token_text` or the timed language model has written."""
    return [int(word.removeprefix("t")) for word in text.split()]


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
    if name == "embedding":
        return _passages(count=512 if is_full else 32)

    fields = _SPEED_FIELDS[name] if is_full else _PARITY_FIELDS[name] | _SMALL_PICTURE | {"num_inference_steps": 3}
    count = 2 if name == "wan" else 4
    about = f"{fields['width']}x{fields['height']}, {fields['num_inference_steps']} steps"
    if name == "wan":
        about = f"{fields['num_frames']} frames of {about}"
    requests = [{"prompt": _text(20 + seed), "seed": seed, **fields} for seed in range(count)]
    return f"{about}; stock takes them as one batch", requests


def unrelated_request(request: dict[str, Any]) -> dict[str, Any]:
    """A request of the same size that has another answer: a picture's with another seed, or another text to embed."""
    if "seed" in request:
        return request | {"seed": request["seed"] + _OTHER_SEEDS}
    return request | {"input": _shifted(request["input"], 13)}


def _passages(count: int) -> tuple[str, Requests]:
    requests = [{"input": _shifted(_text(16 + (112 + number * 37) % 240), number % 26)} for number in range(count)]
    return "texts of 16 to 256 tokens; stock takes them in batches of 32, sorted by length", requests


def _shifted(text: str, places: int) -> str:
    """Move each letter along the alphabet, which makes a text of other tokens."""
    letters = string.ascii_lowercase
    return text.translate(str.maketrans(letters, letters[places:] + letters[:places]))


def _text(length: int) -> str:
    """A text of so many characters, each of which is a token of the report's models."""
    return (_SENTENCE * (length // len(_SENTENCE) + 1))[:length]
