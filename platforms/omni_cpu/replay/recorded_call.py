"""One op of a step that has been recorded, with the tensors on which it is replayed."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class RecordedCall:
    """An op with its arguments. Its tensors keep their memory, shapes and strides for as long as the call lives.

    The op is an overload such as `torch.ops.aten.add.Tensor`. If an argument is a subclass of `Tensor`, as a tuned
    weight is, the op may also be the function that the model called, such as `torch.nn.functional.linear`. Under
    `bit_exact` it may be a `NativeOp`.
    """

    op: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    outputs: tuple[Tensor, ...]  # where the results go; they overlap no argument, and an op in place has none
    run: Callable[[], object]  # computes the op with torch
