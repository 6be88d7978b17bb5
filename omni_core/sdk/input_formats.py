"""Reads the inputs in a file: text lines, a CSV table, JSON Lines, a JSON array, or an OpenAI batch file."""

import csv
import json
import re
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

_TEXT_NAMES = ("prompt", "text", "input")  # of the column or key that holds an input's text
_ID_NAMES = ("request_id", "custom_id", "id", "_id")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_DELIMITERS = (",", ";", "\t", "|")
_NO_DELIMITER = "\x1f"  # for a table of one column, whose texts may have commas without quotes
_PLAIN_HEADER = re.compile(r'"?\w+"?([,;\t]"?\w+"?)+')
_JSON_START = re.compile(r'\{"|\[\{|\["|[\[{]$')
_NOT_SPACE = re.compile(r"\S")
_BATCH_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/images/generations")
_BATCH_KEYS_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "service_tier")
_BATCH_USUAL_VALUES = {"stream": False, "encoding_format": "float", "response_format": {"type": "text"}}

NumberedLines = Iterator[tuple[int, str]]  # each with its line end


class FormatError(Exception):
    """The file cannot be read from this line on."""

    def __init__(self, number: int, problem: str) -> None:
        super().__init__(problem)
        self.number = number


@dataclass(frozen=True)
class Line:
    """One input."""

    number: int  # of its first line or, in a JSON array, of the item
    item: Any  # a text, or a dict of fields
    labels: dict[str, Any] = field(default_factory=dict)  # its ids, which are only handed back and need not be unique
    columns: dict[str, str] = field(default_factory=dict)  # the other cells of its row in a table
    unit: str = "line"  # what `number` counts

    def as_input(self, field_names: Collection[str]) -> tuple[Any, dict[str, Any]]:
        """The input, and further fields for it, for a kind of request that has these fields."""
        if not isinstance(self.item, dict):
            return self.item, {name: value for name, value in self.columns.items() if name in field_names}
        texts = [name for name in _TEXT_NAMES if name not in field_names and isinstance(self.item.get(name), str)]
        has_own_text = any(name in self.item and name in field_names for name in (*_TEXT_NAMES, "messages"))
        if len(texts) != 1 or has_own_text:
            return self.item, {}
        others = dict(self.item)
        return others.pop(texts[0]), others


def read_inputs(lines: NumberedLines, suffix: str, list_field: str) -> Iterator[Line]:
    """The format goes by the file's suffix, or else by its first line. In JSON, a list stands for `list_field`."""
    first = next(((number, text) for number, text in lines if text.strip()), None)
    if first is None:
        return
    start = first[1].strip()
    looks_like_table = suffix != ".txt" and _PLAIN_HEADER.fullmatch(start) and _find_delimiter(start)
    if suffix in _TABLE_SUFFIXES or (looks_like_table and not suffix):
        yield from _read_table(*first, lines)
        return
    lines = chain([first], lines)
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and _JSON_START.match(start)):
        yield from _read_json(lines, list_field)
    elif looks_like_table:
        raise FormatError(first[0], "it could be a text or a table's header; end the file's name in .txt or .csv")
    else:
        for number, text in lines:
            if text.strip():
                yield Line(number, text.rstrip("\n"))


