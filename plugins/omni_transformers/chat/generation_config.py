"""Reads a model's generation settings. Each one that changes `generate`'s tokens is applied, or named in a warning."""

from typing import Any

import torch
import transformers

from omni_core import model_file
from omni_core.sdk import describe
from omni_transformers.chat.logit_rules import NEUTRAL_RULES, LogitRules
from omni_transformers.loading import read_json

# In the tables below, each field comes with the value at which it has no effect.

# Defaults for the request fields of the same names.
_SAMPLING = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_OTHER_DEFAULTS = {"do_sample", "eos_token_id", "max_length", "max_new_tokens", "stop_strings"}
APPLIED_FIELDS = frozenset({*_SAMPLING, *_OTHER_DEFAULTS, *NEUTRAL_RULES})

# These need another decoding loop than one token from one pass, or depend on the clock or the device.
UNAPPLIED_FIELDS: dict[str, Any] = {
    "assistant_early_exit": None,
    "assistant_ensemble_weight": None,
    "constraints": None,
    "dola_layers": None,
    "force_bos_token_to_be_generated": False,
    "force_words_ids": None,
    "guidance_scale": 1,
    "is_assistant": False,
    "max_time": None,
    "num_beam_groups": 1,
    "num_beams": 1,
    "num_return_sequences": 1,
    "penalty_alpha": 0,
    "prompt_lookup_num_tokens": None,
    "speculation_type": None,
    "token_healing": False,
    "use_mtp": False,
    "watermarking_config": None,
}

HARMLESS_FIELDS = frozenset(
    {
        # Read only under one of the unapplied fields
        "assistant_confidence_threshold",
        "assistant_lookbehind",
        "diversity_penalty",
        "early_stopping",
        "length_penalty",
        "low_memory",
        "max_matching_ngram_size",
        "num_assistant_tokens",
        "num_assistant_tokens_schedule",
        "target_lookbehind",
        # Speed and memory
        "cache_config",
        "cache_implementation",  # but for a quantized cache, which gets a warning
        "compile_config",
        "continuous_batching_config",
        "disable_compile",
        "max_cache_len",
        "prefill_chunk_size",
        "use_cache",
        # What `generate` returns beside the tokens
        "output_attentions",
        "output_hidden_states",
        "output_logits",
        "output_scores",
        "renormalize_logits",
        "return_dict_in_generate",
        # For empty prompts, padded batches and encoder-decoder models
        "bos_token_id",
        "decoder_start_token_id",
        "pad_token_id",
        "transformers_version",
    }
)

_LIBRARY_MAX_LENGTH = 20  # old versions of transformers wrote this default into every config


def installed_fields() -> set[str]:
    """The generation settings that the installed transformers knows."""
    return {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}


class GenerationDefaults:
    """What `generation_config.json` says or, as in transformers, `config.json` where a model has no such file."""

    def __init__(self, model: str, config: Any) -> None:
        text_config = config.get_text_config()
        if model_file(model, "generation_config.json"):
            self._file = "generation_config.json"
            stored = read_json(model, self._file)
        else:
            self._file = "config.json"
            stored = {name: value for name, value in read_json(model, self._file).items() if value is not None}
        self.end_tokens: list[int] = _as_list(stored.get("eos_token_id", getattr(text_config, "eos_token_id", None)))
        self.request_fields = _request_fields(stored)
        self._max_new_tokens: int | None = stored.get("max_new_tokens")
        self._max_length: int | None = stored.get("max_length")
        if self._max_length == _LIBRARY_MAX_LENGTH:
            self._max_length = None
        self.warnings = [self._warning(f"{name}={stored[name]!r}") for name in _unapplied(stored)]
        self.rules = self._working_rules(stored, text_config.vocab_size)

    def reply_limit(self, prompt_length: int, room: int) -> tuple[int, list[str]]:
        """The most tokens for a request that sets no `max_tokens`, and any warning about that."""
        if self._max_new_tokens:
            return min(room, self._max_new_tokens), []
        if not self._max_length:
            return room, []
        if self._max_length <= prompt_length:
            return room, [self._warning(f"max_length={self._max_length}, which the prompt exceeds,")]
        return min(room, self._max_length - prompt_length), []

    def _warning(self, setting: str) -> str:
        return f"{setting} in the model's {self._file} is not applied, so the reply may differ from transformers'"

    def _working_rules(self, stored: dict[str, Any], vocabulary: int) -> LogitRules:
        """Tries each rule now, so that one that transformers cannot apply gives a warning and fails no request."""
        working = {}
        for name, neutral in NEUTRAL_RULES.items():
            if not _is_set(stored.get(name), neutral):
                continue
            if name == "min_length" and stored.get("min_new_tokens") is not None:
                continue  # `generate` lets that one win
            try:
                LogitRules({name: stored[name]}, self.end_tokens).try_out(torch.zeros(vocabulary))
            except Exception as error:
                self.warnings.append(self._warning(f"{name} ({describe(error)})"))
            else:
                working[name] = stored[name]
        return LogitRules(working, self.end_tokens)


def _as_list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]


def _is_set(value: Any, neutral: Any) -> bool:
    return value not in (None, [], neutral)


def _request_fields(stored: dict[str, Any]) -> dict[str, Any]:
    fields: dict[str, Any] = {name: stored.get(name) or neutral for name, neutral in _SAMPLING.items()}
    if stored.get("do_sample") is False or stored.get("temperature") == 0:
        fields["temperature"] = 0.0
    stops = [stop for stop in _as_list(stored.get("stop_strings")) if stop]
    if stops:
        fields["stop"] = stops
    return fields


def _unapplied(stored: dict[str, Any]) -> list[str]:
    """The stored fields that would change tokens. One that a later transformers adds is taken to be such a field."""
    unknown = installed_fields() - APPLIED_FIELDS - HARMLESS_FIELDS
    neutral_values = dict.fromkeys(unknown) | UNAPPLIED_FIELDS
    names = [name for name, neutral in neutral_values.items() if _is_set(stored.get(name), neutral)]
    if stored.get("cache_implementation") == "quantized":
        names.append("cache_implementation")
    return sorted(names)
