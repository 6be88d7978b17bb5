"""The command `omni speak`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from omni_core import InvalidRequestError, Omni, SpeakRequest
from omni_core.sdk import ModelArgument, progress_bar, with_flags
from omni_io import OutputGuard, audio_format_of, piped_text, read_text_file
from omni_transformers.file_runs import Flags


@with_flags(SpeakRequest, omit=["input", "n"])
def speak(
    model: ModelArgument,
    request: Flags,
    settings: Flags,
    output: Annotated[Path, typer.Option("-o", "--output", help="A .wav, .mp3, .opus, .flac, .aac or .pcm file.")],
    text: Annotated[str | None, typer.Argument(metavar="TEXT", help="Default: standard input.")] = None,
    file: Annotated[Path | None, typer.Option(help="A file that holds the text.")] = None,
) -> None:
    """Read a text aloud, or make the music or the sound that it describes."""
    if file and text is not None:
        raise InvalidRequestError("give either a text or --file")
    audio_format_of(output)
    OutputGuard(model, file, settings=settings).check(output)
    if text is None:
        text = read_text_file(file) if file else piped_text()
    parsed = SpeakRequest(input=text, **request)

    with Omni(model, **settings) as omni, progress_bar("Speaking") as show:
        [result] = omni.speak(parsed, on_progress=show)
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)
    result.outputs[0].save_audio(output)
    digest = f", digest {result.digest}" if result.digest else ""
    print(f"{output}: {result.audio.shape[1] / result.sample_rate:.1f} s, seed {result.seed}{digest}")
