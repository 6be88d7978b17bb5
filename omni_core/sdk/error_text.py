"""Words errors for the people who read them."""

from __future__ import annotations

import reprlib
from typing import TYPE_CHECKING

from omni_core.errors import GenerationError, OmniError

if TYPE_CHECKING:
    from pydantic import ValidationError

_MOST_PROBLEMS = 5
_NOT_FINITE_ADVICE = {
    "float16": "float16 overflows easily, so try dtype='bfloat16' or 'float32'",
    "bfloat16": "try dtype='float32'",
    "float32": "the dtype is float32 already, so check the weights and the request",
}


def describe(error: BaseException) -> str:
    """An exception's message on one line. It starts with the exception's type, unless that is an `OmniError`."""
    text = " ".join(str(error).split())
    if isinstance(error, OmniError):
        return text
    if isinstance(error, ImportError) and error.__cause__:  # a lazy import names only what was asked for
        text += f" The cause: {describe(error.__cause__)}"
    return f"{type(error).__name__}: {text}"


def list_problems(error: ValidationError) -> str:
    """The first problems of a pydantic error on one line, each with its field and the value that it got."""
    problems = []
    for problem in error.errors()[:_MOST_PROBLEMS]:
        field = ".".join(str(part) for part in problem["loc"])
        problems.append(f"{field}: {problem['msg']} (got {reprlib.repr(problem['input'])})")
    return "; ".join(problems)


def not_finite(what: str, dtype: str) -> GenerationError:
    """The error for a value, such as "the model's output", that holds NaN or infinity, with advice for its dtype."""
    return GenerationError(f"{what} holds NaN or infinity; {_NOT_FINITE_ADVICE[dtype]}")
