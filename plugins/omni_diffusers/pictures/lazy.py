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

from omni_diffusers.payload import Size
from omni_io import decode_picture, refusing_bad_picture

Decoding = Callable[[], Image.Image]  # the work of decoding a picture, ready to be run on any thread
DecodingRunner = Callable[[Decoding], Image.Image]
ScaledCopies = dict[tuple[Size, int | None], Image.Image]  # by size and resampling filter

PictureSource = bytes | Image.Image  # a file's bytes, or the caller's own picture
SMALL_PIXELS = 2**20  # a picture up to this size is decoded at once, and kept that way
_large_picture_lock = threading.Lock()


def decoding_lock(size: Size) -> AbstractContextManager[object]:
    """The lock to hold while decoding. A process decodes one large picture at a time, and a small one never waits."""
    width, height = size
    if width * height <= SMALL_PIXELS:
        return nullcontext()
    return _large_picture_lock


def _run_on_this_thread(decoding: Decoding) -> Image.Image:
    return decoding()


class LazyPicture(Image.Image):
    """A picture whose mode and upright size are known, and whose pixels are decoded on demand."""

    def __init__(
        self,
        name: str,
        source: PictureSource,
        mode: str,
        size: Size,
        scaled_copies: ScaledCopies | None = None,
        run_decoding: DecodingRunner = _run_on_this_thread,
    ) -> None:
        """`name` is what error messages call the picture."""
        super().__init__()
        self.name = name
        self.source = source
        self._mode = mode
        self._size = size
        self._scaled_copies: ScaledCopies = {} if scaled_copies is None else scaled_copies
        self._run_decoding = run_decoding
        self._is_loaded = False

    def view(self, run_decoding: DecodingRunner) -> "LazyPicture":
        """The same picture, which shares the scaled copies and hands its decoding to `run_decoding`."""
        return LazyPicture(self.name, self.source, self.mode, self.size, self._scaled_copies, run_decoding)

    def without_scaled_copies(self) -> "LazyPicture":
        return LazyPicture(self.name, self.source, self.mode, self.size)

    def decode(self, size: Size | None = None, resample: int | None = None) -> Image.Image:
        """A new plain picture, scaled if a size is given."""
        with decoding_lock(self.size), refusing_bad_picture(self.name):
            return decode_picture(self.source, self.mode, size, resample)

    def unload(self) -> None:
        """Free the pixels. They are decoded again if they are needed again."""
        self._im = None
        self._is_loaded = False

    # The methods below override Pillow's.

    def load(self) -> Any:
        if not self._is_loaded:
            self.im = self._run_decoding(self.decode).im
            self._is_loaded = True
        return super().load()

    def resize(
        self, size: Any, resample: int | None = None, box: Any = None, reducing_gap: float | None = None
    ) -> Image.Image:
        """Scale the picture without keeping it whole in memory, and keep the result for the next such call."""
        if self._is_loaded or box is not None or reducing_gap is not None:
            return super().resize(size, resample, box, reducing_gap)
        size = tuple(size)
        if (size, resample) not in self._scaled_copies:
            self._scaled_copies[size, resample] = self._run_decoding(partial(self.decode, size, resample))
        return self._scaled_copies[size, resample].copy()

    def __eq__(self, other: object) -> bool:
        """Compare the pixels. Pillow's own comparison would also require the two classes to be the same."""
        if isinstance(other, LazyPicture):
            other = other.copy()
        return self.copy() == other

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the file and the scaled copies, and not the pixels."""
        return LazyPicture, (self.name, self.source, self.mode, self.size, self._scaled_copies)
