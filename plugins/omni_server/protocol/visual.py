"""The fields that picture and video routes share, under the names that other servers' clients use."""

from typing import Any

from omni_core import InvalidRequestError
from omni_server.protocol.bodies import adapt_noise, drop_neutral, picture_bytes, rename, take
from omni_server.protocol.field_limits import PICTURE_FIELDS, check_field
from omni_server.protocol.forms import as_list
from omni_server.protocol.json_parser import parse_object

_NEUTRAL = {
    "quality": ("auto", "standard"),
    "background": ("auto", "opaque"),
    "moderation": ("auto",),
    "stream": (False,),
    "partial_images": (0,),
}
UPLOAD = {"type": "string", "format": "binary"}
DATA_URL = {"type": "string", "description": "A base64 data URL."}


def adapt_visual(fields: dict[str, Any]) -> None:
    """Turn the fields into those of the core's request, in place."""
    drop_neutral(fields, _NEUTRAL)
    adapt_noise(fields)
    for old, new in (("num_outputs_per_prompt", "n"), ("mask_image", "mask"), ("diffusers_kwargs", "extra_params")):
        rename(fields, old, new)
    _adapt_pictures(fields)
    _adapt_extra_params(fields)
    _adapt_lora(fields)


def _adapt_pictures(fields: dict[str, Any]) -> None:
    """Afterwards, `image`, `control_image` and `mask` hold bytes only. The core would take a text for a path."""
    for target, sources in (("image", PICTURE_FIELDS), ("control_image", ("control_image",))):
        pictures = []
        for name in sources:
            pictures += [picture_bytes(name, value) for value in as_list(fields.pop(name, None))]
        check_field(target, pictures)
        if pictures:
            fields[target] = pictures
    if "mask" in fields:
        fields["mask"] = picture_bytes("mask", fields["mask"])


def _adapt_extra_params(fields: dict[str, Any]) -> None:
    """JSON in a text is parsed here, within the server's limits, before the core would parse it with none."""
    if "extra_params" in fields:
        fields["extra_params"] = parse_object("extra_params", fields["extra_params"])
        check_field("extra_params", fields["extra_params"])
    second_scale = take(fields, "guidance_scale_2", float)
    if second_scale is not None:
        fields.setdefault("extra_params", {})["guidance_scale_2"] = second_scale


def _adapt_lora(fields: dict[str, Any]) -> None:
    lora = fields.get("lora")
    if isinstance(lora, str) and lora.lstrip().startswith("{"):
        lora = fields["lora"] = parse_object("lora", lora)
    if isinstance(lora, dict) and "path" in lora:
        raise InvalidRequestError(
            "lora: a request can name no file; give the name of one of the server's --lora-modules"
        )
