"""The names of the formats in which sound is written. Importing this module loads no codec."""

from pathlib import Path
from typing import Literal, cast, get_args

from omni_core import SetupError

AudioFormat = Literal["mp3", "wav", "opus", "flac", "aac", "pcm"]


def audio_format_of(path: Path) -> AudioFormat:
    """The format that a file's suffix stands for, or a `SetupError`."""
    name = path.suffix.lower().removeprefix(".").replace("ogg", "opus")
    if name not in get_args(AudioFormat):
        raise SetupError(f"cannot write {path}: end its name in one of .{', .'.join(get_args(AudioFormat))}")
    return cast(AudioFormat, name)
