"""The tokens of one job, which every stage of a pipeline keeps."""

import hashlib
from array import array
from collections.abc import Sequence
from typing import NamedTuple

from omni_core import Lora
from omni_transformers.attention.packing import Span
from omni_transformers.vision.inputs import PictureInputs


class NextToken(NamedTuple):
    """The `carry` of a job: the token that its last step sampled."""

    position: int
    token: int


class TokenSequence:
    """A prompt, followed by the tokens that have been sampled so far."""

    def __init__(
        self,
        prompt: list[int],
        cache_salt: str | None,
        pictures: PictureInputs | None = None,
        loras: Sequence[Lora] = (),
    ) -> None:
        self.tokens = list(prompt)  # a copy, as the outputs of one request share its prompt
        self.prompt_length = len(prompt)
        self.cached_tokens = 0  # of the prompt, those that it has not had to compute
        self.pictures = pictures
        self.loras = loras
        self.needs_prompt_logprobs = False  # whether it wants the prompt's logprobs, so that it may skip none of it
        self.is_paged = True  # false if it takes the plain path beside sequences that do not
        self.was_suspended = False
        self.skipped_to = 0  # the position up to which it has taken cached pages
        self.offered_to = 0  # the furthest position that the first stage has proposed to skip to
        self.checkpoints: tuple[int, ...] = ()  # where its recurrent states are to be saved for other prompts
        self.has_long_rope = False
        self._first_key = hashlib.sha256(
            repr((cache_salt, loras)).encode() + (pictures.key if pictures else b"")
        ).digest()
        self._keys: list[bytes] = []

    def add(self, sampled: NextToken) -> None:
        self.tokens[sampled.position :] = [sampled.token]  # unlike `append`, this does no harm when a step is retried

    def span(self, ticket: int, start: int, end: int) -> Span:
        """The tokens that its job computes in one step."""
        length = self.prompt_length
        needs_prompt_logprobs = self.needs_prompt_logprobs and start < length - 1 and len(self.tokens) == length
        known = (self.tokens, length, needs_prompt_logprobs, self.pictures)
        return Span(ticket, start, end, *known, loras=self.loras, checkpoints=self.checkpoints)

    def switch_to_long_rope(self) -> None:
        """Note that it has other rotary frequencies from now on, and so shares no page with a short sequence."""
        self.has_long_rope = True
        self._first_key = hashlib.sha256(self._first_key).digest()
        self._keys.clear()

    def page_keys(self, num_pages: int, page_size: int) -> list[bytes]:
        """A key for each of the first pages. It is a hash of the salt, adapters, pictures and tokens up to its end."""
        while len(self._keys) < num_pages:
            start = len(self._keys) * page_size
            previous_key = self._keys[-1] if self._keys else self._first_key
            page = array("q", self.tokens[start : start + page_size])
            self._keys.append(hashlib.sha256(previous_key + page.tobytes()).digest())
        return self._keys[:num_pages]

    def suspend(self) -> None:
        """Note that its pages are gone."""
        self.was_suspended = True
        self.skipped_to = 0
        self.offered_to = 0
