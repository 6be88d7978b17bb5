"""The fields that picture and video routes share, under the names that other servers' clients use."""

from typing import Any

from omni_core import InvalidRequestError
from omni_server._bodies import adapt_noise, as_list, drop_neutral, parse_object, picture_bytes, rename, take

_PICTURE_FIELDS = ("image", "images", "url", "input_reference", "image_reference", "reference_url", "reference_image")
_NEUTRAL = {
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "moderation": ("auto",),
    "stream": (False,),
    "partial_images": (0,),
}
UPLOAD = {"type": "string", "format": "binary"}


def adapt_visual(fields: dict[str, Any]) -> None:
    """Afterwards, `image` and `mask` hold bytes only. The core would take a text for a path."""
    drop_neutral(fields, _NEUTRAL)
    adapt_noise(fields)
    for old, new in (("num_outputs_per_prompt", "n"), ("mask_image", "mask"), ("diffusers_kwargs", "extra_params")):
        rename(fields, old, new)
    if pictures := [
        picture_bytes(name, value) for name in _PICTURE_FIELDS for value in as_list(fields.pop(name, None))
    ]:
        fields["image"] = pictures
    if "mask" in fields:
        fields["mask"] = picture_bytes("mask", fields["mask"])
    if (second := take(fields, "guidance_scale_2", float)) is not None:
        fields["extra_params"] = parse_object("extra_params", fields.get("extra_params", {})) | {
            "guidance_scale_2": second
        }
    lora = fields.get("lora")
    if isinstance(lora, str) and lora.lstrip().startswith("{"):
        lora = parse_object("lora", lora)
    if isinstance(lora, dict) and "path" in lora:
        raise InvalidRequestError(
            "lora: a request can name no file; give the name of one of the server's --lora-modules"
        )
