"""What callers get back."""

from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Literal

from PIL import Image, PngImagePlugin

from omni_core.errors import OmniError
from omni_core.media import write_mp4
from omni_core.request import Request

FinishReason = Literal["stop", "length", "abort", "error", "rejected"]


@dataclass(frozen=True)
class Logprob:
    """Of the model's own distribution, before penalties and temperature."""

    token_id: int
    token: str
    logprob: float
    top: tuple["Logprob", ...] = ()
    bytes: tuple[int, ...] | None = None  # the token in UTF-8, which may be part of a character


@dataclass
class Output:
    """One of a request's `n` outputs."""

    image: Image.Image | None = None
    frames: list[Image.Image] = field(default_factory=list)
    fps: float | None = None
    text: str | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    embedding: Any = None  # a NumPy array of float32
    prompt_tokens: int = 0
    finish_reason: FinishReason = "stop"
    generator_device: str | None = None  # the stream that was used
    warnings: list[str] = field(default_factory=list)
    probe_data: dict[str, Any] = field(default_factory=dict)  # by the probe's name
    measures: list[str] = field(default_factory=list)  # that were taken to fit it in memory

    def save_video(self, path: str | PathLike[str]) -> None:
        """As H.264 in MP4."""
        if not self.frames or not self.fps:
            raise ValueError("this output is not a video")
        write_mp4(self.frames, self.fps, path)


@dataclass(frozen=True)
class Progress:
    """Steps of a request, summed over its outputs, and what the last step added to output `index`."""

    request_id: str
    done: int
    total: int
    index: int = 0
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()


def _of_first_output(name: str) -> Any:
    return property(lambda result: getattr(result.outputs[0], name) if result.outputs else None)


@dataclass
class Result:
    request_id: str
    finish_reason: FinishReason
    request: Request | None = None  # with the defaults and the seed filled in
    outputs: list[Output] = field(default_factory=list)
    error: OmniError | None = None
    # The work that was done, even if the request was aborted or failed.
    steps_done: int = 0  # summed over its outputs; a step of a reply is a token
    tokens_read: int = 0  # of a text model's input

    frames = _of_first_output("frames")
    text = _of_first_output("text")
    token_ids = _of_first_output("token_ids")
    logprobs = _of_first_output("logprobs")
    embedding = _of_first_output("embedding")
    generator_device = _of_first_output("generator_device")

    @property
    def seed(self) -> int | None:
        return getattr(self.request, "seed", None)

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(warning for output in self.outputs for warning in output.warnings))

    @property
    def images(self) -> list[Image.Image]:
        """Saved as PNG, each carries the request that makes it again."""
        images = [output.image for output in self.outputs if output.image is not None]
        for image in images:
            if "omni" in image.info:
                chunks = PngImagePlugin.PngInfo()
                chunks.add_text("omni", image.info["omni"])
                image.encoderinfo = {"pnginfo": chunks}
        return images
