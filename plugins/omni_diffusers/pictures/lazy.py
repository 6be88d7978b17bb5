"""A PIL picture that stays in its compressed file until its pixels are needed.

A large upload waits in the queue, and goes to the worker, in this form. Most pipelines only scale their input, so
the scaled copy that is made beforehand is usually all that they ask for. Anything else decodes the file again, so
every pipeline computes what it would from a plain picture.
"""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from PIL import Image

from omni_diffusers.pictures.decoding import Size, decode, reading

Decoding = Callable[[], Image.Image]
ScaledCopies = dict[tuple[Size, int | None], Image.Image]  # by size and resampling filter

SMALL_PIXELS = 2**20  # a picture up to this size is decoded at once, and kept that way
_decoding_large_picture = threading.Lock()


def decoding_turn(size: Size) -> AbstractContextManager[object]:
    """Hold this while decoding. A process decodes one large picture at a time, and small ones wait for none."""
    if size[0] * size[1] <= SMALL_PIXELS:
        return nullcontext()
    return _decoding_large_picture


def _decode_here(decoding: Decoding) -> Image.Image:
    return decoding()


class LazyPicture(Image.Image):
    def __init__(
        self, name: str, source: bytes | Image.Image, mode: str, size: Size, scaled: ScaledCopies | None = None
    ) -> None:
        super().__init__()
        self.name, self.source = name, source
        self._mode, self._size = mode, size
        self._scaled: ScaledCopies = {} if scaled is None else scaled
        self._run_decoding: Callable[[Decoding], Image.Image] = _decode_here
        self._is_loaded = False

    def view(self, run_decoding: Callable[[Decoding], Image.Image]) -> "LazyPicture":
        """The same picture, sharing the scaled copies, whose decoding is handed to `run_decoding`."""
        view = LazyPicture(self.name, self.source, self.mode, self.size, self._scaled)
        view._run_decoding = run_decoding
        return view

    def without_scaled_copies(self) -> "LazyPicture":
        return LazyPicture(self.name, self.source, self.mode, self.size)

    def decode(self, size: Size | None = None, resample: int | None = None) -> Image.Image:
        """A new plain picture, scaled if a size is given."""
        with decoding_turn(self.size), reading(self.name):
            return decode(self.source, self.mode, size, resample)

    def load(self) -> Any:
        if not self._is_loaded:
            self.im = self._run_decoding(self.decode).im
            self._is_loaded = True
        return super().load()

    def unload(self) -> None:
        """Free the pixels. They are decoded again if they are needed again."""
        self._im = None
        self._is_loaded = False

    def resize(
        self, size: Any, resample: int | None = None, box: Any = None, reducing_gap: float | None = None
    ) -> Image.Image:
        if self._is_loaded or box is not None or reducing_gap is not None:
            return super().resize(size, resample, box, reducing_gap)
        key = (tuple(size), resample)
        if key not in self._scaled:
            self._scaled[key] = self._run_decoding(partial(self.decode, *key))
        return self._scaled[key].copy()

    def __eq__(self, other: object) -> bool:
        if isinstance(other, LazyPicture):
            other = other.copy()
        return self.copy() == other

    def __reduce__(self) -> tuple[Any, ...]:
        return LazyPicture, (self.name, self.source, self.mode, self.size, self._scaled)
