"""Whisper's special tokens, and the rules for which token may come next."""

from collections.abc import Sequence

import numpy as np
from transformers.models.whisper.tokenization_whisper import LANGUAGES, TO_LANGUAGE_CODE

from omni_core import InvalidRequestError, SetupError
from omni_transformers.files import read_json

# Each changes what `generate` gives, unless it has this value.
_UNAPPLIED_SETTINGS = {
    "num_beams": 1,
    "no_speech_threshold": None,
    "logprob_threshold": None,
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
        self.task: int | None = stored.get("task_to_id", {}).get(stored.get("task") or "transcribe")
        self.default_language: str | None = stored.get("language")
        self.warnings = [
            f"{name} in the model's generation_config.json is not applied, so the text may differ from transformers'"
            for name, neutral in _UNAPPLIED_SETTINGS.items()
            if stored.get(name) not in (None, neutral)
        ]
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

    def likeliest_language(self, logits: np.ndarray) -> str:
        return max(self.languages, key=lambda code: logits[self.languages[code]])

    def allowed_scores(self, logits: np.ndarray, written: Sequence[int], has_timestamps: bool) -> np.ndarray:
        """A copy of the logits, with -inf for each token that may not follow those of the window so far."""
        scores = logits.copy()
        scores[self._never] = -np.inf
        if not written:
            scores[self._never_first] = -np.inf
        if has_timestamps:
            self._apply_timestamp_rules(scores, written)
        return scores

    def _apply_timestamp_rules(self, scores: np.ndarray, written: Sequence[int]) -> None:
        """A segment is a timestamp, some text, and a later timestamp. The next one begins no earlier than that."""
        first = self.first_timestamp
        scores[self.no_timestamps] = -np.inf
        if not written:
            scores[:first] = -np.inf
            if self._latest_first_timestamp is not None:
                scores[first + self._latest_first_timestamp + 1 :] = -np.inf
            return

        latest = max(written)
        has_closed = written[-1] >= first and len(written) > 1 and written[-2] < first
        if has_closed:
            scores[: self.end] = -np.inf
            scores[first:latest] = -np.inf
        elif written[-1] >= first:
            scores[first:] = -np.inf
        else:
            scores[first : latest + 1] = -np.inf
        # Neighbouring timestamps share their probability, so together they compete with the best other token.
        if np.logaddexp.reduce(scores[first:]) > scores[:first].max():
            scores[:first] = -np.inf


def language_name(code: str) -> str:
    return LANGUAGES.get(code, code)
