"""A file of inputs for a command: read as people save it, validated first, and run in bounded memory."""

import io
import json
import re
import select
import shutil
import sys
import tempfile
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from omni_core import Engine, GenerationError, InvalidRequestError, Progress, QueueFullError, Result, SetupError
from omni_core.sdk import describe, progress_bar
from omni_io.input_formats import TEXT_NAMES, FormatError, Line, read_inputs
from omni_io.output_files import OutputGuard

_PIPE_PATIENCE_SECONDS = 2
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")  # a null, or a byte that could not be decoded
LineCheck = Callable[[Line, Any], None]


class InputFile:
    """The inputs in a file of any format that `read_inputs` knows. In JSON, a list stands for `list_field`."""

    def __init__(self, path: Path, data: io.BufferedIOBase, list_field: str) -> None:
        self._path = path
        self._data = data
        self._list_field = list_field
        self.count = sum(1 for _ in self)  # finds bad syntax before any model is loaded
        if not self.count:
            raise InvalidRequestError(f"{path} has no inputs")

    def __iter__(self) -> Iterator[Line]:
        try:
            with closing(_text_lines(self._data)) as lines:
                yield from read_inputs(lines, self._path.suffix.lower(), self._list_field)
        except FormatError as error:
            raise InvalidRequestError(f"{self._path}, {error}") from None

    def validate(
        self, engine: Engine, fields: dict[str, Any], guard: OutputGuard | None = None, check: LineCheck | None = None
    ) -> None:
        """Raise for the first input that the engine or `check` refuses, with its line. All inputs share `fields`.

        The guard is told of the files that each input names. `check` is given each line with its complete request.
        """
        unused_columns: set[str] = set()
        with progress_bar("Checking") as show:
            for done, line in enumerate(self, 1):
                if guard:
                    own_fields = line.item if isinstance(line.item, dict) else line.columns
                    guard.add_inputs([value for name, value in own_fields.items() if name not in TEXT_NAMES])
                try:
                    [request] = engine.validate(**_call_for(line, engine, fields))
                    if check:
                        check(line, request)
                except InvalidRequestError as error:
                    raise InvalidRequestError(f"{self._path}, {line.unit} {line.number}: {describe(error)}") from None
                unused_columns |= line.columns.keys() - engine.request_type.model_fields.keys()
                show(Progress("", done, self.count))
        if unused_columns:
            print(f"omni: warning: no request field reads the columns {sorted(unused_columns)}", file=sys.stderr)

    def run(self, engine: Engine, fields: dict[str, Any]) -> Iterator[tuple[Line, Result]]:
        """Run the inputs, and yield each with its result, in order. After the last, raise if any has failed."""
        num_failures = done = 0
        first = ""
        with progress_bar("Running") as show:
            for done, (line, result) in enumerate(self._results(engine, fields), 1):
                if result.error:
                    num_failures += 1
                    first = first or f"{line.unit} {line.number}: {describe(result.error)}"
                yield line, result
                show(Progress("", done, self.count))
        if done != self.count:
            raise GenerationError(f"{self._path} has changed: it had {self.count} inputs, and {done} were read")
        if num_failures:
            raise GenerationError(f"{num_failures} of {self.count} inputs failed; the first is {first}")

    def _results(self, engine: Engine, fields: dict[str, Any]) -> Iterator[tuple[Line, Result]]:
        """Keep a few batches' worth of inputs in the engine, so that a file of any length takes little memory."""
        window = 4 * engine.limits.max_running_jobs
        lines = iter(self)
        started: deque[tuple[Line, str]] = deque()
        ended: dict[str, Result] = {}
        line = next(lines, None)
        while line or started:
            with suppress(QueueFullError):  # there is room again after a step
                while line and len(started) < window:
                    started.append((line, engine.add(**_call_for(line, engine, fields))[0]))
                    line = next(lines, None)
            ended.update((result.request_id, result) for result in engine.step())
            while started and started[0][1] in ended:
                first, request_id = started.popleft()
                yield first, ended.pop(request_id)


def _call_for(line: Line, engine: Engine, flags: dict[str, Any]) -> dict[str, Any]:
    """The arguments of `Engine.add` for one line, whose own fields override the command's flags."""
    known = engine.request_type.model_fields
    item, own = line.as_input(known)
    for name in item if isinstance(item, dict) else own:
        if name not in known:
            raise InvalidRequestError(f"{name}: a request has no such field; it has: {', '.join(known)}")
        if line.columns.get(name, "").endswith(".000") and known[name].annotation in (int, int | None):
            raise InvalidRequestError(f"{name}: {own[name]} could be units or thousands; write it without the point")
    return {**flags, **own, "requests": [item]}


def _text_lines(data: io.BufferedIOBase) -> Generator[tuple[int, str]]:
    """Decode a file from its start, and yield each line with its number."""
    data.seek(0)
    encoding = json.detect_encoding(data.read(4))
    data.seek(0)
    lines = io.TextIOWrapper(data, encoding, "surrogateescape")  # type: ignore[type-var]
    number = 0
    try:
        for number, line in enumerate(lines, 1):
            if _NOT_TEXT.search(line):
                raise FormatError(number, "it is not UTF-8 or UTF-16 text; save the file as UTF-8")
            yield number, line.lstrip("\ufeff")  # joined files have a mark in the middle
    except UnicodeDecodeError:
        raise FormatError(number + 1, f"from here on, it is not valid {encoding}") from None
    finally:
        if not data.closed:
            lines.detach()


@contextmanager
def input_file(path: Path, list_field: str) -> Iterator[InputFile]:
    """Open a file of inputs, or standard input for `-`. In JSON, a bare list is the value of `list_field`."""
    with ExitStack() as stack:
        try:
            data: Any = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
        except OSError as error:
            raise SetupError(f"cannot read {path}: {error.strerror}") from None
        if not data.seekable():  # it is read more than once
            pipe = data
            data = stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(pipe, data)
        yield InputFile(path, data, list_field)


def read_text_file(path: Path) -> str:
    """A whole file as one text, without the blanks at its end."""
    try:
        return _whole_text(path.read_bytes(), str(path))
    except OSError as error:
        raise SetupError(f"cannot read {path}: {error.strerror}") from None


def piped_text() -> str:
    """All that is piped or redirected into the command. It is empty at a terminal."""
    try:
        if sys.stdin is None or sys.stdin.isatty():
            return ""
        is_ready = select.select([sys.stdin], [], [], _PIPE_PATIENCE_SECONDS)[0]
    except (OSError, ValueError):  # it is closed
        return ""
    if not is_ready:
        print("omni: waiting for the text on standard input; add </dev/null if there is none", file=sys.stderr)
    return _whole_text(sys.stdin.buffer.read(), "standard input")


def _whole_text(data: bytes, source: str) -> str:
    try:
        return "".join(line for _, line in _text_lines(io.BytesIO(data))).rstrip()
    except FormatError as error:
        raise InvalidRequestError(f"{source}, {error}") from None
