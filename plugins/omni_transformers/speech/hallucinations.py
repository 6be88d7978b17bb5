"""Detects the two ways in which Whisper invents text: it writes words for silence, and it repeats itself."""

from collections.abc import Sequence

import numpy as np

_DECIBELS_PER_UNIT = 40  # of Whisper's spectrogram
_INAUDIBLE = -0.75  # in the spectrogram; about 80 dB below full scale
_BLOCK_BANDS, _BLOCK_FRAMES = 8, 10  # power is averaged over blocks of this size, which evens out noise
_EDGE_FRAMES = 3  # these show the click of a recording's start and end
_LEAST_SWING = 7  # dB; speech varies by more than this in some band, even under noise
_DOUBTED = 0.2  # a probability of no speech that is enough if the sound is steady
_SHORTEST_LOOP = 64  # tokens, over all its repetitions
_FEWEST_REPETITIONS = 3


def is_silence(features: np.ndarray, no_speech_prob: float) -> bool:
    """Whether a spectrogram of [bands, frames] is silent, or is only hum or noise in which the model doubts speech."""
    if features.max() < _INAUDIBLE or features.max() == features.min():
        return True
    return no_speech_prob > _DOUBTED and _is_steady(features[:, _EDGE_FRAMES:-_EDGE_FRAMES])


def _is_steady(features: np.ndarray) -> bool:
    num_groups, num_blocks = len(features) // _BLOCK_BANDS, features.shape[1] // _BLOCK_FRAMES
    if num_blocks < 3:  # a single syllable can be steady for so long
        return False
    decibels = _DECIBELS_PER_UNIT * features[: num_groups * _BLOCK_BANDS, : num_blocks * _BLOCK_FRAMES]
    power = (10 ** (decibels / 10)).reshape(num_groups, _BLOCK_BANDS, num_blocks, _BLOCK_FRAMES).mean(axis=(1, 3))
    swings = 10 * np.log10(power.max(axis=1) / np.quantile(power, 0.1, axis=1))
    return bool(swings.max() < _LEAST_SWING)


def loop_start(tokens: Sequence[int], first_timestamp: int) -> int | None:
    """If the tokens end in one phrase over and over, return the index at which it is first repeated.

    Timestamps are left out of the comparison, as they go on rising in a loop.
    """
    places = np.flatnonzero(np.array(tokens) < first_timestamp)
    text = np.array(tokens)[places]
    starts = []
    for period in range(1, len(text) // _FEWEST_REPETITIONS + 1):
        differences = np.flatnonzero(text[period:] != text[:-period])
        phrase_start = differences[-1] + 1 if len(differences) else 0
        if len(text) - phrase_start >= max(_SHORTEST_LOOP, _FEWEST_REPETITIONS * period):
            starts.append(int(places[phrase_start + period]))
    return min(starts, default=None)
