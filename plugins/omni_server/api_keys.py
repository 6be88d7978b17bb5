"""Tells clients apart by their API keys, so that none sees another's video jobs or cached prompts."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated

from pydantic import SecretStr, TypeAdapter

from omni_core import ChatRequest
from omni_server.errors import UnauthorizedError
from omni_server.protocol.parsing.field_limits import check_field
from omni_server.protocol.requests.fields import validate_field

NO_KEY = ""  # the id of every client of a server that has no keys
USER_FIELDS = ("user", "safety_identifier", "prompt_cache_key")  # OpenAI is replacing the first with the other two
_CACHE_SALT: TypeAdapter[str | None] = TypeAdapter(Annotated[str | None, ChatRequest.model_fields["cache_salt"]])


@dataclass(frozen=True)
class Client:
    """The holder of one API key."""

    id: str = NO_KEY  # the key's SHA-256, which is stored as the owner of its video jobs
    is_first: bool = True  # among the server's keys

    @property
    def job_owners(self) -> tuple[str, ...]:
        """The owners whose video jobs it may see. A job that was stored without a key belongs to the first key."""
        return (self.id, NO_KEY) if self.is_first else (self.id,)

    def cache_salt(self, user_id: str, own_salt: object) -> str:
        """Return the prefix cache's salt for a request, which is made of the key, the user and the body's salt."""
        parts = [self.id, user_id, validate_field("cache_salt", own_salt, _CACHE_SALT)]
        return _sha256(json.dumps(parts))


class ApiKeys:
    """The keys of a server. It looks them up by their hashes, so the time that takes tells nothing of a key."""

    def __init__(self, keys: Sequence[SecretStr]) -> None:
        ids = [hashlib.sha256(key.get_secret_value().encode()).hexdigest() for key in keys]
        self._clients = {key_id: Client(key_id, is_first=key_id == ids[0]) for key_id in ids}

    def client_of(self, authorization: str) -> Client:
        """Return the client that sends this Authorization header, or raise `UnauthorizedError`."""
        if not self._clients:
            return Client()
        scheme, _, key = authorization.encode("latin-1").partition(b" ")
        client = self._clients.get(hashlib.sha256(key).hexdigest())
        if scheme.lower() != b"bearer" or client is None:
            raise UnauthorizedError("this server needs its key, as the header Authorization: Bearer KEY")
        return client


def user_id_in(fields: Mapping[str, object]) -> str:
    """A short id for the end user whom a body names. It is empty if the body names none."""
    user_id = ""
    for name in USER_FIELDS:
        value = fields.get(name)
        if isinstance(value, str):
            user_id += name + _sha256(value)
        elif value is not None:  # some clients send a number
            check_field(name, value)
            user_id += name + _sha256(repr(value))
    return user_id


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="surrogatepass")).hexdigest()
