"""What the preparer sends to the runner, and the types that both of them use."""

from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from omni_core import ImageRequest, Prepared, VideoRequest

VisualRequest = ImageRequest | VideoRequest
Size = tuple[int, int]  # width and height
Arguments = dict[str, Any]  # the keywords of a pipeline or of a denoiser, whose types only its own signature knows


class Task(StrEnum):
    """What a request does with pictures. A model has one pipeline class for each task that it can do."""

    GENERATE = "generate"  # it has no image
    EDIT = "edit"  # it has an image
    INPAINT = "inpaint"  # it has an image and a mask


@dataclass(frozen=True)
class PipelinePayload:
    """Which of the model's pipelines serves a request, and how to call it."""

    task: Task
    arguments: Arguments
    # The fields as the caller gave them. The defaults are left out, since some would be refused if they were given.
    given_fields: dict[str, object]
    output_type: str
    overlay_size: Size | None  # the input picture's size, if the pipeline pastes what it makes into that picture


PreparedRequest = Prepared[VisualRequest, PipelinePayload]


def mask_of(request: VisualRequest) -> object | None:
    """The request's mask. A request for a video has none."""
    if isinstance(request, ImageRequest):
        return request.mask
    return None


def num_frames_of(request: VisualRequest) -> int | None:
    """The request's frame count. A request for a picture has none."""
    if isinstance(request, VideoRequest):
        return request.num_frames
    return None
