"""The command `omni verify`: make stored results again on this machine, and compare their digests."""

import json
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any, get_args

import numpy as np
import typer

from omni_bitexact.claims import REPLY_FIELDS, Claim, read_claims
from omni_bitexact.digest import Digest, digest_difference, values_hash
from omni_bitexact.http_replies import SavedReply, read_replies
from omni_bitexact.local_server import local_server
from omni_bitexact.saved_files import has_plain_colours
from omni_bitexact.settings import DigestVersion
from omni_core import ChatRequest, Omni, Output, Result, SetupError
from omni_core.sdk import with_flags
from omni_io import reply_record, request_hash

# The stored settings that shape a result. Any others, such as those that run code, come only from this command's flags.
_STORED_SETTINGS = ("variant", "revision", "vae_use_tiling")
_PICTURE_FIELDS = ("image", "control_image", "mask")
_DIGESTS_SHOWN = 4  # of one reply


@with_flags(omit=["bit_exact", "digest_version"])
def verify(
    file: Annotated[
        Path,
        typer.Argument(metavar="FILE", help="A PNG, JSON Lines from a command such as omni chat, or an HTTP reply."),
    ],
    settings: dict[str, Any],
    request_file: Annotated[
        Path | None, typer.Option("--request", help="For an HTTP reply: its request's JSON.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="Where the model is here. Default: as the file says.")] = None,
    image: Annotated[list[Path] | None, typer.Option(help="The picture that an edit started from.")] = None,
    control_image: Annotated[list[Path] | None, typer.Option(help="The picture that guided it.")] = None,
    mask: Annotated[Path | None, typer.Option(help="The mask of an edit.")] = None,
) -> None:
    """Make each result of a file again, and say whether its bits match or else what differs."""
    pictures = {name: value for name, value in zip(_PICTURE_FIELDS, (image, control_image, mask), strict=True) if value}
    if request_file:
        all_match = _verify_replies(read_replies(file, request_file, pictures), model, settings)
    else:
        all_match = _verify_results(file, model, settings, pictures)
    raise typer.Exit(0 if all_match else 1)


def _verify_replies(replies: list[SavedReply], model: str | None, settings: dict[str, Any]) -> bool:
    all_match = True
    for (name, version), group in groupby(replies, lambda reply: (reply.body["model"], reply.digests[0].version)):
        with local_server(model or _findable(name), name, settings | _digest_settings(version)) as post:
            for reply in group:
                difference = reply.difference(post)
                all_match &= _show(reply.label, difference, ", ".join(map(str, reply.digests[:_DIGESTS_SHOWN])))
                if difference is None:
                    print(f"{reply.label}: not checked: {', '.join(reply.unchecked_fields())}", flush=True)
    return all_match


def _verify_results(file: Path, model: str | None, settings: dict[str, Any], pictures: dict[str, Any]) -> bool:
    claims, failures = read_claims(file)
    for label in failures:
        print(f"{label}: not checked, as it holds an error and no result")

    def engine_of(claim: Claim) -> tuple[str, dict[str, Any]]:
        stored = {name: claim.settings[name] for name in _STORED_SETTINGS if claim.settings.get(name)}
        if model and Path(model).exists():
            stored.pop("revision", None)
        source = model or (_findable(claim.model) if claim.picture else claim.model)
        return source, stored | settings | _digest_settings(claim.digest.partition(":")[0])

    all_match = True
    for (source, engine_settings), group in groupby(claims, engine_of):
        with Omni(source, **engine_settings, bit_exact=True) as omni:
            for claim in group:
                all_match &= _show(claim.label, _difference(claim, omni, pictures), claim.digest)
    return all_match


def _show(label: str, difference: str | None, digest: str) -> bool:
    print(f"{label}: {difference or f'the bits match: {digest}'}", flush=True)
    return difference is None


def _digest_settings(version: str) -> dict[str, str]:
    """The setting that gives digests of a stored version, if this release knows that version."""
    return {"digest_version": version} if version in get_args(DigestVersion) else {}


def _findable(model: str) -> str:
    """A PNG or a reply has only a local model's name, which must not be taken for a name on the hub."""
    if "/" not in model and not Path(model).exists():
        raise SetupError(f"the file was made by a local model named {model!r}; give its path with --model")
    return model


def _difference(claim: Claim, omni: Omni, pictures: dict[str, Any]) -> str | None:
    stored = Digest(*claim.digest.split(":"))
    is_known_version = bool(_digest_settings(stored.version))
    if claim.picture and is_known_version and values_hash(Output(image=claim.picture)) != stored.values:
        return "the file's pixels are not those of its digest, so they have been changed since"
    if any(name in claim.request for name in _PICTURE_FIELDS):  # it would name a file of this machine
        return "the request differs: it has a picture, which is never stored; give that as a flag"
    [result] = omni.generate([claim.request | pictures])
    [output] = result.outputs
    assert output.digest is not None

    made_request = (
        json.loads(output.image.info["omni"])["request_hash"] if output.image else request_hash(claim.request)
    )
    if made_request != claim.request_hash:
        return "the request differs: it has been changed since, or its input pictures are missing or are others"
    difference = digest_difference(stored, Digest(*output.digest.split(":")))
    if difference:
        return difference
    if claim.picture and not has_plain_colours(claim.picture):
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
