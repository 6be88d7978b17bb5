"""Which parameters of a pipeline take a request's `image`, `mask` and `control_image`."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from PIL import Image

from omni_core import InvalidRequestError
from omni_diffusers.model.tasks import control_model_of, control_parameter_of, mask_parameter_of, parameters_of
from omni_diffusers.pictures.inputs import Pictures

# These read a list of pictures as one instruction's references. To the others it is a batch, and no signature says so.
_SEVERAL_PICTURES = ("QwenImageEditPlusPipeline", "Flux2Pipeline", "Flux2KleinPipeline")


class PictureParameters:
    def __init__(self, pipeline: Any) -> None:
        self._pipeline_name = type(pipeline).__name__
        self.control = control_parameter_of(pipeline)
        self.mask = mask_parameter_of(pipeline)
        takes = parameters_of(pipeline)
        candidates = ["image", "last_image"]
        self.images = [name for name in candidates if name in takes and name != self.control]
        if self.mask == "control_mask":  # an inpainting ControlNet, which is guided by the picture to repaint
            self.images = ["control_image"]

        model = control_model_of(pipeline)
        parts = getattr(model, "nets", None) or getattr(model, "adapters", None)
        self._has_several_models = parts is not None
        self._control_models = list(parts or [model])

    def names(self) -> set[str]:
        return {name for name in (*self.images, self.control, self.mask) if name}

    def check_counts(self, images: int, controls: int) -> None:
        """Refuse a request with too many pictures, or too few."""
        name = self._pipeline_name
        if name not in _SEVERAL_PICTURES and images > len(self.images):
            raise InvalidRequestError(f"{name} takes {len(self.images)} image at most, not {images}")
        if self.control is None:
            if controls:
                raise InvalidRequestError(f"{name} takes no control_image")
            return
        if not controls:
            raise InvalidRequestError(f"{name} needs a control_image")
        expected = len(self._control_models)
        if controls != expected and not self._takes_any_count():
            raise InvalidRequestError(f"{name} takes {expected} control_image with this model, not {controls}")

    def arguments(self, pictures: Pictures) -> dict[str, Any]:
        """The pictures under the pipeline's own names for them."""
        arguments: dict[str, Any] = dict(zip(self.images, pictures.image, strict=False))
        if pictures.image and self._pipeline_name in _SEVERAL_PICTURES:
            arguments["image"] = pictures.image
        if self.mask and pictures.mask is not None:
            arguments[self.mask] = pictures.mask
        if self.control:
            takes_list = self._has_several_models or self._takes_any_count()
            arguments[self.control] = pictures.control_image if takes_list else pictures.control_image[0]
        return arguments

    def with_grey_controls(self, pictures: Pictures, to_grey: Callable[[Image.Image], Image.Image]) -> Pictures:
        """Make a control picture grey if its adapter reads one channel, as those for sketches and edges do."""
        controls = list(pictures.control_image)
        for index, model in enumerate(self._control_models):
            if type(model).__name__ == "T2IAdapter" and model.config.in_channels == 1:
                controls[index] = to_grey(controls[index])
        return replace(pictures, control_image=controls)

    def _takes_any_count(self) -> bool:
        """A video takes a picture for each frame, and a union ControlNet one for each `control_mode`."""
        if self.control == "conditioning_frames":
            return True
        return len(self._control_models) == 1 and "Union" in type(self._control_models[0]).__name__
