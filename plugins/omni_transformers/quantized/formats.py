"""Reads the quantised tensors of safetensors checkpoints: FP8, MXFP4, AWQ, GPTQ and `compressed-tensors`.

A reader gets the names of a checkpoint's tensors, and says which of them make up each weight, and how.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial
from importlib.util import find_spec
from typing import Any, NamedTuple

import torch
from torch import Tensor

from omni_core import SetupError
from omni_core.sdk import QuantizedFormat
from omni_transformers.quantized.stored_weight import from_bytes, scales_by_row, stored_weight

Options = Mapping[str, Any]  # a model's `quantization_config`
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs
_FLOAT8_SCALES = ("weight_scale_inv", "scale", "qscale_weight")
_COMPRESSED_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class Recipe(NamedTuple):
    """How to make one weight."""

    name: str
    parts: list[str]  # the tensors that `make` takes, with None for any that the checkpoint lacks
    make: Callable[..., Tensor]


def require_loadable(model: str, options: Options) -> None:
    """Raise `SetupError` for a form of a method that neither `recipes` nor an installed library can read."""
    method = options.get("quant_method")
    if method == "awq" and (options.get("bits", 4) != 4 or str(options.get("version", "gemm")).lower() != "gemm"):
        raise SetupError(f"{model} is in a form of AWQ that cannot be loaded; only 4 bits in the GEMM layout can")
    if method == "gptq" and (options.get("bits") not in (2, 4, 8) or _gptq_layout(options) not in ("gptq", "gptq_v2")):
        raise SetupError(
            f"{model} is in a form of GPTQ that cannot be loaded; only its own layout of 2, 4 or 8 bits can"
        )
    if method == "compressed-tensors" and not has_reader(options) and not find_spec("compressed_tensors"):
        raise SetupError(f"{model} is in a form that needs its library; run: pip install compressed-tensors")


def has_reader(options: Options) -> bool:
    """Whether `recipes` can read such a checkpoint."""
    method = options.get("quant_method")
    if method == "compressed-tensors":
        is_sparse = (options.get("sparsity_config") or {}).get("format", "dense") != "dense"
        is_plain = not (is_sparse or options.get("transform_config"))
        return is_plain and options.get("format") in _COMPRESSED_FORMATS and _compressed_scheme(options) is not None
    return method in ("awq", "gptq", "fp8", "mxfp4")


def recipes(names: Collection[str], options: Options) -> Iterator[Recipe]:
    method = options["quant_method"]
    for name in names:
        layer, _, last = name.rpartition(".")
        if method == "fp8" and last in _FLOAT8_SCALES and f"{layer}.weight" in names:
            yield Recipe(f"{layer}.weight", [f"{layer}.weight", name], partial(_float_blocks, options))
        elif method == "fp8" and name.removesuffix("_scale_inv") in names and name.endswith("_scale_inv"):
            weight = name.removesuffix("_scale_inv")  # the stacked weights of some experts
            yield Recipe(weight, [weight, name], partial(_float_blocks, options))
        elif method == "mxfp4" and name.endswith("_blocks"):
            weight = name.removesuffix("_blocks")
            yield Recipe(weight, [name, f"{weight}_scales"], _mxfp4)
        elif last == "qweight":
            parts = [f"{layer}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]
            yield Recipe(f"{layer}.weight", parts, _awq if method == "awq" else partial(_gptq, options))
        elif method == "compressed-tensors" and last == "weight_scale":
            parts = [f"{layer}.weight{part}" for part in ("", "_packed", "_shape", "_scale", "_zero_point", "_g_idx")]
            yield Recipe(f"{layer}.weight", parts, partial(_compressed, _compressed_scheme(options) or {}))


def _float_blocks(options: Options, codes: Tensor, scales: Tensor) -> Tensor:
    """FP8 with a scale for each block. Some such models have their experts in FP4."""
    bits = 8 if codes.dtype in (torch.float8_e4m3fn, torch.float8_e5m2) else 4
    shape = (*codes.shape[:-1], codes.shape[-1] * 8 // bits)
    scales = _powers_of_two(scales) if scales.element_size() == 1 else scales
    return _floats(codes, scales_by_row(scales, shape, options.get("weight_block_size")), bits)


def _floats(codes: Tensor, scales: Tensor, bits: int) -> Tensor:
    if codes.dtype is torch.float8_e5m2 or codes.element_size() > 1:  # no `QuantizedFormat` has such codes
        return (codes.float().unflatten(-1, (scales.shape[-1], -1)) * scales[..., None].float()).flatten(-2)
    return from_bytes(codes, scales, None, QuantizedFormat(bits, is_float=True))


def _mxfp4(blocks: Tensor, exponents: Tensor) -> Tensor:
    return _floats(blocks.flatten(-2), _powers_of_two(exponents), 4)


def _powers_of_two(exponents: Tensor) -> Tensor:
    """The values of scales in E8M0, which is the exponent of a bfloat16."""
    return (exponents.view(torch.uint8).to(torch.int16) << 7).view(torch.bfloat16)


def _awq(words: Tensor, zero_words: Tensor, scales: Tensor, unused: None) -> Tensor:
    codes, zeros = (_unpack(each, 4)[..., _AWQ_ORDER].flatten(1).T for each in (words, zero_words))
    return _integers(codes, zeros, scales.T, 4)


def _gptq(options: Options, words: Tensor, zero_words: Tensor, scales: Tensor, groups: Tensor | None) -> Tensor:
    bits = 32 * zero_words.shape[1] // scales.shape[1]  # a layer may have its own
    zeros = _unpack(zero_words, bits).flatten(1).T
    if _gptq_layout(options) == "gptq":  # this one stores each zero point less one
        zeros = (zeros + 1) % 2**bits
    return _integers(_unpack(words.T, bits).flatten(1), zeros, scales.T, bits, groups, options.get("group_size"))


def _gptq_layout(options: Options) -> str:
    return options.get("checkpoint_format") or options.get("format") or "gptq"


def _compressed_scheme(options: Options) -> Options | None:
    """How the weights of a `compressed-tensors` checkpoint are stored, if they all are alike and in 4 or 8 bits."""
    groups = (options.get("config_groups") or {}).values()
    schemes = [group["weights"] for group in groups if isinstance(group, dict) and group.get("weights")]
    if not schemes or any(scheme != schemes[0] for scheme in schemes):
        return None
    is_known = (schemes[0].get("type"), schemes[0].get("num_bits")) in (("int", 4), ("int", 8), ("float", 8))
    return schemes[0] if is_known else None


def _compressed(
    scheme: Options, codes: Tensor, words: Tensor | None, shape: Any, scales: Tensor, zeros: Tensor | None, groups: Any
) -> Tensor:
    bits = scheme["num_bits"]
    half = 2 ** (bits - 1)
    if words is not None:
        codes = _unpack(words, bits).flatten(-2)[..., : int(shape[-1])]
    by_row = partial(scales_by_row, shape=codes.shape, block=scheme.get("block_structure"))
    if scheme["type"] == "float":
        return _floats(codes, by_row(scales), bits)
    if words is None:
        codes = codes.to(torch.int16) + half
    if zeros is None:
        zeros = torch.full(scales.shape, half)
    elif zeros.dtype is torch.int32:  # they are packed along the outputs
        zeros = _unpack(zeros.mT, bits).flatten(-2).mT[..., : codes.shape[-2], :]
    else:
        zeros = zeros.to(torch.int16) + half
    return _integers(codes, by_row(zeros), by_row(scales), bits, groups)


def _unpack(words: Tensor, bits: int) -> Tensor:
    """The unsigned fields of each int32, from its lowest bits on, along a new last axis."""
    if bits not in (2, 4, 8):
        raise SetupError(f"a layer of the checkpoint has codes of {bits} bits; only 2, 4 and 8 can be loaded")
    fields = words.contiguous().view(torch.uint8)[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8)
    return (fields & (2**bits - 1)).view(*words.shape, -1).to(torch.int16)


def _integers(
    codes: Tensor, zeros: Tensor, scales: Tensor, bits: int, groups: Tensor | None = None, size: int | None = None
) -> Tensor:
    """A weight whose values are `(code - zero) * scale`. `groups` has the group of each input, or `size` their size."""
    inputs = torch.arange(codes.shape[-1])
    in_order = inputs // max(len(inputs) // scales.shape[-1], 1)
    if groups is None or groups.min() < 0:
        groups = inputs // size if size and size > 0 and len(inputs) % scales.shape[-1] else in_order
    if len(inputs) % (2 * scales.shape[-1]) or not torch.equal(groups.long(), in_order):  # as under activation order
        return (codes - zeros[..., groups.long()]) * scales[..., groups.long()].float()
    half = 2 ** (bits - 1)
    offsets = (half - zeros) * scales.float()  # these are exact in float32, and not in 16 bits
    scales = scales.float() if offsets.any() else scales
    return stored_weight((codes - half).to(torch.int8), scales, offsets, QuantizedFormat(max(bits, 4)))
