"""The command `omni transcribe`."""

import json
import sys
from pathlib import Path
from typing import Annotated

import typer

from omni_core import Omni, TranscribeRequest
from omni_core.sdk import ModelArgument, progress_bar, with_flags
from omni_io import OutputGuard, TranscriptFormat, format_transcript, needs_timestamps, read_file, write_text_file
from omni_transformers.file_runs import Flags

_FORMAT_OF_SUFFIX: dict[str, TranscriptFormat] = {".srt": "srt", ".vtt": "vtt", ".json": "verbose_json"}


@with_flags(TranscribeRequest, omit=["audio", "n"])
def transcribe(
    model: ModelArgument,
    file: Annotated[Path, typer.Argument(metavar="FILE", help="Audio, or a video with sound; - is standard input.")],
    request: Flags,
    settings: Flags,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="Default: standard output.")] = None,
    file_format: Annotated[
        TranscriptFormat | None, typer.Option("--format", help="Default: by the suffix of -o, or text.")
    ] = None,
) -> None:
    """Write down the speech in a recording, as text, JSON or subtitles."""
    OutputGuard(model, file, settings=settings).check(output)
    file_format = file_format or _FORMAT_OF_SUFFIX.get(output.suffix.lower() if output else "", "text")
    audio = sys.stdin.buffer.read() if str(file) == "-" else read_file("audio", file)
    parsed = TranscribeRequest(audio=audio, **{"timestamps": needs_timestamps(file_format), **request})

    with Omni(model, **settings) as omni, progress_bar("Transcribing") as show:
        [result] = omni.transcribe(parsed, on_progress=show)
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)
    transcript = format_transcript(result, file_format)
    text = transcript if isinstance(transcript, str) else json.dumps(transcript, ensure_ascii=False) + "\n"
    if output:
        write_text_file(output, text)
    else:
        sys.stdout.buffer.write(text.encode())
