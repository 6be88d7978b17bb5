"""Puts pictures into a packed row.

The stock model runs on a prompt until it calls its language model, which shows the vectors that it would give that.
The row's pass then gets those vectors in place of the placeholders' own.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves
from transformers import PreTrainedModel

from omni_core.sdk import TrialError
from omni_transformers.attention.packing import PackedRow, Span
from omni_transformers.trials import StockAttention


class _StopModel(Exception):
    """Ends a pass of the stock model before its language model has run."""


class PictureEmbeddings:
    """Keeps the vectors of each prompt that has pictures, until its prefill has passed them."""

    def __init__(self, model: PreTrainedModel, stock_attention: StockAttention, device: torch.device) -> None:
        self._model = model
        self._language_model: nn.Module = model.get_decoder()
        self._stock_attention = stock_attention
        self._device = device
        self._vectors: dict[int, Tensor] = {}  # by ticket, up to the end of the last picture

    def in_row(self, row: PackedRow) -> AbstractContextManager[object] | None:
        """The context for the row's pass, or None if none of its tokens needs a picture."""
        replacements = []
        for span in row.spans:
            if span.pictures and span.start < span.pictures.end:
                if span.ticket not in self._vectors:
                    self._vectors[span.ticket] = self._encode(span)
                replacements.append((row.slices[span.ticket].start, self._vectors[span.ticket][span.start : span.end]))
                if span.end >= span.pictures.end:
                    self.release(span.ticket)
        return self._replacing(replacements) if replacements else None

    def release(self, ticket: int) -> None:
        self._vectors.pop(ticket, None)

    @contextmanager
    def _replacing(self, replacements: list[tuple[int, Tensor]]) -> Iterator[None]:
        def replace(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
            vectors = kwargs["inputs_embeds"].clone()
            for start, own in replacements:
                vectors[0, start : start + len(own)] = own
            return args, {**kwargs, "inputs_embeds": vectors}

        with self._language_model.register_forward_pre_hook(replace, with_kwargs=True, prepend=True):
            yield

    def _encode(self, span: Span) -> Tensor:
        assert span.pictures is not None
        seen: dict[str, Any] = {}

        def stop(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
            seen.update(kwargs)
            raise _StopModel

        ids = torch.tensor([span.tokens[: span.prompt_length]]).to(self._device)
        arguments = span.pictures.on_device(self._device, self._model.dtype)
        hook = self._language_model.register_forward_pre_hook(stop, with_kwargs=True, prepend=True)
        with hook, self._stock_attention(), suppress(_StopModel):
            self._model.base_model.forward(input_ids=ids, use_cache=False, **arguments)

        vectors = seen.pop("inputs_embeds", None)
        others = [name for name, value in seen.items() if any(isinstance(leaf, Tensor) for leaf in tree_leaves(value))]
        if vectors is None or others or isinstance(seen.get("attention_mask"), dict):
            raise TrialError(f"its pictures change more than the vectors of their tokens ({', '.join(others)})")
        return vectors[0, : span.pictures.end]
