"""Divides a text into sentences, tokenizes each as transformers' own pipeline does, and chooses the voice."""

import inspect
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import transformers
from transformers import PreTrainedModel

from omni_core import (
    ContextLengthError,
    Cost,
    InvalidRequestError,
    Prepared,
    Preparer,
    PreparerSpec,
    Settings,
    SetupError,
    SpeakRequest,
)
from omni_core.sdk import SoundPlan, describe
from omni_transformers.limits import stated_positions
from omni_transformers.model.loading import build_skeleton, load_config
from omni_transformers.model.processors import build_pipeline, model_class_for
from omni_transformers.settings import TextSettings
from omni_transformers.speak.sentences import split_sentences

TASK = "text-to-audio"
_USUAL_VOCODER = "microsoft/speecht5_hifigan"  # as in transformers' pipeline
_MAX_TOKENS = 1024  # of one piece, for a model that states no limit
_BARK_MAX_TOKENS = 255  # its processor cuts a text to one more, in silence
_MAX_SOUNDS_AT_ONCE = 8


def vocoder_of(skeleton: PreTrainedModel, model: str, settings: Settings) -> str | None:
    """The model that turns this one's spectrograms into sound, if it needs one."""
    chosen = settings.section(TextSettings).vocoder
    if type(skeleton) in transformers.MODEL_FOR_TEXT_TO_SPECTROGRAM_MAPPING.values():
        return chosen or _USUAL_VOCODER
    if chosen:
        raise SetupError(f"{model} makes its sound itself; leave vocoder unset")
    return None


def speaking_class(model: str, settings: Settings) -> type[PreTrainedModel]:
    """The class that has saved the model, as one config may serve both a model with its vocoder and one without."""
    config = load_config(model, settings)
    saved = getattr(transformers, (config.architectures or [""])[0], None)
    return saved or model_class_for(TASK, model, config)


class SpeakPreparer(Preparer[SpeakRequest, SoundPlan]):
    """A piece is the model's inputs, with any further keywords for it under "options"."""

    request_type = SpeakRequest
    max_num_seqs = _MAX_SOUNDS_AT_ONCE

    def __init__(self, spec: PreparerSpec) -> None:
        config = load_config(spec.model, spec.settings)
        skeleton = build_skeleton(speaking_class(spec.model, spec.settings), config, spec.settings)
        vocoder = vocoder_of(skeleton, spec.model, spec.settings)
        stand_in = SimpleNamespace(config=load_config(vocoder, spec.settings)) if vocoder else None
        self._pipeline = build_pipeline(TASK, spec.model, spec.settings, skeleton, vocoder=stand_in)
        self._reads_sentences = "music" not in config.model_type  # a description of music is one thought
        positions = stated_positions(getattr(config, "text_encoder", config))
        self._max_tokens = getattr(config, "max_text_positions", None) or positions or _MAX_TOKENS
        if config.model_type == "bark":
            self._max_tokens = _BARK_MAX_TOKENS
        self._keywords = inspect.signature(
            skeleton.generate if skeleton.can_generate() else skeleton.forward
        ).parameters
        self._speaking_rate = getattr(config, "speaking_rate", 1)
        self._usable = {"speed"} if "speaking_rate" in self._keywords else set()
        if skeleton.can_generate() and not vocoder:
            self._usable.add("max_tokens")
        self._voices = self._find_voices(spec)

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def prepare(self, request: SpeakRequest) -> Prepared[SpeakRequest, SoundPlan]:
        request.refuse_other_than(self._usable)
        voice, warnings = request.choose_voice(list(self._voices))
        options = dict(self._voices.get(voice or "", {}))
        preset = {"voice_preset": options.pop("voice_preset")} if "voice_preset" in options else {}
        if request.speed != 1:
            options["speaking_rate"] = request.speed * self._speaking_rate
        if request.max_tokens:
            options["max_new_tokens"] = request.max_tokens

        pieces = []
        for text in split_sentences(request.input) if self._reads_sentences else [request.input]:
            inputs = dict(self._pipeline.preprocess(text, **preset))
            length = int(inputs["attention_mask"].sum()) if "attention_mask" in inputs else inputs["input_ids"].shape[1]
            if length > self._max_tokens:
                message = f"input: a sentence has {length} tokens, and the model reads {self._max_tokens}; divide it"
                raise ContextLengthError.of(message, self._max_tokens)
            if length and text.strip():
                pieces.append({**inputs, "options": options})
            elif text.strip():
                warnings.append(f"the model has no tokens for {text!r:.60}, so that is not spoken")
        if not pieces:
            raise InvalidRequestError("input: it has nothing that this model can speak")
        return Prepared(request, Cost(steps=len(pieces), tokens=0), SoundPlan(pieces, warnings[:8]))

    def _find_voices(self, spec: PreparerSpec) -> dict[str, dict[str, Any]]:
        """The keywords that choose each voice, by its name."""
        files = spec.settings.section(TextSettings).voices or {}
        config = self._pipeline.model.config
        if "speaker_embeddings" in self._keywords:
            if not files:
                raise SetupError(f"{spec.model} needs a speaker's vector; give voices as NAME=FILE.npy")
            return {name: {"speaker_embeddings": _read_vector(path, config)} for name, path in files.items()}
        if files:
            raise SetupError(f"{spec.model} takes no speaker's vector; leave voices unset")
        if "speaker_id" in self._keywords and (getattr(config, "num_speakers", None) or 1) > 1:
            return {str(number): {"speaker_id": number} for number in range(config.num_speakers)}
        presets = getattr(self._pipeline.processor, "available_voice_presets", None) or ()
        return {"default": {}, **{name: {"voice_preset": name} for name in presets}} if presets else {}


def _read_vector(path: str, config: object) -> torch.Tensor:
    try:
        vector = np.load(path).astype(np.float32).reshape(1, -1)
    except (OSError, ValueError, EOFError, AttributeError) as error:
        raise SetupError(f"voices: cannot read {path} as a .npy file: {describe(error)}") from None
    size = getattr(config, "speaker_embedding_dim", vector.size)
    if vector.size != size:
        raise SetupError(f"voices: {path} has {vector.size} values, and the model takes {size}")
    return torch.from_numpy(vector)
