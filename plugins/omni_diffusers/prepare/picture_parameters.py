"""Finds the parameters of a pipeline that take a request's `image`, `mask` and `control_image`."""

from collections.abc import Callable
from dataclasses import replace

from diffusers import DiffusionPipeline
from PIL import Image

from omni_core import InvalidRequestError
from omni_diffusers.model.tasks import control_model_of, control_parameter_of, mask_parameter_of, parameters_of
from omni_diffusers.payload import Arguments
from omni_diffusers.pictures.inputs import Pictures

# These read a list of pictures as the references of one instruction. To the others a list is a batch, and no signature
# tells the two apart.
_TAKE_SEVERAL_IMAGES = ("QwenImageEditPlusPipeline", "Flux2Pipeline", "Flux2KleinPipeline")


class PictureParameters:
    """The names that one pipeline has for a request's pictures, and how many pictures it takes."""

    def __init__(self, pipeline: DiffusionPipeline) -> None:
        self._pipeline_name = type(pipeline).__name__
        self.control = control_parameter_of(pipeline)
        self.mask = mask_parameter_of(pipeline)
        parameters = parameters_of(pipeline)
        self.images: list[str] = [
            name for name in ("image", "last_image") if name in parameters and name != self.control
        ]
        if self.mask == "control_mask":  # an inpainting ControlNet, which is guided by the picture to repaint
            self.images = ["control_image"]

        control_model = control_model_of(pipeline)
        members = getattr(control_model, "nets", None) or getattr(control_model, "adapters", None)
        self._has_several_models = members is not None
        self._control_models = list(members or [control_model])

    def names(self) -> set[str]:
        """The names of all the parameters that take pictures."""
        return {name for name in (*self.images, self.control, self.mask) if name}

    def check_counts(self, num_images: int, num_controls: int) -> None:
        """Refuse a request that has too many pictures, or too few."""
        name = self._pipeline_name
        if name not in _TAKE_SEVERAL_IMAGES and num_images > len(self.images):
            raise InvalidRequestError(f"{name} takes {len(self.images)} image at most, not {num_images}")
        if self.control is None:
            if num_controls:
                raise InvalidRequestError(f"{name} takes no control_image")
            return
        if not num_controls:
            raise InvalidRequestError(f"{name} needs a control_image")
        expected = len(self._control_models)
        if num_controls != expected and not self._takes_any_number_of_controls():
            raise InvalidRequestError(f"{name} takes {expected} control_image with this model, not {num_controls}")

    def arguments(self, pictures: Pictures, to_grey: Callable[[Image.Image], Image.Image]) -> Arguments:
        """The pictures under the pipeline's own names for them. `to_grey` converts those that must be grey."""
        pictures = self._with_grey_controls(pictures, to_grey)
        arguments: Arguments = dict(zip(self.images, pictures.image, strict=False))
        if pictures.image and self._pipeline_name in _TAKE_SEVERAL_IMAGES:
            arguments["image"] = pictures.image
        if self.mask and pictures.mask is not None:
            arguments[self.mask] = pictures.mask
        if self.control:
            if self._has_several_models or self._takes_any_number_of_controls():
                arguments[self.control] = pictures.control_image
            else:
                arguments[self.control] = pictures.control_image[0]
        return arguments

    def _with_grey_controls(self, pictures: Pictures, to_grey: Callable[[Image.Image], Image.Image]) -> Pictures:
        """Make a control picture grey if its adapter reads one channel, as those for sketches and edges do."""
        controls = list(pictures.control_image)
        for index, model in enumerate(self._control_models):
            if model is not None and type(model).__name__ == "T2IAdapter" and model.config.in_channels == 1:
                controls[index] = to_grey(controls[index])
        return replace(pictures, control_image=controls)

    def _takes_any_number_of_controls(self) -> bool:
        """A video takes a control picture for each frame, and a union ControlNet one for each `control_mode`."""
        if self.control == "conditioning_frames":
            return True
        return len(self._control_models) == 1 and "Union" in type(self._control_models[0]).__name__
