"""How much work one request may ask of a served model."""

import re
from contextlib import suppress

from omni_core import Request
from omni_server.errors import field_error
from omni_server.settings import ServerSettings

_MAX_SIDE = 16384  # pixels
_MAX_SEQUENCE_LENGTH = 4096  # tokens of a picture's prompt
_SIZE = re.compile(r"([0-9]+)x([0-9]+)")


class RequestLimits:
    """Refuses requests that ask for too much. Give `check` to each served engine as its `policy`.

    Fields are found by name, so a plugin's kind of request is held to the same limits if it uses the same names.
    """

    def __init__(self, settings: ServerSettings) -> None:
        self._settings = settings

    def check(self, request: Request) -> None:
        """Raise `InvalidRequestError` if the request is over a limit. Fields that are not filled in yet pass."""
        settings = self._settings
        self.check_n(_number_in(request, "n"))

        width, height = _size_of(request)
        _check("size", width * height, settings.max_generated_image_size, "--max-generated-image-size, in pixels")
        _check("size", max(width, height), _MAX_SIDE, "for one side")
        _check("num_frames", _number_in(request, "num_frames"), settings.max_num_frames, "--max-num-frames")

        steps = _number_in(request, "num_inference_steps")
        _check("num_inference_steps", steps, settings.max_inference_steps, "--max-inference-steps")

        extra_params = getattr(request, "extra_params", None)
        if isinstance(extra_params, dict):
            length = _as_number(extra_params.get("max_sequence_length"))
            _check("extra_params", length, _MAX_SEQUENCE_LENGTH, "for max_sequence_length")

    def check_n(self, n: float) -> None:
        """Raise `InvalidRequestError` if one input asks for too many outputs."""
        _check("n", n, self._settings.max_n, "--max-n")


def _size_of(request: Request) -> tuple[float, float]:
    """The largest width and height that the request states, in `width` and `height` or in `size`."""
    width = max(_number_in(request, "width"), 1)
    height = max(_number_in(request, "height"), 1)
    size = getattr(request, "size", None)
    if isinstance(size, str):
        match = _SIZE.fullmatch(size)
        if match:
            width = max(width, int(match[1]))
            height = max(height, int(match[2]))
    return width, height


def _number_in(request: Request, name: str) -> float:
    return _as_number(getattr(request, name, None))


def _as_number(value: object) -> float:
    """The value if it is a number, and otherwise 0. A text counts as the number that a preparer would make of it."""
    if isinstance(value, int | float):
        return value
    if isinstance(value, str | bytes):
        with suppress(ValueError):
            return float(value)
    return 0


def _check(name: str, value: float, limit: int, which_limit: str) -> None:
    if value > limit:
        raise field_error(name, f"{value} is over this server's limit of {limit} ({which_limit})")
