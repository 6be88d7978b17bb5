"""Checks a saved HTTP reply: its request is sent again, and the two bodies are compared field by field."""

import base64
import io
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from omni_bitexact.digest import Digest, digest_difference
from omni_bitexact.local_server import Post
from omni_bitexact.saved_files import has_plain_colours, read_file, read_json_objects
from omni_core import InvalidRequestError

Body = dict[str, Any]
_ROUTES = {
    "chat.completion": "/v1/chat/completions",
    "text_completion": "/v1/completions",
    "response": "/v1/responses",
}
_ROUTES_BY_ITEM = {"embedding": "/v1/embeddings", "label": "/classify"}  # by a key of the items of `data`
# These fields are random, or tell of the server's state. A path names the items of a list as [].
_NOT_REPEATABLE = re.compile(
    r"id|created|created_at|model|warnings|output\[]\.(id|call_id)|choices\[]\.message\.tool_calls\[]\.id"
    r"|usage\.(prompt|input)_tokens_details\.(cached|cache_write)_tokens"
)
_PICTURE = re.compile(r"data\[]\.(b64_json|url)|choices\[]\.message\.content\[]\.image_url\.url")
_EMPTY: tuple[object, ...] = (None, [], {})  # a client's library may add such a field, or leave it out


@dataclass(frozen=True)
class SavedReply:
    """The body of a reply, and that of its request."""

    label: str
    body: Body
    request: Body

    @property
    def digests(self) -> list[Digest]:
        return _digests_in(self.body)

    def unchecked_fields(self) -> list[str]:
        paths = [_without_indexes(path) for path, shown, _ in _pairs(self.body, self.body) if shown not in _EMPTY]
        return [path for path in dict.fromkeys([*paths, "warnings"]) if _NOT_REPEATABLE.fullmatch(path)]

    def difference(self, post: Post) -> str | None:
        """Send the request again, and say what differs in the reply, if anything."""
        request = _with_seed(self.request, self.body) | {"model": self.body["model"]}  # a path may have stood for it
        differences = []
        for route in _routes_of(self.body, self.request):
            differences.append(self._difference_from(post(route, request)))
            if differences[-1] is None:
                return None
        return differences[0]

    def _difference_from(self, made: Body) -> str | None:
        if made.get("error"):
            return f"the request differs, as the server refuses it: {made['error']['message']}"
        for stored_digest, made_digest in zip(self.digests, _digests_in(made), strict=False):
            difference = digest_difference(stored_digest, made_digest)
            if difference:
                return difference
        for path, shown, own in _pairs(self.body, made):
            difference = _field_difference(path, shown, own)
            if difference:
                return difference
        return None


def is_http_reply(body: Body) -> bool:
    return "object" in body or isinstance(body.get("data", body.get("results")), list)


def read_replies(file: Path, request_file: Path, pictures: dict[str, Any]) -> list[SavedReply]:
    """Pair the replies of one file with the requests of another, in order. `pictures` are paths, by request field."""
    bodies = [body for _, body in read_json_objects(file)]
    requests = [body for _, body in read_json_objects(request_file)]
    if not bodies or len(bodies) != len(requests):
        raise InvalidRequestError(f"{file} has {len(bodies)} replies, and {request_file} has {len(requests)} requests")
    uploads = {name: _as_data_urls(paths) for name, paths in pictures.items()}
    replies = []
    for number, (body, request) in enumerate(zip(bodies, requests, strict=True), start=1):
        label = f"{file}, reply {number}" if len(bodies) > 1 else str(file)
        if not is_http_reply(body) or not isinstance(body.get("model"), str):
            raise InvalidRequestError(f"{label} is not the body of a successful reply from `omni serve`")
        if request.get("stream") or request.get("response_format") == "file":
            raise InvalidRequestError(f"{label} cannot be verified: its request asks for a reply that is not JSON")
        if not _digests_in(body):
            raise InvalidRequestError(f"{label} has no digest; start the server with --bit-exact")
        replies.append(SavedReply(label, body, request | uploads))
    return replies


