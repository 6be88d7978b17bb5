"""The `generator_device` values that stand for a model of GPU."""

import re

from omni_core import InvalidRequestError, NoiseSource, NoiseStream

# Streaming multiprocessors, and threads on each. Their product decides which thread draws which element.
_CARDS = {
    "cuda-a100": (108, 2048),
    "cuda-h100": (132, 2048),
    "cuda-h100-pcie": (114, 2048),
    "cuda-rtx4090": (128, 1536),
    "cuda-rtx3090": (82, 1536),
    "cuda-t4": (40, 1024),
}
_SPELLINGS = {
    "cuda": "cuda-h100",
    "cuda-h100-sxm": "cuda-h100",
    **{f"cuda-{prefix}{model}": f"cuda-rtx{model}" for prefix in ("", "rtx-") for model in (3090, 4090)},
}
BLOCK = 256  # threads in each block that torch launches


def stream_name(multiprocessors: int, threads: int) -> str:
    known = (name for name, card in _CARDS.items() if card == (multiprocessors, threads))
    return next(known, f"cuda-{multiprocessors}x{threads}")


class CudaStreams(NoiseStream):
    name = ", ".join([*_CARDS, "cuda-SMSxTHREADS"])

    def open(self, generator_device: str, seed: int) -> NoiseSource | None:
        if custom := re.fullmatch(r"cuda-([0-9]{1,4})x([0-9]{1,5})", generator_device):
            multiprocessors, threads = map(int, custom.groups())
        elif card := _CARDS.get(_SPELLINGS.get(generator_device, generator_device)):
            multiprocessors, threads = card
        else:
            return None
        if not multiprocessors or not threads or threads % BLOCK:
            raise InvalidRequestError(
                f"generator_device {generator_device!r} is no GPU: give its SMs, and then its threads per SM, "
                f"a multiple of {BLOCK}, as in cuda-84x1536"
            )
        from omni_cuda.philox import PhiloxNoise

        return PhiloxNoise(stream_name(multiprocessors, threads), seed, multiprocessors * threads)
