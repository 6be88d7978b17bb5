"""Finds the sound that a video pipeline returns beside its frames, as LTX-2 does."""

from contextlib import suppress
from operator import attrgetter

import numpy as np
import torch
from diffusers import DiffusionPipeline
from diffusers.utils import BaseOutput

from omni_core import GenerationError
from omni_core.sdk import not_finite

_OUTPUT_FIELDS = ("audio", "audios", "sound")
# diffusers has no one place for the rate.
# These are Kandinsky 6's, LTX-2's and Cosmos 3's, and then the sound pipelines'.
_RATE_ATTRIBUTES = ["audio_sample_rate", "vocoder.config.output_sampling_rate", "sound_tokenizer.config.sampling_rate"]
_RATE_ATTRIBUTES += [
    "vocoder.config.sampling_rate",
    "vae.config.sampling_rate",
    "vae.config.sample_rate",
    "sample_rate",
]


def first_audio(returned: BaseOutput, dtype: str) -> np.ndarray | None:
    """The sound of the one video that a pipeline returned, with a row for each channel, or None if it is silent."""
    for name in _OUTPUT_FIELDS:
        sound = getattr(returned, name, None)
        if sound is None:
            continue
        samples = torch.as_tensor(sound).float().cpu().numpy()
        if not np.isfinite(samples).all():
            raise not_finite("the decoded sound", dtype)
        return samples.reshape(-1, samples.shape[-1])  # a batch of one, and a single channel, may each be left out
    return None


def sample_rate_of(pipeline: DiffusionPipeline) -> int:
    """The rate of a pipeline's sound. Without it the sound could not be played, so this raises if none is stated."""
    for attribute in _RATE_ATTRIBUTES:
        with suppress(AttributeError):
            return int(attrgetter(attribute)(pipeline))
    raise GenerationError(f"{type(pipeline).__name__} makes sound, and has no audio_sample_rate to play it at")
