"""Models of GPU, described by the two numbers that their noise depends on."""

from typing import NamedTuple

THREADS_PER_BLOCK = 256  # in the kernel that torch launches for a draw


class Card(NamedTuple):
    """A model of GPU. The number of threads that it holds at once decides which thread draws which element."""

    multiprocessors: int  # its streaming multiprocessors, or SMs
    threads_per_multiprocessor: int

    @property
    def stream_name(self) -> str:
        """The value of `generator_device` that gives this GPU's noise."""
        for name, card in NAMED_CARDS.items():
            if card == self:
                return name
        return f"cuda-{self.multiprocessors}x{self.threads_per_multiprocessor}"


NAMED_CARDS = {
    "cuda-a100": Card(108, 2048),
    "cuda-h100": Card(132, 2048),
    "cuda-h100-pcie": Card(114, 2048),
    "cuda-rtx4090": Card(128, 1536),
    "cuda-rtx3090": Card(82, 1536),
    "cuda-t4": Card(40, 1024),
}
