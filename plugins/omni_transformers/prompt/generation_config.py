"""Reads a model's generation settings. Each one that changes `generate`'s tokens is applied, or named in a warning."""

from typing import Any

import transformers
from transformers import PreTrainedConfig

from omni_core.sdk import describe, model_file
from omni_transformers.model.files import read_json
from omni_transformers.sampling.logit_rules import NEUTRAL_RULES, LogitRules

# In the dicts below, each field comes with the value at which it has no effect.

# Defaults for the request fields of the same names.
_SAMPLING_FIELDS = {"temperature": 1.0, "top_p": 1.0, "top_k": 0, "min_p": 0.0, "repetition_penalty": 1.0}
_OTHER_DEFAULTS = {"do_sample", "eos_token_id", "max_length", "max_new_tokens", "stop_strings"}
APPLIED_FIELDS = frozenset({*_SAMPLING_FIELDS, *_OTHER_DEFAULTS, *NEUTRAL_RULES})

# These get a warning. They need a loop that does more than take one token from each pass, or they depend on the clock
# or the device.
UNAPPLIED_FIELDS: dict[str, object] = {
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

# These change no token, so they are passed over in silence.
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

_StoredSettings = dict[str, Any]  # as read from a JSON file
_LIBRARY_MAX_LENGTH = 20  # old versions of transformers wrote this default into every config


def installed_fields() -> set[str]:
    """Return the names of the generation settings that the installed transformers knows."""
    return {name for name in vars(transformers.GenerationConfig()) if not name.startswith("_")}


class GenerationDefaults:
    """What a model's `generation_config.json` says. As in transformers, `config.json` stands in if it has none."""

    def __init__(self, model: str, config: PreTrainedConfig) -> None:
        text_config = config.get_text_config(decoder=config.is_encoder_decoder or None)
        self._file_name, stored = _read_settings(model)
        eos_token_id = stored.get("eos_token_id", getattr(text_config, "eos_token_id", None))
        self.eos_token_ids: list[int] = [token for token in _as_list(eos_token_id) if token is not None]
        self.num_beams = 1
        if config.is_encoder_decoder:  # it translates or summarises, so by default it searches as `generate` does
            stored = {"do_sample": False, **stored}
            self.num_beams = 1 if stored["do_sample"] else stored.pop("num_beams", None) or 1
        starts = [
            stored.get("decoder_start_token_id"),
            getattr(config, "decoder_start_token_id", None),
            stored.get("bos_token_id"),
        ]
        self.decoder_start_token_id: int | None = next((token for token in starts if token is not None), None)
        self.request_fields = _request_fields(stored)  # the default for each field of a request, by its name

        self._max_new_tokens: int | None = stored.get("max_new_tokens")
        self._max_length: int | None = stored.get("max_length")
        if self._max_length == _LIBRARY_MAX_LENGTH:
            self._max_length = None
        self.states_length = bool(self._max_new_tokens or self._max_length)

        self.warnings = [self._not_applied(f"{name}={stored[name]!r}") for name in _unapplied_fields(stored)]
        self.rules = self._working_rules(stored, text_config.vocab_size)

    def max_tokens(self, prompt_length: int, room: int) -> tuple[int, list[str]]:
        """Return the default for `max_tokens`, which is at most `room`, and any warning about it."""
        if self._max_new_tokens:
            return min(room, self._max_new_tokens), []
        if not self._max_length:
            return room, []
        if self._max_length <= prompt_length:
            return room, [self._not_applied(f"max_length={self._max_length}, which the prompt exceeds,")]
        return min(room, self._max_length - prompt_length), []

    def _not_applied(self, setting: str) -> str:
        return f"{setting} in the model's {self._file_name} is not applied, so the reply may differ from transformers'"

    def _working_rules(self, stored: _StoredSettings, vocab_size: int) -> LogitRules:
        """Try each rule now, so that one that transformers cannot apply adds a warning and fails no request."""
        working = {}
        for name, neutral in NEUTRAL_RULES.items():
            if not _has_effect(stored.get(name), neutral):
                continue
            if name == "min_length" and stored.get("min_new_tokens") is not None:
                continue  # in `generate`, `min_new_tokens` overrides it
            try:
                LogitRules({name: stored[name]}, self.eos_token_ids).check(vocab_size)
            except Exception as error:
                self.warnings.append(self._not_applied(f"{name} ({describe(error)})"))
            else:
                working[name] = stored[name]
        return LogitRules(working, self.eos_token_ids)


def _read_settings(model: str) -> tuple[str, _StoredSettings]:
    """Return the name of the file that holds the model's generation settings, and its content."""
    if model_file(model, "generation_config.json"):
        return "generation_config.json", read_json(model, "generation_config.json")
    config = read_json(model, "config.json")
    return "config.json", {name: value for name, value in config.items() if value is not None}


def _request_fields(stored: _StoredSettings) -> dict[str, object]:
    """Translate the stored settings into defaults for the fields of a `ChatRequest`."""
    fields: dict[str, object] = {name: stored.get(name) or neutral for name, neutral in _SAMPLING_FIELDS.items()}
    if stored.get("do_sample") is False or stored.get("temperature") == 0:
        fields["temperature"] = 0.0
    stop_strings = [text for text in _as_list(stored.get("stop_strings")) if text]
    if stop_strings:
        fields["stop"] = stop_strings
    return fields


def _unapplied_fields(stored: _StoredSettings) -> list[str]:
    """Return the stored fields that would change tokens and are not applied.

    A field that a later version of transformers adds is assumed to be one of these.
    """
    unknown_fields = installed_fields() - APPLIED_FIELDS - HARMLESS_FIELDS
    neutral_values = dict.fromkeys(unknown_fields) | UNAPPLIED_FIELDS
    names = [name for name, neutral in neutral_values.items() if _has_effect(stored.get(name), neutral)]
    if stored.get("cache_implementation") == "quantized":
        names.append("cache_implementation")
    return sorted(names)


def _has_effect(value: object, neutral: object) -> bool:
    return value not in (None, [], neutral)


def _as_list(value: object) -> list[Any]:
    """Read a setting that may be unset, one value or a list."""
    if value is None:
        return []
    if isinstance(value, list):
        return value
    return [value]
