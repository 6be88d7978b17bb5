"""A file of inputs for a command: read as people save it, validated first, and run in bounded memory."""

import codecs
import io
import json
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from omni_core.cli_support import progress_bar
from omni_core.engine import Engine
from omni_core.errors import GenerationError, InvalidRequestError, QueueFullError, SetupError, describe
from omni_core.result import Progress, Result


class Line(NamedTuple):
    number: int
    item: Any  # a text, or a dict of fields
    label: Any  # the line's `request_id`, which is only handed back, so it need not be unique


class InputFile:
    """Text lines or JSON Lines. In JSON, a list stands for the field `list_field`."""

    def __init__(self, path: Path, data: io.BufferedIOBase, list_field: str) -> None:
        self._path, self._data, self._list_field = path, data, list_field
        self.count = sum(1 for _ in self)  # finds bad syntax before any model is loaded
        if not self.count:
            raise InvalidRequestError(f"{path} has no inputs")

    def __iter__(self) -> Iterator[Line]:
        self._data.seek(0)
        encoding = _encoding(self._data.read(4096))
        self._data.seek(0)
        lines = io.TextIOWrapper(self._data, encoding, "surrogateescape")  # type: ignore[type-var]
        is_json = {".jsonl": True, ".ndjson": True, ".json": True, ".txt": False}.get(self._path.suffix.lower())
        number = 0
        try:
            for number, line in enumerate(lines, 1):
                if (text := line.rstrip("\n").lstrip("\ufeff")).strip():  # joined files have a mark in the middle
                    is_json = text.lstrip().startswith(('{"', "[{")) if is_json is None else is_json
                    yield self._parse(number, text, is_json)
        except UnicodeDecodeError:
            raise self._bad(number + 1, f"from here on, it is not valid {encoding}") from None
        finally:
            if not self._data.closed:
                lines.detach()

    def _parse(self, number: int, text: str, is_json: bool) -> Line:
        try:
            if b"\0" in text.encode():
                raise UnicodeError
            item = json.loads(text) if is_json else text
        except UnicodeError:
            raise self._bad(number, "it is not UTF-8 or UTF-16 text; save the file as UTF-8") from None
        except (ValueError, RecursionError) as error:
            raise self._bad(number, f"it is not one JSON value: {getattr(error, 'msg', error)}") from None
        item = {self._list_field: item} if isinstance(item, list) else item
        return Line(number, item, item.pop("request_id", None) if isinstance(item, dict) else None)

    def _bad(self, number: int, problem: str) -> InvalidRequestError:
        return InvalidRequestError(f"{self._path}, line {number}: {problem}")

    def validate(self, engine: Engine, fields: dict[str, Any]) -> None:
        with progress_bar("Checking") as show:
            for done, line in enumerate(self, 1):
                try:
                    engine.validate([line.item], **fields)
                except InvalidRequestError as error:
                    raise self._bad(line.number, describe(error)) from None
                show(Progress("", done, self.count))

    def run(self, engine: Engine, fields: dict[str, Any]) -> Iterator[tuple[Line, Result]]:
        """Each line's result, in order. After the last, it raises if any failed."""
        failures, first = 0, ""
        with progress_bar("Running") as show:
            for done, (line, result) in enumerate(self._results(engine, fields), 1):
                if result.error:
                    failures, first = failures + 1, first or f"line {line.number}: {describe(result.error)}"
                yield line, result
                show(Progress("", done, self.count))
        if failures:
            raise GenerationError(f"{failures} of {self.count} inputs failed; the first is {first}")

    def _results(self, engine: Engine, fields: dict[str, Any]) -> Iterator[tuple[Line, Result]]:
        limits, lines = engine.scheduler.limits, iter(self)
        window = 4 * limits.max_num_seqs * limits.replicas * limits.depth
        started: deque[tuple[Line, str]] = deque()
        ended: dict[str, Result] = {}
        line = next(lines, None)
        while line or started:
            try:
                while line and len(started) < window:
                    started.append((line, engine.add([line.item], **fields)[0]))
                    line = next(lines, None)
            except QueueFullError:
                pass  # there is room again after a step
            ended.update((result.request_id, result) for result in engine.step())
            while started and started[0][1] in ended:
                first, request_id = started.popleft()
                yield first, ended.pop(request_id)


def _encoding(head: bytes) -> str:
    if head.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    if head.count(0) * 4 > len(head):  # UTF-16 with no mark
        return "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return "utf-8"


@contextmanager
def input_file(path: Path, list_field: str) -> Iterator[InputFile]:
    """`-` is standard input."""
    with ExitStack() as stack:
        try:
            data: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        if not data.seekable():  # it is read more than once
            pipe, data = data, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, data)
        yield InputFile(path, data, list_field)
