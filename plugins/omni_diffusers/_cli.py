"""`omni generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core import Engine, ImageRequest, InvalidRequestError, Omni, Result, SetupError
from omni_core.cli_files import input_file
from omni_core.cli_support import Model, check_writable, progress_bar, with_flags
from omni_core.errors import describe


@with_flags(ImageRequest)
def generate(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", help="The picture. With -n: NAME-0.png, NAME-1.png, ...")],
    request: dict[str, Any],
    settings: dict[str, Any],
    file: Annotated[Path | None, typer.Option(help="Prompts, as text lines or JSON Lines: NAME-LINE.png.")] = None,
) -> None:
    wanted = ImageRequest(**request)
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise SetupError(f"cannot write {output}: end its name in .png, .jpg or .webp")
    for path in _paths(output, wanted.n):
        check_writable(path)
    if file:
        return _generate_file(model, file, output, request, settings)
    with Omni(model, **settings) as omni, progress_bar("Denoising") as on_progress:
        [result] = omni.generate(wanted, on_progress=on_progress)
    _save(result, output, omni.engine)


def _generate_file(model: str, file: Path, output: Path, fields: dict[str, Any], settings: dict[str, Any]) -> None:
    if "prompt" in fields:
        raise InvalidRequestError("--prompt does not go with --file")
    with input_file(file, "prompt") as inputs, Engine(model, **settings) as engine:
        engine.expect(ImageRequest)
        inputs.validate(engine, fields)
        for line, result in inputs.run(engine, fields):
            if result.error:
                print(f"omni: line {line.number}: {describe(result.error)}", file=sys.stderr)
            else:
                _save(result, output.with_stem(f"{output.stem}-{line.number}"), engine)


def _paths(output: Path, count: int) -> list[Path]:
    return [output.with_stem(f"{output.stem}-{index}") for index in range(count)] if count > 1 else [output]


def _save(result: Result, output: Path, engine: Engine) -> None:
    assert result.seed is not None
    for index, (path, image) in enumerate(zip(_paths(output, len(result.images)), result.images, strict=True)):
        image.save(path, quality=95)  # PNG has no use for it
        print(
            f"{path}: {image.width}x{image.height}, seed {result.seed + index}, {result.generator_device} noise, "
            f"on {engine.platform.name}/{engine.settings.dtype}",
            flush=True,
        )
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)
