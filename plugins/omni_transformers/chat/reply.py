"""The state of one reply while it is generated: its noise, its sampler, its text and its logprobs."""

from collections.abc import Sequence
from functools import partial

from transformers import PreTrainedTokenizerBase

from omni_core import ChatRequest, FinishReason, Logprob, Output, Prepared, RunnerSpec
from omni_core.sdk import Probes
from omni_transformers.chat.batch_sampler import Choice
from omni_transformers.chat.detokenizer import Detokenizer
from omni_transformers.chat.logprobs import StepLogprobs
from omni_transformers.chat.prompt import Prompt
from omni_transformers.chat.sampler import Sampler, SamplingParams
from omni_transformers.chat.sampling_noise import ReplyNoise


class Reply:
    """One output of a chat request. The runner holds its tokens, and passes them in where they are needed.

    It keeps no reference to the request. In a worker process each batch brings its own copy of that, and a
    `logit_bias` can be large.
    """

    def __init__(
        self,
        ticket: int,
        prepared: Prepared[ChatRequest, Prompt],
        prompt_tokens: Sequence[int],
        tokenizer: PreTrainedTokenizerBase,
        spec: RunnerSpec,
    ) -> None:
        request = prepared.request
        prompt = prepared.payload
        assert request.max_tokens is not None  # the preparer has filled it in
        assert request.seed is not None  # and the engine this

        self.max_tokens = request.max_tokens
        self.num_tokens = 0
        self.finish_reason: FinishReason | None = None  # None until the reply has ended
        self._prompt_length = len(prompt_tokens)
        self._eos_token_ids = prompt.eos_token_ids
        self._stop_token_ids = prompt.stop_token_ids
        self._warnings = prompt.warnings

        source = spec.platform.noise(request.seed, request.generator_device, spec.device_index)
        self._noise = ReplyNoise(source, partial(Probes(spec.probes).filter, "on_draw", ticket))
        processors = prompt.rules.processors(prompt_tokens, self.max_tokens, spec.platform.device(spec.device_index))
        params = SamplingParams.of(request)
        self.sampler = Sampler(params, self._prompt_length, prompt.logit_bias, processors, self._noise)

        # The reply to a bare prompt continues its text, whereas a reply in a conversation begins a new one.
        context = prompt_tokens if request.prompt else ()
        self._detokenizer = Detokenizer(tokenizer, request.stop or (), context)
        self._logprobs: list[Logprob] = []
        self.num_alternatives: int | None = None  # for each token's logprobs; None if it wants no logprobs
        if request.logprobs is not False:
            self.num_alternatives = 0 if request.logprobs is True else request.logprobs

    def add(self, choice: Choice) -> tuple[str, tuple[Logprob, ...]]:
        """Add a token that was chosen, and return the text and the logprobs to stream for it."""
        token = choice.token
        self.num_tokens += 1
        self._noise.use_up()
        if self.num_alternatives is None:
            return self._add_text(token), ()

        alternatives = dict(choice.alternatives[: self.num_alternatives])
        step = StepLogprobs(token, choice.logprob, alternatives, self._detokenizer)
        text = self._add_text(token)
        if not self._is_end_token(token) and not self._detokenizer.special_text(token):
            # So that the tokens join to the text, a character of several tokens belongs to the last of them.
            step.set_text(self._detokenizer.last_decoded)
        logprob = step.logprob()
        self._logprobs.append(logprob)
        return text, (logprob,)

    def output(self, sequence: list[int]) -> Output:
        """Return the reply once it has ended. `sequence` is the prompt and all the tokens that were added."""
        assert self.finish_reason is not None
        return Output(
            text=self._detokenizer.text,
            token_ids=sequence[self._prompt_length :],
            logprobs=self._logprobs,
            prompt_tokens=self._prompt_length,
            finish_reason=self.finish_reason,
            generator_device=self._noise.source.name,
            warnings=list(self._warnings),
        )

    def _add_text(self, token: int) -> str:
        """Decode the token, decide whether it ends the reply, and return the text that can now be shown."""
        is_end_token = self._is_end_token(token)
        is_full = self.num_tokens == self.max_tokens
        if is_end_token and not self._detokenizer.special_text(token):
            # An end token is no part of the text. A special one is never shown, and may still complete a stop string.
            text = self._detokenizer.add(None, is_last=True)
        else:
            text = self._detokenizer.add(token, is_last=is_end_token or is_full)

        if is_end_token or self._detokenizer.found_stop_string:
            self.finish_reason = "stop"
        elif is_full:
            self.finish_reason = "length"
        return text

    def _is_end_token(self, token: int) -> bool:
        if token in self._eos_token_ids:
            return True
        return self._stop_token_ids is not None and token in self._stop_token_ids
