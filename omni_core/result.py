"""What callers get back: progress while a request runs, and one result when it ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from omni_core.errors import OmniError
from omni_core.request import Request

if TYPE_CHECKING:
    from PIL.Image import Image

FinishReason = Literal["stop", "length", "abort", "error", "rejected"]


@dataclass(frozen=True)
class Logprob:
    """A token's log probability under the model's own distribution, before penalties and temperature."""

    token_id: int
    token: str
    logprob: float
    top: tuple[Logprob, ...] = ()  # the likeliest tokens at the same position
    bytes: tuple[int, ...] | None = None  # the token in UTF-8, which may be part of a character


@dataclass(frozen=True)
class ToolCall:
    """A language model's call of one of the request's tools."""

    id: str  # give it as the `tool_call_id` of the message that has the tool's answer
    name: str
    arguments: str  # a JSON object


@dataclass(frozen=True)
class Timing:
    """Seconds from a request's admission until each event. One that did not happen is None."""

    started: float | None = None
    first_step: float | None = None  # for a reply, its first token
    ended: float | None = None


@dataclass(frozen=True)
class TransformInfo:
    """What a result says about one transform of the model that made it."""

    name: str
    description: str
    lossy: bool


@dataclass
class Output:
    """One of a request's `n` outputs. The built-in kinds have fields of their own, and any kind can use `data`."""

    image: Image | None = None
    frames: list[Image] = field(default_factory=list)
    fps: float | None = None
    text: str | None = None
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    embedding: Any = None  # a NumPy array of float32
    prompt_tokens: int = 0
    finish_reason: FinishReason = "stop"
    generator_device: str | None = None  # the noise stream that was used
    warnings: list[str] = field(default_factory=list)
    probe_data: dict[str, Any] = field(default_factory=dict)  # by the probe's name
    measures: list[str] = field(default_factory=list)  # what was done to fit the request in memory
    data: dict[str, Any] = field(default_factory=dict)  # the values of a plugin's kind of request, by name
    untracked_noise: list[str] = field(default_factory=list)  # where noise came from, other than the request's stream
    cached_tokens: int = 0  # of the prompt's tokens, those that were found in the KV cache and not computed
    digest: str | None = None  # under `bit_exact`: VERSION:WEIGHTS:VALUES, which is the same on any device
    reasoning: str | None = None  # what a language model thought before its reply
    reasoning_tokens: int = 0  # of `token_ids`, those up to the end of the reasoning's text
    tool_calls: list[ToolCall] = field(default_factory=list)
    draft_tokens: int = field(default=0, compare=False)  # under speculation, the tokens that were guessed and checked
    accepted_draft_tokens: int = field(default=0, compare=False)  # those of them that the model then picked
    audio: Any = None  # speech, or a video's sound: a NumPy array of float32, from -1 to 1, with a row for each channel
    sample_rate: int | None = None  # of `audio`
    # The kernels, graphs and the like that its worker has tried, by name: "on", or "off: " and the reason.
    fast_paths: dict[str, str] = field(default_factory=dict, compare=False)
    # These two are filled in if a chat request asks for them. The first logprob is NaN, as no token comes before it.
    prompt_token_ids: list[int] = field(default_factory=list)
    prompt_logprobs: list[Logprob] = field(default_factory=list)

    def save_audio(self, path: str | PathLike[str]) -> None:
        """Write the sound in the format of the file's suffix: .wav, .mp3, .opus, .flac, .aac or .pcm."""
        from omni_io import audio_format_of, encode_audio, written_aside

        if self.audio is None or not self.sample_rate:
            raise ValueError("this output has no sound")
        file = encode_audio(self.audio, self.sample_rate, audio_format_of(Path(path)))
        with written_aside(path) as draft:
            draft.write_bytes(file)

    def save_video(self, path: str | PathLike[str]) -> None:
        """Write the frames and any sound to an MP4 file. If that fails, an older file is left as it was."""
        from omni_io import write_mp4, written_aside

        if not self.frames or not self.fps:
            raise ValueError("this output is not a video")
        with written_aside(path) as draft:
            write_mp4(self.frames, self.fps, draft, self.audio, self.sample_rate)


@dataclass(unsafe_hash=True)  # not frozen, which would triple the cost of making one for each token
class Progress:
    """How many steps a request has done, over all its outputs, and what the last step added to output `index`."""

    request_id: str
    done: int
    total: int
    index: int = 0
    text: str = ""
    logprobs: tuple[Logprob, ...] = ()
    data: dict[str, Any] | None = None  # what else the step added, such as a reply's "reasoning" and "tool_calls"
    tokens_read: int = 0  # of a text model's input


def _of_first_output(name: str) -> Any:
    """A property that reads a field of a result's first output. It is None if there is no output."""

    def read(result: Result) -> object:
        if not result.outputs:
            return None
        return getattr(result.outputs[0], name)

    return property(read)


@dataclass
class Result:
    """How one request ended, and what it made."""

    request_id: str
    finish_reason: FinishReason
    request: Request | None = None  # with the defaults and the seed filled in
    outputs: list[Output] = field(default_factory=list)
    error: OmniError | None = None
    # The work that was done, even if the request was aborted or failed.
    steps_done: int = 0  # summed over its outputs; a step of a reply is a token
    tokens_read: int = 0  # of a text model's input
    # What shaped the numbers, besides the request and the weights.
    settings: dict[str, object] = field(default_factory=dict)  # those marked `AffectsNumbers`, and the `revision`
    transforms: tuple[TransformInfo, ...] = ()
    timing: Timing = field(default=Timing(), compare=False)

    frames = _of_first_output("frames")
    audio = _of_first_output("audio")
    sample_rate = _of_first_output("sample_rate")
    text = _of_first_output("text")
    token_ids = _of_first_output("token_ids")
    logprobs = _of_first_output("logprobs")
    embedding = _of_first_output("embedding")
    generator_device = _of_first_output("generator_device")
    data = _of_first_output("data")
    digest = _of_first_output("digest")
    reasoning = _of_first_output("reasoning")
    tool_calls = _of_first_output("tool_calls")
    fast_paths = _of_first_output("fast_paths")

    @property
    def score(self) -> float | None:
        """A document's relevance, or the probability of a text's likeliest label."""
        return (self.data or {}).get("score")

    @property
    def seed(self) -> int | None:
        return getattr(self.request, "seed", None)

    @property
    def warnings(self) -> list[str]:
        """The warnings of all the outputs, each given once."""
        return list(dict.fromkeys(warning for output in self.outputs for warning in output.warnings))

    @property
    def images(self) -> list[Image]:
        """The picture of each output. When saved as PNG, each carries the request that makes it again."""
        from PIL.PngImagePlugin import PngInfo

        images = [output.image for output in self.outputs if output.image is not None]
        for image in images:
            if "omni" in image.info:  # a plain `save` would leave it out
                chunks = PngInfo()
                chunks.add_text("omni", image.info["omni"])
                image.encoderinfo = {"pnginfo": chunks}
        return images
