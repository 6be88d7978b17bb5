"""The command `omni verify`: make stored results again on this machine, and compare their digests."""

import json
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer
from PIL import Image
from pydantic import BaseModel, Field, ValidationError

from omni_bitexact.digest import VERSION, Digest, values_hash
from omni_core import InvalidRequestError, Omni, Output, SetupError
from omni_core.sdk import describe, list_problems, request_hash, with_flags

# The stored settings that shape a result. Any others, such as those that run code, come only from this command's flags.
_STORED_SETTINGS = ("variant", "revision", "vae_use_tiling")
_SHOWN_FIELDS = ("text", "token_ids", "embedding", "reasoning")
_SHOWN_DATA = ("label", "score", "probs")
_PICTURE_FIELDS = ("image", "control_image", "mask")


class _Claim(BaseModel):
    """What a PNG's metadata, or a line of results, says about one output."""

    model: str
    digest: str = Field(pattern=r"^[^:]+:[0-9a-f]+:[0-9a-f]+$")
    request: dict[str, Any]
    request_hash: str
    settings: dict[str, Any] = {}
    label: str = ""
    # The output itself, as the file has it: a picture, or some of `_SHOWN_FIELDS`.
    picture: Any = None
    shown: dict[str, Any] = {}


@with_flags(omit=["bit_exact"])
def verify(
    file: Annotated[
        Path, typer.Argument(metavar="FILE", help="A PNG, or JSON Lines from a command such as omni chat.")
    ],
    settings: dict[str, Any],
    model: Annotated[str | None, typer.Option(help="Where the model is here. Default: as the file says.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="The picture that an edit started from.")] = None,
    control_image: Annotated[list[Path] | None, typer.Option(help="The picture that guided it.")] = None,
    mask: Annotated[Path | None, typer.Option(help="The mask of an edit.")] = None,
) -> None:
    """Make each result of a file again, and say whether its bits match or else what differs."""
    claims = _read_claims(file)
    pictures = {name: value for name, value in zip(_PICTURE_FIELDS, (image, control_image, mask), strict=True) if value}
    all_match = True
    with ExitStack() as stack:
        engines: dict[str, Omni] = {}
        for claim in claims:
            stored = {name: claim.settings[name] for name in _STORED_SETTINGS if claim.settings.get(name)}
            if model and Path(model).exists():
                stored.pop("revision", None)
            key = repr((claim.model, stored))
            if key not in engines:
                stack.close()
                engines = {key: stack.enter_context(Omni(model or claim.model, **stored | settings, bit_exact=True))}
            difference = _difference(claim, engines[key], pictures)
            print(f"{claim.label}: {difference or f'the bits match: {claim.digest}'}", flush=True)
            all_match &= difference is None
    raise typer.Exit(0 if all_match else 1)


def _difference(claim: _Claim, omni: Omni, pictures: dict[str, Any]) -> str | None:
    stored = Digest(*claim.digest.split(":"))
    if stored.version != VERSION:
        return f"the version differs: the file has definition {stored.version}, and this release has {VERSION}"
    if claim.picture and values_hash(Output(image=claim.picture)) != stored.values:
        return "the file's pixels are not those of its digest, so they have been changed since"
    if any(name in claim.request for name in _PICTURE_FIELDS):  # it would name a file of this machine
        return "the request differs: it has a picture, which is never stored; give that as a flag"
    [result] = omni.generate([claim.request | pictures])
    [output] = result.outputs
    assert output.digest is not None
    made = Digest(*output.digest.split(":"))

    made_request = (
        json.loads(output.image.info["omni"])["request_hash"] if output.image else request_hash(claim.request)
    )
    if made_request != claim.request_hash:
        return "the request differs: it has been changed since, or its input pictures are missing or are others"
    if made.weights != stored.weights:
        return f"the weights differ: the file's have the fingerprint {stored.weights}, and these {made.weights}"
    if made.values != stored.values:
        return (
            f"the bits differ, {made.values} here against {stored.values}, with the same weights, request and version; "
            "compare the model's configs and the versions of diffusers and transformers"
        )
    for name, value in claim.shown.items():
        own = output.data.get(name) if name in _SHOWN_DATA else getattr(output, name)
        is_same = np.array_equal(np.array(value, own.dtype), own) if isinstance(own, np.ndarray) else value == own
        if not is_same:
            return f"the file's {name} is not that of its digest, so it has been changed since"
    return None


def _read_claims(file: Path) -> list[_Claim]:
    try:
        records = list(_read_png(file) if file.suffix.lower() == ".png" else _read_lines(file))
    except (OSError, ValueError) as error:
        raise SetupError(f"cannot read {file}: {describe(error)}") from None
    claims = []
    for record in records:
        if "digest" not in record:
            raise InvalidRequestError(f"{record['label']} has no digest; make it with --bit-exact")
        try:
            claims.append(_Claim(**record))
        except ValidationError as error:
            raise InvalidRequestError(f"{record['label']} cannot be verified: {list_problems(error)}") from None
    if not claims:
        raise InvalidRequestError(f"{file} has no results")
    return claims


def _read_png(file: Path) -> Iterator[dict[str, Any]]:
    with Image.open(file) as picture:
        picture.load()
        metadata = _as_object(picture.info.get("omni", "{}"))
        yield metadata | {"label": str(file), "picture": picture.copy(), "shown": {}}


def _read_lines(file: Path) -> Iterator[dict[str, Any]]:
    """A line with several outputs has a claim for each. A line that has an error has none."""
    for number, line in enumerate(file.read_bytes().splitlines(), start=1):
        if not line.strip():
            continue
        record = _as_object(line)
        for output in [] if "error" in record else record.get("outputs", [record]):
            shown = {name: output[name] for name in (*_SHOWN_FIELDS, *_SHOWN_DATA) if name in output}
            yield record | dict(output) | {"label": f"{file}, line {number}", "picture": None, "shown": shown}


def _as_object(text: str | bytes) -> dict[str, Any]:
    value = json.loads(text)
    if not isinstance(value, dict):
        raise ValueError("it holds JSON that is not an object")
    return value
