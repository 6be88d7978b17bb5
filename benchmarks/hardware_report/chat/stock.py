"""Runs the language model with transformers alone, to time its `generate` and to score another's replies."""

import time
from pathlib import Path

import torch
import transformers

from hardware_report.chat.timing import Arrival, Reply
from hardware_report.models.workloads import Requests, token_ids


class StockChat:
    """The stock model, on a device."""

    def __init__(self, folder: Path, dtype: str, device: torch.device) -> None:
        self._device = device
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        self._model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=getattr(torch, dtype)).to(device)

    @torch.inference_mode()
    def stream_replies(self, requests: Requests) -> list[Reply]:
        """Generate greedy replies as one batch. The prompts must be equally long, and so must the replies."""
        clock = _Clock()
        inputs = self._tokenizer([request["prompt"] for request in requests], return_tensors="pt").to(self._device)
        length = requests[0]["max_tokens"]
        sequences = self._model.generate(**inputs, max_new_tokens=length, do_sample=False, streamer=clock)
        replies = sequences[:, -length:].tolist()
        return [Reply(request, tokens, clock.arrivals[1:]) for request, tokens in zip(requests, replies, strict=True)]

    @torch.inference_mode()
    def logits_of(self, reply: Reply) -> torch.Tensor:
        """Return a row of logits for each token of a reply, given the prompt and the reply's own earlier tokens."""
        inputs = torch.tensor([token_ids(reply.request["prompt"]) + reply.tokens[:-1]], device=self._device)
        return self._model(inputs, use_cache=False, logits_to_keep=len(reply.tokens)).logits[0].float()


class _Clock(transformers.generation.BaseStreamer):
    """Notes when `generate` hands over the prompts, and then each step's tokens, which it has copied to the host."""

    def __init__(self) -> None:
        self.arrivals: list[Arrival] = []
        self._started = time.perf_counter()

    def put(self, value: torch.Tensor) -> None:
        self.arrivals.append(Arrival(time.perf_counter() - self._started, len(self.arrivals)))

    def end(self) -> None:
        pass
