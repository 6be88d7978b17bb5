"""Reads the inputs in a file: text lines, a CSV table, JSON Lines, a JSON array, or an OpenAI batch file."""

import csv
import json
import re
import sys
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any

TEXT_NAMES = ("prompt", "text", "input")  # of the column or key that holds an input's text
_ID_NAMES = ("request_id", "custom_id", "id", "_id")
_DELIMITERS = ("\x1f", ",", ";", "\t", "|")  # the first stands for none, so that a lone column may have bare commas
_JSON_START = re.compile(r'\{\s*"|\[\s*[{"]|[\[{]$')
_SPACES = re.compile(r"\s*")
_BATCH_ROUTES = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings", "/v1/images/generations")
_BATCH_KEYS_WITHOUT_EFFECT = ("model", "user", "metadata", "store", "service_tier")
_BATCH_USUAL_VALUES = {"stream": False, "encoding_format": "float", "response_format": {"type": "text"}}

NumberedLines = Iterator[tuple[int, str]]  # each with its line end


class FormatError(Exception):
    """The file cannot be read from this line on."""

    def __init__(self, number: int, problem: str, unit: str = "line") -> None:
        super().__init__(f"{unit} {number}: {problem}")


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
        texts = [name for name in TEXT_NAMES if name not in field_names and isinstance(self.item.get(name), str)]
        has_own_text = any(name in self.item and name in field_names for name in (*TEXT_NAMES, "messages"))
        if len(texts) != 1 or has_own_text:
            return self.item, {}
        others = dict(self.item)
        return others.pop(texts[0]), others


def read_inputs(lines: NumberedLines, suffix: str, list_field: str) -> Iterator[Line]:
    """Yield a file's inputs. Its suffix gives the format; with an unknown one it is JSON or text, never a table."""
    number, first = next(((number, text) for number, text in lines if text.strip()), (0, ""))
    if not first:
        return iter(())
    lines = chain([(number, first)], lines)
    if suffix in (".csv", ".tsv"):
        return _read_table(lines)
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _JSON_START.match(first.strip())):
        return _read_json(lines, list_field)
    if suffix != ".txt" and len(_read_header(first)[1]) > 1:
        raise FormatError(number, "it could be a text or a table's header; use a file whose name ends in .txt or .csv")
    return (Line(number, text.rstrip("\n")) for number, text in lines if text.strip())


def _read_table(lines: NumberedLines) -> Iterator[Line]:
    header_number, header = next(lines)
    if re.fullmatch(r"sep=.\s*", header):  # Excel's hint
        header_number, header = next(lines, (header_number, ""))
    delimiter, names = _read_header(header)
    text_columns = [name for name in names if name in TEXT_NAMES]
    if len(text_columns) != 1:
        raise FormatError(
            header_number,
            f"a table's first line must name one column prompt, text or input, and it is {header.strip()!r:.300}; "
            "rename one, delete any title above the header or, if each line is one text, end the file's name in .txt",
        )
    csv.field_size_limit(sys.maxsize)
    rows = csv.reader((text for _, text in lines), delimiter=delimiter, strict=True, skipinitialspace=True)
    number = header_number + 1
    try:
        for row in rows:
            if any(cell.strip() for cell in row):
                yield _from_row(number, names, row, text_columns[0])
            number = header_number + rows.line_num + 1
    except csv.Error as error:
        raise FormatError(number, f"a quote is not closed, or one inside a text is not doubled ({error})") from None


def _read_header(text: str) -> tuple[str, list[str]]:
    """Return a header's delimiter and the names of its columns. Both are empty if it names no column of text."""
    for delimiter in _DELIMITERS:
        names = _as_names(next(csv.reader([text[:65536]], delimiter=delimiter, skipinitialspace=True), []))
        if any(name in TEXT_NAMES for name in names):
            return delimiter, names
    return "", []


def _as_names(cells: list[str]) -> list[str]:
    return ["_".join(cell.lower().split()) for cell in cells]


