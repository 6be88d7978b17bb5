"""What callers get back."""

from dataclasses import dataclass, field
from typing import Any, Literal

from PIL import Image, PngImagePlugin

from omni_core.errors import OmniError
from omni_core.request import Request

FinishReason = Literal["stop", "length", "abort", "error", "rejected"]


@dataclass
class Output:
    """One of a request's `n` outputs."""

    image: Image.Image | None = None
    finish_reason: FinishReason = "stop"
    generator_device: str | None = None  # the stream that was used
    warnings: list[str] = field(default_factory=list)
    probe_data: dict[str, Any] = field(default_factory=dict)  # by the probe's name


@dataclass(frozen=True)
class Progress:
    """Steps of a request, summed over its outputs."""

    request_id: str
    done: int
    total: int


@dataclass
class Result:
    request_id: str
    finish_reason: FinishReason
    request: Request | None = None  # with the defaults and the seed filled in
    outputs: list[Output] = field(default_factory=list)
    error: OmniError | None = None

    @property
    def seed(self) -> int | None:
        return getattr(self.request, "seed", None)

    @property
    def generator_device(self) -> str | None:
        return self.outputs[0].generator_device if self.outputs else None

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
