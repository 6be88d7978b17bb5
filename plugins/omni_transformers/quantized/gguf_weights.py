"""Keeps the blocks of a GGUF file quantised while transformers renames and reorders its tensors."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor
from transformers import modeling_gguf_pytorch_utils as older_loader
from transformers.integrations.gguf import gguf_conversion_mapping as newer_loader, reader

from omni_core.sdk import QuantizedFormat, switched
from omni_transformers.quantized.stored_weight import from_bytes, stored_weight

_Type = gguf.GGMLQuantizationType
# The older loader works on NumPy arrays. These of its processors do nothing to a matrix but move its rows.
_ROW_MOVERS = {f"{name}TensorProcessor" for name in ("", "Llama", "Qwen2Moe", "Gemma2", "Nemotron", "MiniMaxM2")}
_ROW_BITS = 32
_stock_load = older_loader.load_gguf_checkpoint
_stock_dequantize = gguf.dequantize
_stock_dequantize_blocks = newer_loader.dequantize_blocks
# The blocks that this thread's loader has asked for. Other threads get the stock functions.
_set_aside: ContextVar[list[tuple[np.ndarray, int]] | None] = ContextVar("set_aside", default=None)


@contextmanager
def keeping_blocks(path: Path) -> Iterator[None]:
    """A context in which `from_pretrained` gives a `StoredWeight` for each tensor that has such a form."""
    architecture = reader.read_gguf_metadata(str(path))[0]["general.architecture"]
    processor = older_loader.TENSOR_PROCESSORS.get(architecture, older_loader.TensorProcessor)
    is_possible = architecture in newer_loader.GGUF_ARCHS or processor.__name__ in _ROW_MOVERS
    token = _set_aside.set([] if is_possible else None)
    try:
        with (
            switched(newer_loader, dequantize_blocks=_read_for_newer_loader),
            switched(older_loader, load_gguf_checkpoint=_load),
            switched(gguf, dequantize=_row_numbers),
        ):
            yield
    finally:
        _set_aside.reset(token)


def _read_blocks(rows: np.ndarray, kind: int) -> Tensor:
    """The values of a matrix whose rows are bytes. It is a `StoredWeight` for the types that have groups of 32."""
    if kind not in (_Type.Q8_0, _Type.Q4_0, _Type.Q4_1, _Type.Q4_K):
        return torch.from_numpy(np.array(_stock_dequantize(rows, _Type(kind))))
    blocks = torch.from_numpy(np.array(rows)).unflatten(1, (-1, gguf.GGML_QUANT_SIZES[_Type(kind)][1]))
    scales, minimums = blocks[..., :4].contiguous().view(torch.float16).unbind(-1)
    if kind == _Type.Q8_0:
        return from_bytes(blocks[..., 2:].flatten(1), scales, None, QuantizedFormat(8))
    if kind == _Type.Q4_K:  # eight groups, each with 6 bits of scale and of minimum; a byte has a code of two groups
        own = gguf.quants.Q4_K.get_scale_min(blocks[..., 4:16].flatten(0, 1).numpy())
        own_scales, own_minimums = (torch.from_numpy(each).view(len(rows), -1, 8) for each in own)
        scales = (scales.float()[..., None] * own_scales).flatten(1)
        minimums = -(minimums.float()[..., None] * own_minimums).flatten(1)
        pairs = blocks[..., 16:].unflatten(-1, (4, 32))
    else:
        pairs = blocks[..., -16:]
    codes = torch.stack([pairs & 15, pairs >> 4], dim=-2).flatten(1).view(torch.int8) - 8
    if kind == _Type.Q4_0:
        return stored_weight(codes, scales, None, QuantizedFormat(4))
    return stored_weight(codes, scales.float(), 8 * scales.float() + minimums, QuantizedFormat(4))


def _read_for_newer_loader(blocks: Tensor, kind: int, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
    if _set_aside.get() is None:
        return _stock_dequantize_blocks(blocks, kind, rows, columns, dtype)
    return _read_blocks(blocks.numpy(), kind).to(dtype)


def _row_numbers(data: np.ndarray, kind: Any) -> np.ndarray:
    """Stand in for `gguf.dequantize`. For each row of a quantised matrix, give one number that says where it is."""
    set_aside = _set_aside.get()
    if set_aside is None or data.ndim < 2 or gguf.GGML_QUANT_SIZES[kind][0] == 1:
        return _stock_dequantize(data, kind)
    rows = data.reshape(-1, data.shape[-1])
    set_aside.append((rows, kind))
    return (np.arange(len(rows)) + (len(set_aside) - 1 << _ROW_BITS)).reshape(*data.shape[:-1], 1)


def _load(*args: Any, **options: Any) -> dict[str, Any]:
    """Stand in for the older loader. Once it has moved the rows' numbers, put the rows in their places."""
    set_aside = _set_aside.get()
    if set_aside is None or not options.get("return_tensors"):
        return _stock_load(*args, **options)
    loaded = _stock_load(*args, **options | {"torch_dtype": None})
    for name, tensor in loaded["tensors"].items():
        if tensor.dtype is torch.int64:
            sources, ranks = (tensor.flatten() >> _ROW_BITS).unique(return_inverse=True)
            matrices = [_read_blocks(*set_aside[source]) for source in sources.tolist()]
            starts = torch.tensor([0, *map(len, matrices)]).cumsum(0)
            rows = torch.cat(matrices)[starts[ranks] + tensor.flatten() % 2**_ROW_BITS]
            tensor = rows.view(*tensor.shape[:-1], rows.shape[-1])
        loaded["tensors"][name] = tensor.to(options["torch_dtype"])
    return loaded
