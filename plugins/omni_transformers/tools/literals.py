"""Turns the values that models write in Python's syntax, or in Gemma's, into JSON. Numbers stay as written."""

import ast
import json
import re
import warnings

from omni_transformers.tools.formats import JSON_DECODER

_TOKEN = re.compile(
    r"""<\|"\|>(?P<raw>.*?)<\|"\|>
    | (?P<quoted>"[^"\\]*(?:\\.[^"\\]*)*" | '[^'\\]*(?:\\.[^'\\]*)*')
    | (?P<word>[^\s,:={}\[\]()"'<]+) (?P<is_key>\s*[:=])?
    | [\s,:{}\[\]()]""",
    re.DOTALL | re.VERBOSE,
)
_WORDS = {"True": "true", "False": "false", "None": "null"}


def read_literals(text: str, start: int = 0) -> tuple[str, int]:
    """Translate a text up to its end, or up to a bracket that it has not opened. Return the JSON, and that place."""
    pieces = []
    depth = 0
    while (token := _TOKEN.match(text, start)) and not (depth == 0 and token[0] in ")]}"):
        depth += (token[0] in "([{") - (token[0] in ")]}")
        pieces.append(_as_json(token))
        start = token.end()
    return "".join(pieces), start


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _as_json(token: re.Match[str]) -> str:
    if token["raw"] is not None:
        return quoted(token["raw"])
    if token["quoted"]:
        return quoted(_unquoted(token["quoted"]))
    if token["is_key"]:
        return quoted(token["word"]) + ": "
    return _WORDS.get(token[0], token[0])


def _unquoted(text: str) -> str:
    try:
        return JSON_DECODER.decode(text)
    except ValueError:
        try:
            with warnings.catch_warnings(action="ignore"):  # of an unknown escape, which stays as it is
                return ast.literal_eval(text.replace("\n", "\\n"))
        except SyntaxError:
            raise ValueError("a string is malformed") from None
