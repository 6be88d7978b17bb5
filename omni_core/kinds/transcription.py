"""Requests for the text of a recording, and the OpenAI route that serves them."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field

from omni_core.errors import InvalidRequestError
from omni_core.kind import RequestKind, Route, RouteOptions
from omni_core.request import SeededRequest, Text, as_list_field
from omni_core.result import Output, Result
from omni_io import TranscriptFormat, format_transcript, needs_timestamps


class TranscribeRequest(SeededRequest):
    """A recording of speech to write down."""

    audio: Any = Field(description="A path, a file's bytes, a data URL, or an array of samples at the model's rate.")
    n: int = Field(1, ge=1, le=1, description="A recording has one transcript.")
    language: str | None = Field(None, max_length=40, description="Such as en or german. Default: it is detected.")
    prompt: Text | None = Field(None, description="Text in the style of the recording, such as names that it has.")
    temperature: float = Field(0, ge=0, le=2, description="0 takes the likeliest token.")
    timestamps: bool = Field(False, description="Divide even a short recording into timed segments.")


class TranscriptionOptions(RouteOptions):
    response_format: TranscriptFormat = "json"
    timestamp_granularities: Annotated[list[Literal["segment"]] | None, BeforeValidator(as_list_field)] = Field(
        None, description="Times are given for segments, and not for words."
    )
    chunking_strategy: Literal["auto"] | None = Field(
        None, description="A long recording is always divided where the model ends a segment."
    )
    stream: bool = Field(False, description="Only false is supported.")


class TranscriptionRoute(Route[TranscriptionOptions]):
    """The text of a recording, as JSON, plain text or subtitles."""

    path = "/v1/audio/transcriptions"
    options_type = TranscriptionOptions
    inputs_field = "file"
    input_name = "audio"
    takes_forms = True
    takes_several = False

    def request_fields(self, fields: dict[str, object], options: TranscriptionOptions) -> dict[str, object]:
        audio = fields["audio"]
        is_data_url = isinstance(audio, str) and audio.startswith("data:")
        if not is_data_url and not isinstance(audio, bytes):  # the preparer would take any other text for a path
            raise InvalidRequestError("file: give an upload or a base64 data URL; this server opens no file or address")
        if options.stream:
            raise InvalidRequestError("stream: it is not supported, other than as false")
        if needs_timestamps(options.response_format):
            return {**fields, "timestamps": True}
        return fields

    def reply(self, model: str, results: list[Result], options: TranscriptionOptions) -> dict[str, object] | str:
        [result] = results
        return format_transcript(result, options.response_format)


class TranscriptionKind(RequestKind):
    name = "transcription"
    request_type = TranscribeRequest
    usage = "it is a speech model, so use `omni transcribe` or `Omni.transcribe`"
    routes = (TranscriptionRoute(),)

    def arrays(self, output: Output) -> dict[str, np.ndarray]:
        """The transcript's token ids, timestamps included, and the mean log probability of each segment."""
        logprobs = [segment["avg_logprob"] for segment in output.data["segments"]]
        return {"token_ids": np.asarray(output.token_ids, dtype=np.int64), "logprobs": np.asarray(logprobs)}
