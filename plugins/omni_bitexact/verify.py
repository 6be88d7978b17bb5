"""The command `omni verify`: make stored results again on this machine, and compare their digests."""

import json
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import numpy as np
import typer

from omni_bitexact.claims import REPLY_FIELDS, Claim, read_claims
from omni_bitexact.digest import VERSION, Digest, values_hash
from omni_core import ChatRequest, Omni, Output, Result, SetupError
from omni_core.sdk import reply_record, request_hash, with_flags

# The stored settings that shape a result. Any others, such as those that run code, come only from this command's flags.
_STORED_SETTINGS = ("variant", "revision", "vae_use_tiling")
_PICTURE_FIELDS = ("image", "control_image", "mask")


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
    claims, failures = read_claims(file)
    for label in failures:
        print(f"{label}: not checked, as it holds an error and no result")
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
                omni = Omni(model or _model_of(claim), **stored | settings, bit_exact=True)
                engines = {key: stack.enter_context(omni)}
            difference = _difference(claim, engines[key], pictures)
            print(f"{claim.label}: {difference or f'the bits match: {claim.digest}'}", flush=True)
            all_match &= difference is None
    raise typer.Exit(0 if all_match else 1)


def _difference(claim: Claim, omni: Omni, pictures: dict[str, Any]) -> str | None:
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
    # A palette, or a colour that is marked transparent, changes what the same numbers show.
    if claim.picture and (claim.picture.mode == "P" or "transparency" in claim.picture.info):
        return "the file's colours are not those of its digest, so they have been changed since"
    changed = _changed_field(claim.shown, result)
    return changed and f"the file's {changed} is not that of its digest, so it has been changed since"


def _changed_field(shown: dict[str, Any], result: Result) -> str | None:
    """The first field that a line has added, dropped or changed, against the result that was made again."""
    [output] = result.outputs
    own = {"finish_reason": output.finish_reason, "embedding": output.embedding, **output.data}
    if isinstance(result.request, ChatRequest):
        own = json.loads(json.dumps(reply_record(output)))
        own |= {"seed": result.seed, "generator_device": result.generator_device}
        shown = dict.fromkeys(REPLY_FIELDS) | shown
    return next((name for name, value in shown.items() if not _is_same(name, value, own.get(name))), None)


def _is_same(name: str, shown: Any, own: Any) -> bool:
    try:
        if isinstance(own, np.ndarray):
            return np.array_equal(np.array(shown, own.dtype), own)
        if name == "tool_calls" and own:  # their ids are random
            return [call | {"id": None} for call in shown] == [call | {"id": None} for call in own]
    except (TypeError, ValueError):  # it has another form
        return False
    return shown == own


def _model_of(claim: Claim) -> str:
    """A PNG has only the last part of a model's path, which must not be taken for a name on the hub."""
    if claim.picture and "/" not in claim.model and not Path(claim.model).exists():
        raise SetupError(f"{claim.label} was made by a local model named {claim.model!r}; give its path with --model")
    return claim.model
