"""Writes a transcript in the formats of OpenAI's API."""

import html
import math
from typing import Any, Literal

from omni_core import Result

TranscriptFormat = Literal["json", "verbose_json", "text", "srt", "vtt"]


def needs_timestamps(file_format: TranscriptFormat) -> bool:
    """Whether a request for this format should set `timestamps`."""
    return file_format not in ("json", "text")


def format_transcript(result: Result, file_format: TranscriptFormat) -> dict[str, object] | str:
    """The result of a `TranscribeRequest` as a JSON object, or as the text of a file."""
    data = result.data
    usage = {"type": "duration", "seconds": math.ceil(data["duration"])}
    brief: dict[str, object] = {"text": result.text, "usage": usage}
    if result.warnings:
        brief |= {"finish_reason": result.finish_reason, "warnings": result.warnings}
    if file_format == "json":
        return brief
    if file_format == "verbose_json":
        return {"task": "transcribe", **brief, "seed": result.seed, **data}
    if file_format == "text":
        return f"{result.text}\n"

    spoken = [segment for segment in data["segments"] if segment["text"].strip()]
    if file_format == "vtt":
        cues = [f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in spoken]
        return "WEBVTT\n\n" + "".join(cues)
    return "".join(f"{number}\n{_times(each, ',')}\n{_line(each)}\n\n" for number, each in enumerate(spoken, start=1))


def _line(segment: dict[str, Any]) -> str:
    """A segment's text on one line, because an empty line would end the subtitle."""
    return " ".join(segment["text"].split())


def _times(segment: dict[str, Any], decimal_mark: str) -> str:
    return f"{_clock(segment['start'], decimal_mark)} --> {_clock(segment['end'], decimal_mark)}"


def _clock(seconds: float, decimal_mark: str) -> str:
    whole_seconds, milliseconds = divmod(round(seconds * 1000), 1000)
    minutes, whole_seconds = divmod(whole_seconds, 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours:02}:{minutes:02}:{whole_seconds:02}{decimal_mark}{milliseconds:03}"
