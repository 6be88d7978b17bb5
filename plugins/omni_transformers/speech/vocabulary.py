"""Whisper's special tokens, and the rules for which token may come next."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from omni_core import InvalidRequestError, SetupError
from omni_transformers.model.files import read_json

# Each changes what `generate` gives, unless it has this value.
_UNAPPLIED_SETTINGS = {
    "num_beams": 1,
    "compression_ratio_threshold": None,
    "condition_on_prev_tokens": False,
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
}


class Vocabulary:
    """What a model's `generation_config.json` says. Text tokens come first, then special ones, then timestamps."""

    def __init__(self, model: str) -> None:
        stored = read_json(model, "generation_config.json")
        if "no_timestamps_token_id" not in stored:
            raise SetupError(
                f"{model} has no generation_config.json that names Whisper's tokens; copy its base model's"
            )
        self.start: int = stored["decoder_start_token_id"]
        self.end = int(np.ravel(stored["eos_token_id"])[0])
        self.no_timestamps: int = stored["no_timestamps_token_id"]
        self.no_speech = self.no_timestamps - 1
        self.start_of_prompt: int = stored.get("prev_sot_token_id") or self.no_timestamps - 2
        self.first_timestamp = self.no_timestamps + 1
        # A model for English alone has neither languages nor tasks.
        self.languages: dict[str, int] = {
            name.strip("<|>"): token for name, token in stored.get("lang_to_id", {}).items()
        }
        tasks: dict[str, int] = stored.get("task_to_id", {})
        self.task = tasks.get(stored.get("task") or "transcribe")
        # These two are for a request that names no language.
        forced = _forced_tokens(model, stored)
        self.default_task = next((token for token in tasks.values() if token in forced), self.task)
        forced_language = next((code for code, token in self.languages.items() if token in forced), None)
        self.default_language: str | None = stored.get("language") or forced_language
        self.warnings = [
            f"{name} in the model's generation_config.json is not applied, so the text may differ from transformers'"
            for name, neutral in _UNAPPLIED_SETTINGS.items()
            if stored.get(name) not in (None, neutral)
        ]
        # A window has no speech if it passes both of these. The defaults are those of OpenAI's Whisper.
        self.no_speech_threshold: float = stored.get("no_speech_threshold") or 0.6
        self.logprob_threshold: float = stored.get("logprob_threshold") or -1
        self._never = stored.get("suppress_tokens") or []
        self._never_first = stored.get("begin_suppress_tokens") or []
        self._latest_first_timestamp: int | None = stored.get("max_initial_timestamp_index")

    def language_code(self, given: str | None) -> str | None:
        """The code for a language's name, code or locale. It is None if the language must be detected."""
        given = given or self.default_language
        if not given:
            return None if self.languages else "en"
        name = given.strip("<|> ").lower()
        code = TO_LANGUAGE_CODE.get(name) or name.replace("_", "-").partition("-")[0]
        known = list(self.languages) or ["en"]
        if code not in known:
            raise InvalidRequestError(f"language: this model does not know {given!r}; it has: {', '.join(known)}")
        return code

    def language_of(self, token: int) -> str:
        return next(code for code, own_token in self.languages.items() if own_token == token)

    def language_tokens(self, num_logits: int) -> np.ndarray:
        """For each token, whether it names a language."""
        return np.isin(np.arange(num_logits), list(self.languages.values()))

    def allowed_tokens(self, written: Sequence[int], has_timestamps: bool, num_logits: int) -> np.ndarray:
        """For each token, whether it may follow those of the window so far."""
        is_allowed = np.ones(num_logits, dtype=bool)
        is_allowed[self._never] = False
        if not written:
            is_allowed[self._never_first] = False
        if has_timestamps:
            self._apply_timestamp_rules(is_allowed, written)
        return is_allowed

    def prefer_timestamps(self, scores: Tensor, applies: Tensor) -> Tensor:
        """In the rows to which it applies, rule out all other tokens if the timestamps together are likelier than any.

        Neighbouring timestamps share their probability, so a single one would seldom win.
        """
        others, timestamps = scores[:, : self.first_timestamp], scores[:, self.first_timestamp :]
        timestamps_win = (timestamps.logsumexp(-1) > others.amax(-1)) & applies
        return torch.cat([others.masked_fill(timestamps_win[:, None], -torch.inf), timestamps], dim=1)

    def _apply_timestamp_rules(self, is_allowed: np.ndarray, written: Sequence[int]) -> None:
        """A segment is a timestamp, some text, and a later timestamp. The next one begins no earlier than that."""
        first = self.first_timestamp
        is_allowed[self.no_timestamps] = False
        if not written:
            is_allowed[:first] = False
            if self._latest_first_timestamp is not None:
                is_allowed[first + self._latest_first_timestamp + 1 :] = False
            return

        latest = max(written)
        has_closed = written[-1] >= first and len(written) > 1 and written[-2] < first
        if has_closed:
            is_allowed[: self.end] = False
            is_allowed[first:latest] = False
        elif written[-1] >= first:
            is_allowed[first:] = False
        else:
            is_allowed[first : latest + 1] = False


def _forced_tokens(model: str, stored: dict[str, Any]) -> list[int | None]:
    """The tokens of `forced_decoder_ids`, the older way to set a language and a task. The newer way overrides it."""
    if stored.get("language") or stored.get("task"):
        return []
    pairs = stored.get("forced_decoder_ids")
    if pairs is None:
        pairs = read_json(model, "config.json").get("forced_decoder_ids")
    return [token for _, token in pairs or ()]