def _as_data_urls(paths: Path | list[Path]) -> str | list[Any]:
    if isinstance(paths, list):
        return [_as_data_urls(path) for path in paths]
    return f"data:image/png;base64,{base64.b64encode(read_file(paths)).decode()}"  # the server goes by the contents


def _routes_of(reply: Body, request: Body) -> list[str]:
    """The routes that write a reply of this shape. Where there are two, they differ in their defaults."""
    if str(reply.get("object")) in _ROUTES:
        return [_ROUTES[reply["object"]]]
    if "results" in reply:
        return ["/v1/rerank", "/v2/rerank"]
    item_keys = {path.removeprefix("data[0].").partition("[")[0] for path, _, _ in _pairs(reply, reply)}
    for key, route in _ROUTES_BY_ITEM.items():
        if key in item_keys:
            return [route]
    if "image" in request or "control_image" in request:
        return ["/v1/images/edits", "/v1/images/generations"]
    return ["/v1/images/generations"]


def _with_seed(request: Body, reply: Body) -> Body:
    """A request with no seed, or with -1, was given one, and a stream of noise to go with it. The reply names both."""
    fields = {name: value for name, value in request.items() if value is not None}
    if isinstance(fields.get("extra_body"), dict):
        fields = fields.pop("extra_body") | fields
    if "seed" not in reply or fields.get("seed") not in (None, -1):
        return request
    return {"generator_device": reply.get("generator_device"), **fields, "seed": reply["seed"]}


def _digests_in(body: Body) -> list[Digest]:
    texts = [str(value) for path, value, _ in _pairs(body, body) if path.rpartition(".")[2] == "digest"]
    return [Digest(*text.split(":")) for text in texts if text.count(":") == 2]


def _pairs(shown: Any, own: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Walk two JSON values together, and yield each place where they cannot be taken further apart."""
    if isinstance(shown, dict) and isinstance(own, dict):
        for name in shown | own:
            yield from _pairs(shown.get(name), own.get(name), f"{path}.{name}" if path else name)
    elif isinstance(shown, list) and isinstance(own, list) and len(shown) == len(own) and path != "warnings":
        for index, items in enumerate(zip(shown, own, strict=True)):
            yield from _pairs(*items, f"{path}[{index}]")
    else:
        yield path, shown, own


def _without_indexes(path: str) -> str:
    return re.sub(r"\[\d+]", "[]", path)


def _field_difference(path: str, shown: Any, own: Any) -> str | None:
    if shown == own or (shown in _EMPTY and own in _EMPTY) or _NOT_REPEATABLE.fullmatch(_without_indexes(path)):
        return None
    if _PICTURE.fullmatch(_without_indexes(path)) and isinstance(shown, str) and isinstance(own, str):
        return _picture_difference(path, shown, own)
    return f"the file's {path} is not what its request gives, so one of them has been changed since"


def _picture_difference(path: str, shown_text: str, own_text: str) -> str | None:
    """Two encoders may write other bytes for the same pixels, and a PNG's metadata tells of the machine."""
    shown_header, _, shown_data = shown_text.rpartition(",")
    own_header, _, own_data = own_text.rpartition(",")
    own = Image.open(io.BytesIO(base64.b64decode(own_data)))
    try:
        shown = Image.open(io.BytesIO(base64.b64decode(shown_data, validate=True)), formats=[str(own.format)])
        is_alike = (shown_header, shown.mode, shown.size) == (own_header, own.mode, own.size)
        if is_alike and _shown_by(shown) == _shown_by(own):
            return None
    except (OSError, ValueError, Image.DecompressionBombError):
        return f"the file's {path} is not a {own.format} picture, so it has been changed since"
    if own.format == "PNG":
        return f"the file's {path} is not the picture of its digest, so it has been changed since"
    return (
        f"the file's {path} cannot be verified: {own.format} is lossy, and this one has other pixels than the encoder "
        "here gives; ask for a PNG"
    )


def _shown_by(picture: Image.Image) -> tuple[object, ...]:
    request = json.loads(picture.info.get("omni", "{}"))
    described = request.get("request") if isinstance(request, dict) else request
    is_plain = has_plain_colours(picture) and not getattr(picture, "is_animated", False)
    return picture.tobytes(), is_plain, dict(picture.getexif()), described