def _read_table(header_number: int, header: str, lines: NumberedLines) -> Iterator[Line]:
    if re.fullmatch(r"sep=.\s*", header):  # Excel's hint
        header_number, header = next(lines, (header_number, ""))
    delimiter = _find_delimiter(header)
    if delimiter is None:
        columns = max((header.strip().split(each) for each in _DELIMITERS), key=len)
        raise FormatError(
            header_number,
            f"a table's first line must name a column prompt, text or input, and it has: {', '.join(columns):.300}; "
            "rename one, delete any title above the header or, if each line is one text, end the file's name in .txt",
        )
    names = _column_names(header, delimiter)
    text_columns = [name for name in names if name in _TEXT_NAMES]
    if len(text_columns) > 1:
        raise FormatError(header_number, f"the columns {' and '.join(text_columns)} could each be the input; keep one")
    csv.field_size_limit(sys.maxsize)
    rows = csv.reader((text for _, text in lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    while True:
        number = header_number + rows.line_num + 1
        try:
            row = next(rows, None)
        except csv.Error as error:
            raise FormatError(number, f"a quote is not closed, or one inside a text is not doubled ({error})") from None
        if row is None:
            return
        if len(names) > 1 and [_column_name(cell) for cell in row] == names:
            raise FormatError(number, "it repeats the header, as where files were joined; delete it")
        if any(cell.strip() for cell in row):
            yield _from_row(number, names, row, text_columns[0])


def _find_delimiter(text: str) -> str | None:
    """The one with which this line is a header that names a text column."""
    for delimiter in (_NO_DELIMITER, *_DELIMITERS):
        if any(name in _TEXT_NAMES for name in _column_names(text, delimiter)):
            return delimiter
    return None


def _column_names(header: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([header[:65536]], delimiter=delimiter, skipinitialspace=True), [])
    return [_column_name(cell) for cell in cells]


def _column_name(cell: str) -> str:
    return "_".join(cell.lower().split())


def _from_row(number: int, names: list[str], row: list[str], text_column: str) -> Line:
    if any(cell.strip() for cell in row[len(names) :]):
        problem = f"it has {len(row)} cells, and the header {len(names)}; put quotes around a text that has commas"
        raise FormatError(number, problem)
    cells = {name: cell for name, cell in zip(names, row, strict=False) if cell.strip()}
    if text_column not in cells:
        raise FormatError(number, f"its {text_column} is empty")
    text = cells.pop(text_column)
    cells = {name: cell.strip() for name, cell in cells.items()}
    labels = _take_labels(cells)
    return Line(number, text, labels, cells)


def _take_labels(fields: dict[str, Any]) -> dict[str, Any]:
    labels = {name: fields.pop(name) for name in _ID_NAMES if name in fields}
    return {name: value for name, value in labels.items() if value is not None}


def _read_json(lines: NumberedLines, list_field: str) -> Iterator[Line]:
    values = _json_values(lines)
    head = list(islice(values, 2))
    if len(head) == 1 and _is_array_of_inputs(head[0][1]):
        for number, value in enumerate(head[0][1], 1):
            try:
                for line in _from_json(number, value, list_field):
                    yield replace(line, unit="item")
            except FormatError as error:
                raise FormatError(head[0][0], f"item {number}: {error}") from None
        return
    for number, value in chain(head, values):
        yield from _from_json(number, value, list_field)


def _json_values(lines: NumberedLines) -> Iterator[tuple[int, Any]]:
    """Each value with the number of its first line. Only a file whose first value has several lines is read whole."""
    for index, (number, text) in enumerate(lines):
        if not text.strip():
            continue
        try:
            value = json.loads(text)
        except (ValueError, RecursionError) as error:
            if index:
                raise _not_json(number, error) from None
            yield from _indented_json_values(number, text + "".join(rest for _, rest in lines))
            return
        yield number, value


def _indented_json_values(first_number: int, text: str) -> Iterator[tuple[int, Any]]:
    number = first_number
    end = 0
    while True:
        found = _NOT_SPACE.search(text, end)
        if found is None:
            return
        start = found.start()
        number += text.count("\n", end, start)
        try:
            value, end = json.JSONDecoder().raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            raise _not_json(first_number + getattr(error, "lineno", 1) - 1, error) from None
        yield number, value
        number += text.count("\n", start, end)


def _not_json(number: int, error: Exception) -> FormatError:
    return FormatError(number, f"it is not one JSON value: {getattr(error, 'msg', error)}")


def _is_array_of_inputs(value: Any) -> bool:
    """A list of messages, or of token ids, is one input."""
    if not isinstance(value, list):
        return False
    return not any(isinstance(item, int) or (isinstance(item, dict) and "role" in item) for item in value)


def _from_json(number: int, value: Any, list_field: str) -> Iterator[Line]:
    if isinstance(value, list):
        yield Line(number, {list_field: value})
    elif not isinstance(value, dict):
        yield Line(number, value)
    elif "body" in value and "custom_id" in value:
        yield from _from_batch_request(number, value)
    else:
        fields = dict(value)
        labels = _take_labels(fields)
        yield Line(number, fields, labels)


def _from_batch_request(number: int, request: Mapping[str, Any]) -> Iterator[Line]:
    """A line of an OpenAI batch file. The command's model answers it, whichever the line names."""
    if request.get("url", _BATCH_ROUTES[0]) not in _BATCH_ROUTES:
        raise FormatError(number, f"its url is {request['url']!r:.80}, and these are read: {', '.join(_BATCH_ROUTES)}")
    if not isinstance(request["body"], dict):
        raise FormatError(number, "its body must be a JSON object")
    fields = {}
    for name, value in request["body"].items():
        is_usual = value is None or value == _BATCH_USUAL_VALUES.get(name)
        if name not in _BATCH_KEYS_WITHOUT_EFFECT and not is_usual:
            fields[name] = value
    if "max_completion_tokens" in fields and "max_tokens" not in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("logprobs") is True and "top_logprobs" in fields:
        fields["logprobs"] = fields.pop("top_logprobs")

    labels = {"custom_id": request["custom_id"]}
    for name in ("input", "prompt"):
        if fields.get(name) and _is_array_of_inputs(fields[name]):
            for index, text in enumerate(fields[name]):
                yield Line(number, {**fields, name: text}, {**labels, "index": index})
            return
    yield Line(number, fields, labels)
