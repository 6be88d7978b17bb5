"""The settings of `omni serve`."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, ByteSize, Field, SecretStr
from pydantic_settings import NoDecode

from omni_core import SettingsSection

# The core's settings for which a server needs other defaults than a script.
SERVING_DEFAULTS = {
    "distributed_executor_backend": "process",
    "max_waiting_queue_length": 256,
    "max_waiting_queue_bytes": ByteSize(256 * 2**20),
    "step_timeout": 900,
    "auto_compile": True,
}


def _split_at_commas(value: object) -> object:
    """Gather the values of a repeated flag, and split each at its commas."""
    items = [value] if isinstance(value, str) else value
    if not isinstance(items, list):
        return value
    return [part.strip() for item in items for part in str(item).split(",")]


def _as_origin(text: str) -> str:
    origin = text.removesuffix("/").lower()
    if origin != "*" and not re.fullmatch(r"[a-z][a-z0-9+.-]*://[^/\s*]+", origin):
        raise ValueError("write an origin as SCHEME://HOST or SCHEME://HOST:PORT")
    return origin


def _as_keys(value: object) -> object:
    """Turn the setting into a list of keys. A text is one key, commas and all, unless it is a JSON list."""
    # Other empty variables count as unset. This one is what `OMNI_API_KEY=$KEY` gives when KEY is missing.
    if not os.environ.get("OMNI_API_KEY", "unset").strip():
        return [""]
    if not isinstance(value, str):
        return value
    if value.startswith("["):
        with suppress(ValueError):
            return json.loads(value)
    return [value]


def _refuse_blank(key: SecretStr) -> SecretStr:
    if not key.get_secret_value().strip():
        raise ValueError("the key is empty; give one, or unset OMNI_API_KEY for a server that needs none")
    return key


_Key = Annotated[SecretStr, AfterValidator(_refuse_blank)]
_Origins = list[Annotated[str, AfterValidator(_as_origin)]]
_LogLevel = Annotated[Literal["debug", "info", "warning", "error"], BeforeValidator(lambda name: str(name).lower())]


class ServerSettings(SettingsSection):
    """Where the server listens, where it keeps video jobs, and how much it lets a request ask for."""

    command = "serve"
    title = "Server"

    host: str = Field("127.0.0.1", description="The address to listen on.")
    port: int = Field(8000, ge=0, lt=2**16, description="The port to listen on. 0 takes a free one.")
    api_key: Annotated[list[_Key] | None, NoDecode, BeforeValidator(_as_keys)] = Field(
        None, min_length=1, description="A key that clients send as a bearer token. Repeat it for several."
    )
    served_model_name: str | None = Field(None, description="A name for each model, in order: A,B.")
    models: dict[str, dict[str, Any]] | None = Field(None, description="Each model's own settings, by its name.")
    log_level: _LogLevel = Field("info", description="debug, info, warning or error. info has a line for each request.")
    allowed_origins: Annotated[_Origins | None, NoDecode, BeforeValidator(_split_at_commas)] = Field(
        None, description="Origins whose pages may call this server, such as http://localhost:3000."
    )
    truncate_inputs: bool = Field(False, description="Cut a text to embed, rerank or classify if it is too long.")
    data_dir: Path | None = Field(None, description="Where video jobs are kept. Default: ~/.local/share/omni-core.")
    video_expiry: float = Field(86400, gt=0, description="Seconds for which a finished video job is kept.")
    request_time_limit: float = Field(600, gt=0, description="Seconds for a request, other than a video job.")
    shutdown_delay: float = Field(0, ge=0, description="Seconds after SIGTERM for which only /ready says no.")
    shutdown_timeout: float = Field(30, ge=0, description="Seconds for which SIGTERM waits for work under way.")
    max_body_size: ByteSize = Field(ByteSize(32 * 2**20), gt=0, description="Bytes of a request.")
    max_total_body_size: ByteSize = Field(
        ByteSize(128 * 2**20), gt=0, description="Bytes of all large requests that have no answer yet."
    )
    body_timeout: float = Field(30, gt=0, description="Seconds for which a request's body may stall.")
    max_generated_image_size: int = Field(2048 * 2048, ge=1, description="Pixels of a picture or a frame.")
    max_num_frames: int = Field(257, ge=1, description="Frames of a video.")
    max_inference_steps: int = Field(200, ge=1, description="Denoising steps. A pipeline's default is held to it too.")
    max_n: int = Field(16, ge=1, description="Outputs of one input.")
    max_items: int = Field(2048, ge=1, description="Texts or prompts in one request.")
    max_total_logprobs: int = Field(
        1_000_000, ge=1, description="Log probabilities, alternatives included, that several replies may ask for."
    )

    def job_folder(self) -> Path:
        """The folder for video jobs. Its default follows the XDG convention, on macOS too."""
        if self.data_dir:
            return self.data_dir
        user_data = os.environ.get("XDG_DATA_HOME") or Path.home() / ".local/share"
        return Path(user_data, "omni-core")
