"""Requests for speech, music or any other sound from a text."""

from collections.abc import Collection

import numpy as np
from pydantic import Field

from omni_core.errors import InvalidRequestError
from omni_core.kind import RequestKind
from omni_core.request import SeededRequest, Text
from omni_core.result import Output

# OpenAI's clients must name a voice, and programs that were written for its service name one of these.
_OPENAI_VOICES = "alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse"
_VOICES_LISTED = 12


class SpeakRequest(SeededRequest):
    """A text to read aloud or, for a model of music or sounds, a description."""

    input: Text = Field(min_length=1, max_length=100_000)
    n: int = Field(1, ge=1, le=1, description="A text has one sound.")
    voice: str | None = Field(None, max_length=200, description="A speaker's name or number. Default: the first.")
    speed: float = Field(1, ge=0.25, le=4, description="For a model that has a speaking rate.")
    max_tokens: int | None = Field(None, ge=1, le=16_384, description="For each sentence, if the model writes tokens.")
    seconds: float | None = Field(None, gt=0, le=600, description="The length of a diffusers pipeline's sound.")
    num_inference_steps: int | None = Field(None, ge=1, description="Denoising steps.")
    guidance_scale: float | None = Field(None, ge=0, description="How closely a diffusers pipeline follows the text.")
    negative_prompt: Text | None = Field(
        None, max_length=100_000, description="What a diffusers pipeline should avoid."
    )

    def refuse_other_than(self, usable: Collection[str]) -> None:
        """Raise `InvalidRequestError` if a field is set that only other models can use."""
        for name in ("speed", "max_tokens", "seconds", "num_inference_steps", "guidance_scale", "negative_prompt"):
            if name not in usable and getattr(self, name) != type(self).model_fields[name].default:
                raise InvalidRequestError(f"{name}: this model has no use for it; leave it unset")

    def choose_voice(self, voices: list[str]) -> tuple[str | None, list[str]]:
        """The one of a model's voices to use, and any warning. A model with a single voice names none."""
        if self.voice in voices:
            return self.voice, []
        first = voices[0] if voices else None
        if self.voice in (None, "", "default"):
            return first, []
        if self.voice in _OPENAI_VOICES.split():
            return first, [f"this model has no voice {self.voice!r}, so it has used its default one"]
        listed = ", ".join(voices[:_VOICES_LISTED]) + (", and more" if len(voices) > _VOICES_LISTED else "")
        raise InvalidRequestError(f"voice: this model has no {self.voice!r}; it has: {listed or 'default'}")


class SpeakKind(RequestKind):
    name = "sound"
    request_type = SpeakRequest
    usage = "it makes sound, so use `omni speak` or `Omni.speak`"

    def arrays(self, output: Output) -> dict[str, np.ndarray]:
        return {"audio": output.audio}
