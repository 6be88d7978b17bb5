"""Turns a model's mask function into an `AttentionWindow`, and works out which keys a window shows."""

from collections.abc import Callable

import torch
from torch import Tensor
from transformers.masking_utils import bidirectional_mask_function, causal_mask_function

from omni_core import AttentionWindow

# transformers' description of a mask: given the indices of a sequence, a head, a query and a key, may the query see it?
MaskFunction = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]

CAUSAL = AttentionWindow()
BIDIRECTIONAL = AttentionWindow(after=None)


def window_of(
    function: MaskFunction, size: int | None, context: int | None, device: torch.device
) -> AttentionWindow | None:
    """Find the window that a mask function describes, if any. `size` is what transformers states for a local mask."""
    if function is causal_mask_function:
        return CAUSAL
    if function is bidirectional_mask_function:
        return BIDIRECTIONAL

    candidates = [CAUSAL, BIDIRECTIONAL]
    edges = {0, 1, 2, 3, 5, 8}
    if size:
        candidates += [AttentionWindow(size - 1), AttentionWindow(size - 1, chunk=size), AttentionWindow(size, size)]
        edges |= {max(multiple * size + offset, 0) for multiple in (1, 2) for offset in range(-2, 3)}
    if context:
        edges = {position for position in edges if position < context} | {context - 1}
    positions = torch.tensor(sorted(edges)).to(device)
    zero = torch.tensor([[[[0]]]]).to(device)
    seen = function(zero, zero, positions.view(1, 1, -1, 1), positions.view(1, 1, 1, -1))
    # The simplest come first, so a window that is wider than the context counts as none.
    for window in candidates:
        if bool((seen == is_visible(window, positions[:, None], positions)).all()):
            return window
    return None


def is_visible(window: AttentionWindow, query_positions: Tensor, key_positions: Tensor) -> Tensor:
    """Whether each query sees each key. The two tensors of positions are broadcast against each other."""
    if window.after is None:
        visible = (key_positions >= 0) & (query_positions >= 0)
    else:
        visible = key_positions <= query_positions + window.after
    if window.before is not None:
        visible = visible & (key_positions >= query_positions - window.before)
    if window.chunk is not None:
        visible = visible & (key_positions // window.chunk == query_positions // window.chunk)
    return visible


def visible_keys(window: AttentionWindow, position: int, length: int) -> range:
    """The positions of the keys that a query sees, in a sequence of this length."""
    start = 0 if window.before is None else max(position - window.before, 0)
    stop = length if window.after is None else min(position + window.after + 1, length)
    if window.chunk is not None:
        start = max(start, position - position % window.chunk)
    return range(start, stop)
