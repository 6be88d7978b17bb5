"""One output of a chat request: its tokens, its noise and its text."""

from typing import Any

import torch

from omni_core import Logprob, Outcome, Output, Prepared, RunnerSpec
from omni_core.probe import Probes
from omni_transformers._sampling import adjust, adjusts_logits, sample
from omni_transformers._text import TextStream


class Reply:
    def __init__(self, ticket: int, prepared: Prepared, tokenizer: Any, spec: RunnerSpec, probes: Probes) -> None:
        self._ticket, self._tokenizer, self._probes = ticket, tokenizer, probes
        self.request = request = prepared.request
        self.tokens = self._show_input(prepared.payload.tokens)
        self._prompt_length, self._end_tokens = len(self.tokens), prepared.payload.end_tokens
        self._noise = spec.platform.noise(request.seed, request.generator_device, spec.device_index)
        self._text = TextStream(tokenizer, request.stop or (), self.tokens if request.prompt else ())
        self._logprobs: list[Logprob] = []
        self.takes_likeliest = not (request.temperature or adjusts_logits(request))
        self.last_choice: tuple[int, Outcome] | None = None  # by its step's position: a retry must not draw again

    def choice_at(self, position: int) -> Outcome | None:
        return self.last_choice[1] if self.last_choice and self.last_choice[0] == position else None

    def choose(self, logits: torch.Tensor, likeliest: int) -> Outcome:
        request, token = self.request, likeliest
        if not self.takes_likeliest:
            scores = adjust(logits, request, self.tokens, self._prompt_length) if adjusts_logits(request) else logits
            token = sample(scores, request, lambda: self._exponential(logits))
        logprobs = () if request.logprobs is False else (self._logprob(logits, token),)
        self._logprobs += logprobs
        position, made = len(self.tokens), len(self.tokens) + 1 - self._prompt_length
        ends, is_full = token in self._end_tokens, made == request.max_tokens
        piece = self._text.add(None if ends else token, last=ends or is_full)
        output = None
        if ends or is_full or self._text.stopped:
            output = Output(
                text=self._text.text,
                token_ids=[*self.tokens[self._prompt_length :], token],
                logprobs=self._logprobs,
                prompt_tokens=self._prompt_length,
                finish_reason="stop" if ends or self._text.stopped else "length",
                generator_device=self._noise.name,
                probe_data=self._probes.finish(self._ticket),
            )
        else:
            self.tokens += self._show_input([token])
        progress = (made, request.max_tokens)
        return Outcome(self._ticket, position, progress, output, text=piece, logprobs=logprobs, carry=self.tokens[-1])

    def _show_input(self, tokens: list[int]) -> list[int]:
        return list(self._probes.filter("on_step_input", self._ticket, {"input_ids": tokens})["input_ids"])

    def _exponential(self, like: torch.Tensor) -> torch.Tensor:
        times = self._noise.other(torch.Tensor.exponential_, torch.empty(like.shape, dtype=torch.float32))
        return self._probes.filter("on_draw", self._ticket, times.to(like.device))

    def _logprob(self, logits: torch.Tensor, token: int) -> Logprob:
        table, alternatives = logits.log_softmax(0), 0 if self.request.logprobs is True else self.request.logprobs

        def entry(token: int, top: tuple[Logprob, ...] = ()) -> Logprob:
            return Logprob(token, self._tokenizer.decode([token]), float(table[token]), top)

        return entry(token, tuple(map(entry, table.topk(min(alternatives, len(table))).indices.tolist())))
