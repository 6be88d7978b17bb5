"""The command `omni generate`, which writes pictures or video to files."""

import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any

import typer
from PIL import Image

from omni_core import Engine, ImageRequest, InvalidRequestError, Omni, Output, Result, SetupError, VideoRequest
from omni_core.sdk import ModelArgument, describe, progress_bar, with_flags
from omni_diffusers.payload import VisualRequest
from omni_io import Line, OutputGuard, check_writable, input_file, require_mp4_writer, without_alpha, written_aside

Flags = dict[str, Any]  # the flags that the user gave, by the names of their fields

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp", ".mp4")
_SUFFIXES_WITH_ALPHA = (".png", ".webp")


@with_flags(ImageRequest, VideoRequest)
def generate(
    model: ModelArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The picture or video. With -n: NAME-0.png, NAME-1.png, ...")
    ],
    request: Flags,
    settings: Flags,
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines or JSON Lines: NAME-LINE.png.")] = None,
) -> None:
    # Whatever can be refused is refused before the model loads.
    checked_request = _request_for(output, request)
    guard = OutputGuard(model, request, file, settings=settings)
    if _is_video(output):
        require_mp4_writer()
    if file:
        check_writable(_path_for(output, 1))
        _generate_from_file(model, file, output, guard, request, settings)
        return
    for path in _numbered_paths(output, checked_request.n):
        guard.check(path)
    with Omni(model, **settings) as omni, progress_bar("Denoising") as on_progress:
        _check_model_makes(output, omni.engine)
        [result] = omni.generate(checked_request, on_progress=on_progress)
    _save_result(result, output, omni.engine)


def _is_video(path: Path) -> bool:
    return path.suffix.lower() == ".mp4"


def _request_for(output: Path, fields: Flags) -> VisualRequest:
    """The request that the flags describe. The name of the output file says whether it is for a video."""
    if output.suffix.lower() not in _SUFFIXES:
        raise SetupError(f"cannot write {output}: end its name in .png, .jpg, .webp or .mp4")
    request_type = VideoRequest if _is_video(output) else ImageRequest
    for name in fields:
        if name not in request_type.model_fields:
            raise InvalidRequestError(f"--{name.replace('_', '-')} does not go with a {output.suffix} file")
    return request_type(**fields)


def _generate_from_file(
    model: str, file: Path, output: Path, guard: OutputGuard, fields: Flags, settings: Flags
) -> None:
    """Run each line of a file, and name its outputs by the line's number."""
    if "prompt" in fields:
        raise InvalidRequestError("--prompt does not go with --file")

    def check_outputs(line: Line, request: VisualRequest) -> None:
        for path in _numbered_paths(_path_for(output, line.number), request.n):
            guard.check(path)

    with input_file(file, "prompt") as inputs, Engine(model, **settings) as engine:
        _check_model_makes(output, engine)
        inputs.validate(engine, fields, guard, check_outputs)
        with ThreadPoolExecutor(1) as writer:  # it encodes one result while the next request's steps run
            saving = writer.submit(lambda: None)
            try:
                for line, result in inputs.run(engine, fields):
                    saving.result()
                    if result.error:
                        print(f"omni: line {line.number}: {describe(result.error)}", file=sys.stderr)
                    else:
                        saving = writer.submit(_save_result, result, _path_for(output, line.number), engine)
            finally:
                saving.result()


def _check_model_makes(output: Path, engine: Engine) -> None:
    """Raise unless the model makes what a file of this name holds."""
    if engine.request_type is VideoRequest:
        if not _is_video(output):
            raise SetupError(f"cannot write {output}: this model makes video, so end its name in .mp4")
        return
    engine.expect(ImageRequest)
    if _is_video(output):
        raise SetupError(f"cannot write {output}: this model makes pictures, so end its name in .png, .jpg or .webp")


def _path_for(output: Path, number: int) -> Path:
    return output.with_stem(f"{output.stem}-{number}")


def _numbered_paths(output: Path, count: int) -> list[Path]:
    """A path for each of a request's outputs."""
    if count == 1:
        return [output]
    return [_path_for(output, index) for index in range(count)]


def _save_result(result: Result, output: Path, engine: Engine) -> None:
    """Write each output to its file, and print a line about it."""
    assert result.seed is not None
    images = result.images  # unlike `Output.image`, these keep their metadata when they are saved
    for index, path in enumerate(_numbered_paths(output, len(result.outputs))):
        made = result.outputs[index]
        if made.frames:
            made.save_video(path)
        else:
            _save_picture(images[index], path)
        print(
            f"{path}: {_summary(made)}, seed {result.seed + index}, {result.generator_device} noise, "
            f"on {engine.platform.name}/{engine.settings.dtype}",
            flush=True,
        )
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)


def _save_picture(picture: Image.Image, path: Path) -> None:
    if path.suffix.lower() not in _SUFFIXES_WITH_ALPHA:
        picture = without_alpha(picture)
    with written_aside(path) as draft:
        picture.save(draft, quality=95)


def _summary(made: Output) -> str:
    """An output's size and length, and what was done to fit it in memory."""
    picture = made.image or made.frames[0]
    facts = [f"{picture.width}x{picture.height}"]
    if made.frames:
        facts.append(f"{len(made.frames)} frames")
    if made.digest:
        facts.append(f"digest {made.digest}")
    return ", ".join(facts + made.measures)
