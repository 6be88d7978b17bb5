"""`omni generate`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from omni_core import ImageRequest, Omni, SetupError
from omni_core.cli_support import Model, check_writable, progress_bar, with_flags


@with_flags(ImageRequest)
def generate(
    model: Model,
    output: Annotated[Path, typer.Option("-o", "--output", help="The picture. With -n: NAME-0.png, NAME-1.png, ...")],
    request: dict[str, Any],
    settings: dict[str, Any],
) -> None:
    wanted = ImageRequest(**request)
    if output.suffix.lower() not in (".png", ".jpg", ".jpeg", ".webp"):
        raise SetupError(f"cannot write {output}: end its name in .png, .jpg or .webp")
    paths = [output.with_stem(f"{output.stem}-{index}") for index in range(wanted.n)] if wanted.n > 1 else [output]
    for path in paths:
        check_writable(path)
    with Omni(model, **settings) as omni, progress_bar("Denoising") as on_progress:
        [result] = omni.generate(wanted, on_progress=on_progress)
    assert result.seed is not None
    for index, (path, image) in enumerate(zip(paths, result.images, strict=True)):
        image.save(path, quality=95)  # PNG has no use for it
        print(
            f"{path}: {image.width}x{image.height}, seed {result.seed + index}, {result.generator_device} noise, "
            f"on {omni.engine.platform.name}/{omni.engine.settings.dtype}"
        )
    for warning in result.warnings:
        print(f"omni: warning: {warning}", file=sys.stderr)
