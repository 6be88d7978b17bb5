"""The values of `generator_device` that stand for a model of GPU. They work on every platform."""

import re

from omni_core import InvalidRequestError, NoiseSource, NoiseStream
from omni_cuda.cards import NAMED_CARDS, THREADS_PER_BLOCK, Card

_ALIASES = {
    "cuda": "cuda-h100",  # on the CUDA platform itself, "cuda" is the real GPU and never gets here
    "cuda-h100-sxm": "cuda-h100",
    "cuda-3090": "cuda-rtx3090",
    "cuda-rtx-3090": "cuda-rtx3090",
    "cuda-4090": "cuda-rtx4090",
    "cuda-rtx-4090": "cuda-rtx4090",
}


class CudaStreams(NoiseStream):
    """Gives the noise of a GPU that is named, as in `cuda-a100`, or described by its size, as in `cuda-84x1536`."""

    name = ", ".join([*NAMED_CARDS, "cuda-SMSxTHREADS"])

    def open(self, generator_device: str, seed: int) -> NoiseSource | None:
        card = _parse_card(generator_device)
        if card is None:
            return None
        from omni_cuda.philox import PhiloxNoise  # it imports torch

        return PhiloxNoise(card, seed)


def _parse_card(generator_device: str) -> Card | None:
    """The GPU that a value of `generator_device` stands for, or None if it is not one of this family's."""
    size = re.fullmatch(r"cuda-([0-9]{1,4})x([0-9]{1,5})", generator_device)
    if size is None:
        name = _ALIASES.get(generator_device, generator_device)
        return NAMED_CARDS.get(name)
    multiprocessors = int(size[1])
    threads = int(size[2])
    if multiprocessors == 0 or threads == 0 or threads % THREADS_PER_BLOCK:
        raise InvalidRequestError(
            f"generator_device {generator_device!r} is no GPU: give its SMs, and then its threads per SM, "
            f"a multiple of {THREADS_PER_BLOCK}, as in cuda-84x1536"
        )
    return Card(multiprocessors, threads)
