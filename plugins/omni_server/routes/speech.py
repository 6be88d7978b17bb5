"""OpenAI's route for speech. A text of several sentences is sent as each is ready."""

import asyncio
import base64
from collections.abc import AsyncIterator, Iterator
from functools import partial
from typing import Literal

from fastapi import Request as HttpRequest
from fastapi.responses import Response
from pydantic import Field

from omni_core import Progress, Result, RouteOptions, SpeakRequest
from omni_core.sdk import fresh_seed
from omni_io import AudioEncoder, AudioFormat, audio_media_type, encode_audio
from omni_server.context import context_of, wait_for
from omni_server.errors import field_error
from omni_server.protocol.openapi import Body
from omni_server.protocol.parsing.bodies import read_body
from omni_server.protocol.replies.headers import digest_header
from omni_server.protocol.replies.sse import CancellingResponse, Chunk, stream_reply
from omni_server.protocol.requests.fields import Fields, adapt_noise, take_options
from omni_server.routes.router import ModelRouter
from omni_server.service import Service

router = ModelRouter()


class SpeechOptions(RouteOptions):
    response_format: AudioFormat = "mp3"
    stream_format: Literal["audio", "sse"] = Field("audio", description="With sse, the bytes come in events.")
    stream: bool | None = Field(None, description="With false, the answer waits, and its header states its length.")


class _Sound:
    """Encodes the pieces of one sound. Their rate is known only from the first."""

    def __init__(self, audio_format: AudioFormat) -> None:
        self._format = audio_format
        self._encoder: AudioEncoder | None = None

    def add(self, step: Progress) -> bytes:
        if not step.data:
            return b""
        self._encoder = self._encoder or AudioEncoder(self._format, step.data["sample_rate"], len(step.data["audio"]))
        return self._encoder.add(step.data["audio"])

    def finish(self) -> bytes:
        return self._encoder.finish() if self._encoder else b""


@router.model_route(
    "/v1/audio/speech", Body([SpeakRequest, SpeechOptions]), queues=[SpeakRequest], response_class=Response
)
async def speech(request: HttpRequest) -> Response:
    """Reads a text aloud, or makes the music or the sound that it describes."""
    context = context_of(request)
    model, fields, options = await read_body(request, _parse_body)
    generate = partial(context.generate, model, [fields])
    sound = _Sound(options.response_format)
    if options.stream_format == "sse":
        on_step, on_end = partial(_events_of_step, sound), partial(_last_events, sound)
        return await stream_reply(request, generate, on_step, on_end, has_named_events=True)

    seed = fields["seed"] = context.service.with_defaults(model, fields).get("seed", fresh_seed())
    headers = {"x-seed": str(seed)}  # it is sent before the result is there
    steps: asyncio.Queue[Progress | None] = asyncio.Queue()

    def on_progress(step: Progress) -> None:
        if step.data and options.stream is not False:
            steps.put_nowait(step)

    def on_done(task: asyncio.Task[list[Result]]) -> None:
        if not task.cancelled():
            task.exception()  # or asyncio would log it as never retrieved, if the client has gone
        steps.put_nowait(None)

    work = asyncio.create_task(wait_for(request, generate(on_progress), watch_client=False))
    work.add_done_callback(on_done)
    context.cleanup.callback(work.cancel)
    first = await wait_for(request, steps.get())
    media_type = audio_media_type(options.response_format)
    if first is None or first.total == 1:
        [result] = await wait_for(request, work)
        file = await asyncio.to_thread(encode_audio, result.audio, result.sample_rate, options.response_format)
        return Response(file, headers=headers | digest_header([result.digest]), media_type=media_type)

    context.warn(first.data["warnings"] if first.data else ())

    async def pieces() -> AsyncIterator[bytes]:
        step: Progress | None = first
        while step:
            yield await asyncio.to_thread(sound.add, step)
            step = await steps.get()
        work.result()  # a failure breaks the connection, so that no client takes a part for the whole
        yield sound.finish()

    return CancellingResponse(pieces(), work, headers, media_type)


def _events_of_step(sound: _Sound, step: Progress) -> Iterator[Chunk]:
    return _delta(sound.add(step))


def _last_events(sound: _Sound, results: list[Result]) -> Iterator[Chunk]:
    yield from _delta(sound.finish())
    [result] = results
    usage = dict.fromkeys(("input_tokens", "output_tokens", "total_tokens"), 0)
    extras = {"warnings": result.warnings, "digest": result.digest}
    yield {
        "type": "speech.audio.done",
        "usage": usage,
        "seed": result.seed,
        **{name: value for name, value in extras.items() if value},
    }


def _delta(data: bytes) -> Iterator[Chunk]:
    if data:
        yield {"type": "speech.audio.delta", "audio": base64.b64encode(data).decode()}


def _parse_body(service: Service, fields: Fields) -> tuple[str, Fields, SpeechOptions]:
    model = service.choose_model(fields.pop("model", None), SpeakRequest)
    options = take_options(fields, SpeechOptions)
    if fields.pop("instructions", ""):
        raise field_error("instructions", "no served model can follow them; leave them out")
    if options.stream is False and options.stream_format == "sse":
        raise field_error("stream", "it cannot be false with stream_format sse")
    if isinstance(voice := fields.get("voice"), dict):  # OpenAI's form for a voice of one's own
        fields["voice"] = voice.get("id")
    adapt_noise(fields)
    return model, fields, options
