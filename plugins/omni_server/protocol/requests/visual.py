"""Adapts the fields that picture and video routes share, also under the names that other servers' clients use."""

from pydantic import TypeAdapter

from omni_server.errors import field_error
from omni_server.protocol.parsing.data_urls import picture_bytes
from omni_server.protocol.parsing.field_limits import PICTURE_FIELDS, check_field
from omni_server.protocol.parsing.forms import as_list
from omni_server.protocol.parsing.json_text import json_or_text, parse_object
from omni_server.protocol.requests.fields import Fields, adapt_noise, drop_unsupported, rename, validate_field

_UNSUPPORTED = {
    # These two are hints to OpenAI's own models, and several clients always send them.
    "quality": ("auto", "standard", "hd", "low", "medium", "high"),
    "style": ("vivid", "natural"),
    "background": ("auto", "opaque"),
    "moderation": ("auto",),
    "stream": (False,),
    "partial_images": (0,),
}
_NUMBER = TypeAdapter(float)


def adapt_visual(fields: Fields) -> None:
    """Turn the fields into those of an `ImageRequest` or a `VideoRequest`, in place."""
    drop_unsupported(fields, _UNSUPPORTED)
    adapt_noise(fields)
    rename(fields, "num_outputs_per_prompt", "n")
    rename(fields, "mask_image", "mask")
    rename(fields, "diffusers_kwargs", "extra_params")
    _adapt_pictures(fields)
    _adapt_extra_params(fields)
    adapt_lora(fields)


def _adapt_pictures(fields: Fields) -> None:
    """Leave only bytes in `image`, `control_image` and `mask`. The core would take a text for a path."""
    _gather_pictures(fields, "image", PICTURE_FIELDS)
    _gather_pictures(fields, "control_image", ("control_image",))
    if "mask" in fields:
        fields["mask"] = picture_bytes("mask", fields["mask"])


def _gather_pictures(fields: Fields, target: str, sources: tuple[str, ...]) -> None:
    """Move the pictures of the source fields into one list, under the target's name."""
    pictures = []
    for name in sources:
        for value in as_list(fields.pop(name, None)):
            pictures.append(picture_bytes(name, value))
    check_field(target, pictures)
    if pictures:
        fields[target] = pictures


def _adapt_extra_params(fields: Fields) -> None:
    """Parse `extra_params` within the server's limits, if it is JSON text. The core would parse it with none."""
    if "extra_params" not in fields and "guidance_scale_2" not in fields:
        return
    extra_params = parse_object("extra_params", fields.get("extra_params", {}))
    check_field("extra_params", extra_params)
    if "guidance_scale_2" in fields:
        extra_params["guidance_scale_2"] = validate_field("guidance_scale_2", fields.pop("guidance_scale_2"), _NUMBER)
    fields["extra_params"] = extra_params


def adapt_lora(fields: Fields) -> None:
    """Parse the JSON texts in `lora` within the server's limits, and refuse an adapter that is given by its path."""
    if "lora" not in fields:
        return
    loras = []
    for value in as_list(fields["lora"]):
        loras += as_list(_parse_lora_text(value))
    check_field("lora", loras)
    loras = [_parse_lora_text(lora) for lora in loras]  # a list that came as text may hold texts itself
    if any(isinstance(lora, dict) and "path" in lora for lora in loras):
        raise field_error("lora", "a request can name no file; give the name of one of the server's --lora-modules")
    fields["lora"] = loras


def _parse_lora_text(value: object) -> object:
    """Parse the JSON text of one adapter or of a list of them. An adapter's name stays as it is."""
    if not isinstance(value, str):
        return value
    if value.lstrip().startswith("{"):
        return parse_object("lora", value)
    if value.lstrip().startswith("["):
        return json_or_text("lora", value)
    return value
