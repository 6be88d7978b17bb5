"""Encodes the pictures of a reply as files."""

import base64
import io
import zipfile
from dataclasses import dataclass

from fastapi.responses import Response

from omni_core import Result
from omni_io import without_alpha
from omni_server.protocol.replies.headers import digest_header
from omni_server.protocol.replies.json_replies import BYTES_PER_VALUE, digest_field


@dataclass(frozen=True)
class PictureFile:
    data: bytes
    format: str  # png, jpeg or webp
    seed: int
    digest: str | None

    def labels(self) -> dict[str, object]:
        """The fields that a JSON reply has beside this picture."""
        return {"seed": self.seed, **digest_field(self.digest)}

    def as_base64(self) -> str:
        return base64.b64encode(self.data).decode()

    def as_data_url(self) -> str:
        return f"data:image/{self.format};base64,{self.as_base64()}"


@dataclass(frozen=True)
class PictureFiles:
    """The pictures of one reply, and what the reply says of them all."""

    files: list[PictureFile]
    size: str  # WIDTHxHEIGHT
    generator_device: str

    @property
    def num_values(self) -> int:
        """How many numbers would take about as long to write in JSON as these files."""
        return sum(len(file.data) for file in self.files) // BYTES_PER_VALUE

    def summary(self) -> dict[str, object]:
        """The fields that a JSON reply has beside the pictures."""
        return {"size": self.size, "seed": self.files[0].seed, "generator_device": self.generator_device}

    def as_download(self) -> Response:
        """A response whose body is the one file, or a ZIP archive of several."""
        seeds = ",".join(str(file.seed) for file in self.files)
        headers = {"X-Seed": seeds, "X-Generator-Device": self.generator_device}
        headers |= digest_header(file.digest for file in self.files)
        if len(self.files) == 1:
            [file] = self.files
            return Response(file.data, media_type=f"image/{file.format}", headers=headers)

        buffer = io.BytesIO()
        with zipfile.ZipFile(buffer, "w") as archive:
            for index, file in enumerate(self.files):
                archive.writestr(f"image_{index}.{file.format}", file.data)
        return Response(buffer.getvalue(), media_type="application/zip", headers=headers)


def encode_pictures(results: list[Result], file_format: str, quality: int) -> PictureFiles:
    """Encode every picture of the results. This is slow, so call it off the event loop."""
    files = []
    for result in results:
        for index, picture in enumerate(result.images):
            if file_format == "jpeg":
                picture = without_alpha(picture)
            buffer = io.BytesIO()
            picture.save(buffer, file_format, quality=quality)
            seed = (result.seed or 0) + index
            files.append(PictureFile(buffer.getvalue(), file_format, seed, result.outputs[index].digest))

    width, height = results[0].images[0].size
    return PictureFiles(files, f"{width}x{height}", results[0].generator_device)
