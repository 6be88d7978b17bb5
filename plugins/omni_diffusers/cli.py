"""`omni generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core import Engine, ImageRequest, InvalidRequestError, Omni, Result, SetupError, VideoRequest
from omni_core.sdk import ModelArgument, check_writable, describe, input_file, progress_bar, with_flags, without_alpha


@with_flags(ImageRequest, VideoRequest)
def generate(
    model: ModelArgument,
    output: Annotated[
        Path, typer.Option("-o", "--output", help="The picture or video. With -n: NAME-0.png, NAME-1.png, ...")
    ],
    request: dict[str, Any],
    settings: dict[str, Any],
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines or JSON Lines: NAME-LINE.png.")] = None,
) -> None:
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp", ".mp4"):
        raise SetupError(f"cannot write {output}: end its name in .png, .jpg, .webp or .mp4")
    kind = VideoRequest if output.suffix.lower() == ".mp4" else ImageRequest
    if unfit := [name for name in request if name not in kind.model_fields]:
        raise InvalidRequestError(f"--{unfit[0].replace('_', '-')} does not go with a {output.suffix} file")
    wanted = kind(**request)
    for path in _paths(output, wanted.n):
        check_writable(path)
    if file:
        return _generate_file(model, file, output, request, settings)
    with Omni(model, **settings) as omni, progress_bar("Denoising") as on_progress:
        _check_kind(omni.engine, output)
        [result] = omni.generate(wanted, on_progress=on_progress)
    _save(result, output, omni.engine)


def _generate_file(model: str, file: Path, output: Path, fields: dict[str, Any], settings: dict[str, Any]) -> None:
    if "prompt" in fields:
        raise InvalidRequestError("--prompt does not go with --file")
    with input_file(file, "prompt") as inputs, Engine(model, **settings) as engine:
        _check_kind(engine, output)
        inputs.validate(engine, fields)
        for line, result in inputs.run(engine, fields):
            if result.error:
                print(f"omni: line {line.number}: {describe(result.error)}", file=sys.stderr)
            else:
                _save(result, output.with_stem(f"{output.stem}-{line.number}"), engine)


def _check_kind(engine: Engine, output: Path) -> None:
    if engine.request_type is not VideoRequest:
        engine.expect(ImageRequest)
    if (engine.request_type is VideoRequest) != (output.suffix.lower() == ".mp4"):
        made = "video, so end its name in .mp4" if engine.request_type is VideoRequest else "pictures"
        raise SetupError(f"cannot write {output}: this model makes {made}")


def _paths(output: Path, count: int) -> list[Path]:
    return [output.with_stem(f"{output.stem}-{index}") for index in range(count)] if count > 1 else [output]


def _save(result: Result, output: Path, engine: Engine) -> None:
    assert result.seed is not None
    images = result.images
    for index, (path, made) in enumerate(zip(_paths(output, len(result.outputs)), result.outputs, strict=True)):
        picture = images[index] if images else made.frames[0]
        if made.frames:
            made.save_video(path)
        else:
            (picture if path.suffix.lower() in (".png", ".webp") else without_alpha(picture)).save(path, quality=95)
        facts = [
            f"{picture.width}x{picture.height}",
            *[f"{len(made.frames)} frames"] * bool(made.frames),
            *made.measures,
        ]
        print(
            f"{path}: {', '.join(facts)}, seed {result.seed + index}, {result.generator_device} noise, "
            f"on {engine.platform.name}/{engine.settings.dtype}",
            flush=True,
        )
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)