def _from_row(number: int, names: list[str], row: list[str], text_column: str) -> Line:
    if len(names) > 1 and _as_names(row) == names:
        raise FormatError(number, "it repeats the header, as where files were joined; delete it")
    if any(cell.strip() for cell in row[len(names) :]):
        raise FormatError(number, f"it has {len(row)} cells, and the header {len(names)}; quote a text that has commas")
    cells = {name: cell for name, cell in zip(names, row, strict=False) if cell.strip()}
    if text_column not in cells:
        raise FormatError(number, f"its {text_column} is empty")
    labels, others = _split_off_labels({name: cell.strip() for name, cell in cells.items() if name != text_column})
    return Line(number, cells[text_column], labels, others)


def _split_off_labels(fields: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    labels = {name: fields[name] for name in _ID_NAMES if fields.get(name) is not None}
    return labels, {name: value for name, value in fields.items() if name not in _ID_NAMES}


def _read_json(lines: NumberedLines, list_field: str) -> Iterator[Line]:
    values = _json_values(lines)
    head = list(islice(values, 2))
    if len(head) == 1 and _is_array_of_inputs(head[0][1]):
        for number, value in enumerate(head[0][1], 1):
            yield from _from_json(Line(number, value, unit="item"), list_field)
    else:
        for number, value in chain(head, values):
            yield from _from_json(Line(number, value), list_field)


def _json_values(lines: NumberedLines) -> Iterator[tuple[int, Any]]:
    """Each value with the number of its first line. A file is read whole if its first value has several lines."""
    decoder = json.JSONDecoder()
    for index, (number, text) in enumerate(lines):
        text = text.strip()
        if index == 0 and text[0] in "[{" and text[0] + text[-1] not in ("[]", "{}"):
            text += "\n" + "".join(rest for _, rest in lines)
        start = 0
        while start < len(text):
            try:
                value, end = decoder.raw_decode(text, start)
            except (ValueError, RecursionError) as error:
                number += text.count("\n", start, getattr(error, "pos", start))
                raise FormatError(number, f"it is not one JSON value: {getattr(error, 'msg', error)}") from None
            yield number, value
            end = _SPACES.match(text, end).end()  # type: ignore[union-attr]
            number += text.count("\n", start, end)
            start = end


def _is_array_of_inputs(value: Any) -> bool:
    """Whether a JSON value is a list of inputs. A list of messages, or of token ids, is only one input."""
    if not isinstance(value, list):
        return False
    return not any(isinstance(item, int) or (isinstance(item, dict) and "role" in item) for item in value)


def _from_json(line: Line, list_field: str) -> Iterator[Line]:
    value = line.item
    if isinstance(value, list):
        yield replace(line, item={list_field: value})
    elif not isinstance(value, dict):
        yield line
    elif "body" in value and "custom_id" in value:
        yield from _from_batch_request(line, **value)
    else:
        labels, fields = _split_off_labels(value)
        yield replace(line, item=fields, labels=labels)


def _from_batch_request(line: Line, /, custom_id: Any, body: Any, url: Any = None, **_: Any) -> Iterator[Line]:
    """A line of an OpenAI batch file. The command's model answers it, whichever the line names."""
    if url not in (None, *_BATCH_ROUTES):
        raise FormatError(line.number, f"its url is {url!r:.80}, not one of {', '.join(_BATCH_ROUTES)}", line.unit)
    if not isinstance(body, dict):
        raise FormatError(line.number, "its body must be a JSON object", line.unit)
    fields = {name: value for name, value in body.items() if value not in (None, _BATCH_USUAL_VALUES.get(name))}
    fields = {name: value for name, value in fields.items() if name not in _BATCH_KEYS_WITHOUT_EFFECT}
    if "max_completion_tokens" in fields and "max_tokens" not in fields:
        fields["max_tokens"] = fields.pop("max_completion_tokens")
    if fields.get("logprobs") is True and "top_logprobs" in fields:
        fields["logprobs"] = fields.pop("top_logprobs")

    for name in ("input", "prompt"):
        if fields.get(name) and _is_array_of_inputs(fields[name]):
            for index, text in enumerate(fields[name]):
                yield replace(line, item={**fields, name: text}, labels={"custom_id": custom_id, "index": index})
            return
    yield replace(line, item=fields, labels={"custom_id": custom_id})
