"""Talks to the server under test. Importing this module loads no torch."""

import json
import os
import re
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

from omni_core import GenerationError, SetupError
from omni_core.sdk import describe

# OpenAI's own variable is not read, as its key is not meant for this server.
KEY_VARIABLE = "OMNI_CANDIDATE_API_KEY"
_TIMEOUT_SECONDS = 1800  # a picture may take that long
_MAX_ANSWER_BYTES = 2**28
_SHOWN_CHARACTERS = 300
Json = dict[str, Any]


class RefusedError(GenerationError):
    """The server has answered with an error."""


def is_url(target: str) -> bool:
    return target.strip().lower().startswith(("http://", "https://"))


class _NoRedirects(HTTPRedirectHandler):
    def redirect_request(self, *arguments: object) -> None:
        """The prompts and the key go only where the user has said."""


class Server:
    """The target `URL[,model=NAME]`. The URL may end in `/v1`."""

    def __init__(self, target: str) -> None:
        url, _, self.model = (part.strip() for part in re.sub(r",\s*model\s*=", "\0", target, count=1).partition("\0"))
        try:
            parts = urlsplit(url)
            is_plain = parts.hostname and parts.port != 0 and not (parts.username or parts.query or "," in url)
        except ValueError:
            is_plain = False
        if not is_plain:
            raise SetupError(f"a server is written URL[,model=NAME], and any key goes in {KEY_VARIABLE}")
        self.url = url.rstrip("/").removesuffix("/v1")

    def choose_model(self, recorded_name: str) -> None:
        """Ask the server what it serves, which also shows that it is there."""
        try:
            names = [str(entry["id"]) for entry in self._call("/v1/models", None)["data"]]
        except (GenerationError, KeyError, TypeError) as error:
            raise SetupError(f"{self.url} does not list its models, as an OpenAI server would: {error}") from None
        if self.model:
            return
        if recorded_name not in names and len(names) != 1:
            raise SetupError(f"{self.url} serves {', '.join(names)}; choose one, as in {self.url},model=NAME")
        self.model = recorded_name if recorded_name in names else names[0]

    def post(self, path: str, body: Json) -> Json:
        return self._call(path, {"model": self.model, **body})

    def post_first(self, path: str, *bodies: Json) -> Json | None:
        """The answer to the first of these bodies that the server takes, as servers differ in the fields they know."""
        for body in bodies:
            try:
                return self.post(path, body)
            except RefusedError:
                continue
        return None

    def _call(self, path: str, body: Json | None) -> Json:
        headers = {"Content-Type": "application/json"}
        if os.environ.get(KEY_VARIABLE):
            headers["Authorization"] = f"Bearer {os.environ[KEY_VARIABLE].strip()}"
        request = Request(self.url + path, None if body is None else json.dumps(body).encode(), headers)
        try:
            with build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_SECONDS) as response:
                return json.loads(response.read(_MAX_ANSWER_BYTES))
        except HTTPError as error:
            if error.code == 401:
                raise SetupError(f"{self.url} wants a key, or another one; put it in {KEY_VARIABLE}") from None
            reason = error.read(_SHOWN_CHARACTERS).decode(errors="replace")
            raise RefusedError(f"the server answers {path} with {error.code}: {reason!r}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise GenerationError(f"no answer to {path} could be read: {describe(error)}") from None
