"""One output of a chat request: its tokens, its noise and its text."""

from typing import Any

import torch

from omni_core import Logprob, Outcome, Output, Prepared, RunnerSpec
from omni_core.sdk import Probes
from omni_transformers.chat.detokenizer import TextStream
from omni_transformers.chat.logprobs import Spelling, distinct_spelling, spell
from omni_transformers.chat.sampling import Sampler
from omni_transformers.chat.token_tables import TokenTable, find_token


class Reply:
    def __init__(self, ticket: int, prepared: Prepared, tokenizer: Any, spec: RunnerSpec, probes: Probes) -> None:
        self._ticket, self._tokenizer, self._probes = ticket, tokenizer, probes
        prompt = prepared.payload
        # In a worker process each batch brings its own copy of these fields. The arrays made from them are far smaller.
        request = prepared.request.model_copy(update={"logit_bias": None, "stop_token_ids": None})
        self._request = request
        self.tokens = self._show_input(prompt.tokens)
        self._prompt_length = len(self.tokens)
        self._end_tokens, self._warnings = prompt.end_tokens, prompt.warnings
        self._stop_tokens = (prompt.stop_tokens or TokenTable(())).ids
        self._noise = spec.platform.noise(request.seed, request.generator_device, spec.device_index)
        rules = prompt.rules.processors(self.tokens, request.max_tokens, spec.platform.device(spec.device_index))
        self._sampler = Sampler(request, self._prompt_length, prompt.bias, rules)
        self._text = TextStream(tokenizer, request.stop or (), self.tokens if request.prompt else ())
        self._logprobs: list[Logprob] = []
        self.last_choice: tuple[int, Outcome] | None = None  # by its step's position: a retry must not draw again

    def choice_at(self, position: int) -> Outcome | None:
        """The outcome of the step that began at this position, if that step has chosen its token already."""
        if self.last_choice and self.last_choice[0] == position:
            return self.last_choice[1]
        return None

    def choose(self, logits: torch.Tensor, likeliest: int) -> Outcome:
        """Add the next token to the reply."""
        token = self._sampler.choose(logits, likeliest, self.tokens, lambda: self._exponential(logits))
        position = len(self.tokens)
        made = position + 1 - self._prompt_length
        is_end = token in self._end_tokens or find_token(self._stop_tokens, token) is not None
        is_full = made == self._request.max_tokens
        if self._request.logprobs is False:
            piece = self._add_text(token, is_end, is_full)
            logprobs: tuple[Logprob, ...] = ()
        else:
            piece, logprob = self._add_text_with_logprob(logits, token, is_end, is_full)
            logprobs = (logprob,)
        self._logprobs += logprobs
        output = None
        if is_end or is_full or self._text.stopped:
            output = self._output(token, has_stopped=is_end or self._text.stopped)
        else:
            self.tokens += self._show_input([token])
        progress = (made, self._request.max_tokens)
        return Outcome(self._ticket, position, progress, output, text=piece, logprobs=logprobs, carry=self.tokens[-1])

    def _output(self, last_token: int, has_stopped: bool) -> Output:
        return Output(
            text=self._text.text,
            token_ids=[*self.tokens[self._prompt_length :], last_token],
            logprobs=self._logprobs,
            prompt_tokens=self._prompt_length,
            finish_reason="stop" if has_stopped else "length",
            generator_device=self._noise.name,
            warnings=list(self._warnings),
            probe_data=self._probes.finish(self._ticket),
        )

    def _add_text(self, token: int, is_end: bool, is_full: bool) -> str:
        """An end token is no part of the text. A special one may still complete a stop string."""
        if is_end and not self._text.special_text(token):
            return self._text.add(None, last=True)
        return self._text.add(token, last=is_end or is_full)

    def _add_text_with_logprob(
        self, logits: torch.Tensor, token: int, is_end: bool, is_full: bool
    ) -> tuple[str, Logprob]:
        table = logits.log_softmax(0)
        count = 0 if self._request.logprobs is True else self._request.logprobs
        top = table.topk(min(count, len(table)))
        alternatives = dict(zip(top.indices.tolist(), top.values.tolist(), strict=True))
        spellings = {other: spell(other, self._text, self._tokenizer) for other in {token, *alternatives}}
        piece = self._add_text(token, is_end, is_full)
        if not is_end and not self._text.special_text(token):
            # So that the tokens join to the text, a character of several tokens belongs to the last of them.
            spellings[token] = Spelling(self._text.decoded, spellings[token].utf8)
        taken = {spellings[token].text}
        entries = []
        for other, logprob in alternatives.items():
            spelling = spellings[other]
            if other != token:
                spelling = distinct_spelling(other, spelling, taken, self._tokenizer)
                taken.add(spelling.text)
            entries.append(Logprob(other, spelling.text, logprob, bytes=tuple(spelling.utf8)))
        text, utf8 = spellings[token]
        return piece, Logprob(token, text, float(table[token]), tuple(entries), tuple(utf8))

    def _show_input(self, tokens: list[int]) -> list[int]:
        return list(self._probes.filter("on_step_input", self._ticket, {"input_ids": tokens})["input_ids"])

    def _exponential(self, like: torch.Tensor) -> torch.Tensor:
        times = self._noise.other(torch.Tensor.exponential_, torch.empty(like.shape, dtype=torch.float32))
        return self._probes.filter("on_draw", self._ticket, times.to(like.device))
