"""For each family of ops, how a part of the output follows from parts of the inputs.

Each rule takes a picker, and then the op's own arguments. It returns the arguments of the smaller call, as copies on
the host, and the place of that call's output in the whole.
"""

import math
import re
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from omni_parity.ops.backend import plain_torch, to_host
from omni_parity.ops.checks.sampling import Picker, Picks, Sample, take, take_broadcast
from omni_parity.ops.op_call import OpCall, tensors_in

CASTS = ("to", "type_as", "float", "half", "bfloat16", "double", "contiguous")
_WEIGHT_ELEMENTS = 2**20  # of a sample
_KEY_ELEMENTS = 2**22  # of a sample of attention, which needs every key of the heads that it picks


class _Part(NamedTuple):
    args: tuple[object, ...]
    kwargs: dict[str, object]
    picks: Picks


def sample_of(call: OpCall, picker: Picker) -> Sample | None:
    """A sample of a call, or None if no rule fits it."""
    rule = _rule_for(call.name)
    if rule is None:
        return None
    try:
        part = rule(picker, *call.args, **call.kwargs)
    except (TypeError, IndexError, ValueError, AttributeError):  # a form of the call that the rule does not know
        return None
    if part is None:
        return None
    return Sample(OpCall(call.op, part.args, part.kwargs).host_copy(lambda tensor: tensor), part.picks)


def host_work(call: OpCall) -> float:
    """About how many multiplications the whole call takes."""
    inputs = call.inputs()
    if len(inputs) < 2 or inputs[0].dim() < 2 or inputs[1].dim() < 2:
        return sum(tensor.numel() for tensor in inputs)
    rule = _rule_for(call.name)
    if rule is _linear:
        return inputs[0].numel() * len(inputs[1])
    if rule is _attention:
        return 2 * inputs[0].numel() * inputs[1].shape[-2]
    if rule is _convolution:
        return inputs[0].numel() * inputs[1].numel() / inputs[0].shape[1]
    if rule in (_matmul, _added_matmul):
        return inputs[-2].numel() * inputs[-1].shape[-1]
    return sum(tensor.numel() for tensor in inputs)


def _sizes(shape: Sequence[int], skipped: Sequence[int] = ()) -> dict[int, int]:
    left_out = {axis % len(shape) for axis in skipped}
    return {axis: size for axis, size in enumerate(shape) if axis not in left_out}


def _pick_rows(picker: Picker, shape: Sequence[int], whole_axes: Sequence[int]) -> Picks:
    """Picks along all axes but those that the op needs whole."""
    row_elements = math.prod(shape[axis] for axis in whole_axes)
    return picker.pick(_sizes(shape, whole_axes), picker.budget // max(row_elements, 1))


def _pick_channels(picker: Picker, axis: int, num_channels: int, weights_each: int, num_rows: int) -> Picks:
    """Picks along the axis of a layer's outputs, which is the axis that needs weights."""
    wanted = max(picker.budget // max(num_rows, 1), math.isqrt(picker.budget))
    return picker.pick({axis: num_channels}, min(wanted, _WEIGHT_ELEMENTS * picker.effort // max(weights_each, 1)))


def _count(picks: Picks, axis: int, size: int) -> int:
    return len(picks[axis]) if axis in picks else size


def _moved(picks: Picks, axis: int, to: int) -> Picks:
    return {to: picks[axis]} if axis in picks else {}


def _whole(value: Any) -> Any:
    return tree_map_only(Tensor, to_host, value)


# Ops that treat elements or rows alike


def _elementwise(picker: Picker, *args: object, **kwargs: object) -> _Part:
    shape = torch.broadcast_shapes(*(tensor.shape for tensor in tensors_in((args, kwargs))))
    picks = picker.pick(_sizes(shape), picker.budget)
    args, kwargs = tree_map_only(Tensor, lambda tensor: take_broadcast(tensor, picks, len(shape)), (args, kwargs))
    return _Part(args, kwargs, picks)


def _cast(picker: Picker, tensor: Tensor, *args: object, **kwargs: object) -> _Part:
    picks = picker.pick(_sizes(tensor.shape), picker.budget)
    args = tree_map_only(Tensor, lambda other: torch.empty(0, dtype=other.dtype), args)  # it only gives its dtype
    return _Part((take(tensor, picks), *args), kwargs, picks)


def _layer_norm(picker: Picker, tensor: Tensor, shape: Sequence[int], *args: object, **kwargs: object) -> _Part:
    picks = _pick_rows(picker, tensor.shape, range(-len(shape), 0))
    return _Part((take(tensor, picks), shape, *_whole(args)), _whole(kwargs), picks)


def _group_norm(
    picker: Picker, tensor: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> _Part:
    width = tensor.shape[1] // groups
    picks = picker.pick({0: len(tensor), 1: groups}, picker.budget * groups * len(tensor) // tensor.numel())
    picked_groups = _count(picks, 1, groups)
    if 1 in picks:
        focus = [channel // width for channel in picker.focus[1:2]]
        chosen = sorted({group for group in picks[1] if group < groups} | set(focus))
        picks[1] = [group * width + offset for group in chosen for offset in range(width)]
        picked_groups = len(chosen)
    weight, bias = tree_map_only(Tensor, lambda values: take(values, _moved(picks, 1, to=0)), (weight, bias))
    return _Part((take(tensor, picks), picked_groups, weight, bias, eps), {}, picks)


def _along_axis(picker: Picker, tensor: Tensor, dim: int, *args: object, **kwargs: object) -> _Part:
    picks = _pick_rows(picker, tensor.shape, [dim])
    return _Part((take(tensor, picks), dim, *args), kwargs, picks)


def _reduction(picker: Picker, tensor: Tensor, dim: int | Sequence[int], keepdim: bool = False) -> _Part | None:
    if not keepdim:
        return None
    picks = _pick_rows(picker, tensor.shape, [dim] if isinstance(dim, int) else dim)
    return _Part((take(tensor, picks), dim), {"keepdim": True}, picks)


def _by_channel(picker: Picker, tensor: Tensor, *args: object, **kwargs: object) -> _Part:
    picks = _pick_rows(picker, tensor.shape, range(2, tensor.dim()))
    return _Part((take(tensor, picks), *args), kwargs, picks)


def _pad(picker: Picker, tensor: Tensor, pad: Sequence[int], *args: object, **kwargs: object) -> _Part:
    picks = _pick_rows(picker, tensor.shape, range(-(len(pad) // 2), 0))
    return _Part((take(tensor, picks), pad, *args), kwargs, picks)


def _cat(picker: Picker, tensors: Sequence[Tensor], dim: int = 0) -> _Part:
    picks = _pick_rows(picker, max((tensor.shape for tensor in tensors), key=math.prod), [dim])
    return _Part(([take(tensor, picks) for tensor in tensors], dim), {}, picks)


def _index_copy(picker: Picker, tensor: Tensor, dim: int, index: Tensor, source: Tensor) -> _Part:
    picks = _pick_rows(picker, tensor.shape, [dim])
    return _Part((take(tensor, picks), dim, to_host(index), take(source, picks)), {}, picks)


def _embedding(picker: Picker, ids: Tensor, weight: Tensor, **kwargs: object) -> _Part:
    picks = picker.pick(_sizes(ids.shape), picker.budget // weight.shape[1])
    picked_ids = take(ids, picks)
    with plain_torch():
        rows = picked_ids.flatten().tolist()
        new_ids = torch.arange(len(rows)).view(picked_ids.shape)
    return _Part((new_ids, take(weight, {0: rows})), {**kwargs, "padding_idx": None}, picks)


# Products


def _linear(picker: Picker, tensor: Tensor, weight: Tensor, bias: Tensor | None = None) -> _Part:
    last = tensor.dim() - 1
    columns = _pick_channels(picker, last, len(weight), weight.shape[1], num_rows=tensor.numel() // tensor.shape[-1])
    rows = picker.pick(_sizes(tensor.shape[:-1]), picker.budget // _count(columns, last, len(weight)))
    weight, bias = tree_map_only(Tensor, lambda values: take(values, _moved(columns, last, to=0)), (weight, bias))
    return _Part((take(tensor, rows), weight, bias), {}, rows | columns)


def _matmul(picker: Picker, left: Tensor, right: Tensor) -> _Part | None:
    if min(left.dim(), right.dim()) < 2:
        return None
    shape = (*torch.broadcast_shapes(left.shape[:-2], right.shape[:-2]), left.shape[-2])
    last = len(shape)
    columns = _pick_channels(picker, last, right.shape[-1], right.shape[-2], num_rows=math.prod(shape))
    rows = picker.pick(_sizes(shape), picker.budget // _count(columns, last, right.shape[-1]))
    batches = {axis: indices for axis, indices in rows.items() if axis < last - 1}
    args = (take_broadcast(left, rows, last + 1), take_broadcast(right, batches | columns, last + 1))
    return _Part(args, {}, rows | columns)


def _added_matmul(picker: Picker, added: Tensor, left: Tensor, right: Tensor, **kwargs: object) -> _Part | None:
    product = _matmul(picker, left, right)
    if product is None:
        return None
    return _Part((take_broadcast(added, product.picks, left.dim()), *product.args), kwargs, product.picks)


def _convolution(
    picker: Picker,
    tensor: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Sequence[int] = 1,
    padding: int | Sequence[int] = 0,
    dilation: int | Sequence[int] = 1,
    groups: int = 1,
) -> _Part | None:
    """Gather the window of each picked position, and lay the windows side by side. The kernel then steps over them."""
    if tensor.dim() != weight.dim() or isinstance(padding, str):
        return None
    kernel = weight.shape[2:]
    options = [_for_each_axis(option, len(kernel)) for option in (stride, padding, dilation)]
    windows = {
        axis: _Windows(tensor.shape[axis], *geometry)
        for axis, geometry in enumerate(zip(kernel, *options, strict=True), start=2)
    }
    sizes = {0: len(tensor)} | {axis: window.count for axis, window in windows.items()}
    channels: Picks = {}
    if groups == 1:
        channels = _pick_channels(picker, 1, len(weight), math.prod(weight.shape[1:]), math.prod(sizes.values()))
    positions = picker.pick(sizes, picker.budget // _count(channels, 1, len(weight)))

    taps = {axis: window.taps(positions.get(axis, range(window.count))) for axis, window in windows.items()}
    inside = {axis: [min(max(tap, 0), tensor.shape[axis] - 1) for tap in taps[axis]] for axis in taps}
    gathered = take(tensor, _moved(positions, 0, to=0) | inside)
    with plain_torch():
        for axis in taps:
            is_padding = torch.tensor(taps[axis]) != torch.tensor(inside[axis])
            gathered = gathered.index_fill(axis, is_padding.nonzero().flatten(), 0)
    weight, bias = tree_map_only(Tensor, lambda values: take(values, _moved(channels, 1, to=0)), (weight, bias))
    return _Part((gathered, weight, bias, tuple(kernel), 0, 1, groups), {}, positions | channels)


class _Windows(NamedTuple):
    """How a convolution's kernel moves along one axis."""

    size: int
    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def count(self) -> int:  # type: ignore[override]
        return (self.size + 2 * self.padding - self.dilation * (self.kernel - 1) - 1) // self.stride + 1

    def taps(self, positions: Sequence[int]) -> list[int]:
        """The index of each input that the positions read. Those outside the input are padding."""
        starts = [position * self.stride - self.padding for position in positions]
        return [start + tap * self.dilation for start in starts for tap in range(self.kernel)]


def _for_each_axis(option: int | Sequence[int], num_axes: int) -> list[int]:
    values = [option] if isinstance(option, int) else list(option)
    return values * (num_axes // len(values))


# Attention


def _attention(
    picker: Picker,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> _Part | None:
    """Some queries of some heads, against all the keys of those heads."""
    if dropout_p or not query.dim() == key.dim() == value.dim():
        return None
    *leading, num_queries, width = query.shape
    query_axis = len(leading)
    num_rows = picker.budget // width
    heads = picker.pick(_sizes(leading), min(math.isqrt(num_rows), _KEY_ELEMENTS // (key.shape[-2] * width)))
    num_heads = math.prod(_count(heads, axis, size) for axis, size in enumerate(leading))
    picks = heads | picker.pick({query_axis: num_queries}, num_rows // num_heads)

    key_picks = dict(heads)
    if enable_gqa:
        group = query.shape[-3] // key.shape[-3]
        key_picks[query_axis - 1] = [head // group for head in heads.get(query_axis - 1, range(query.shape[-3]))]
    key, value = (take_broadcast(tensor, key_picks, query.dim()) for tensor in (key, value))
    if is_causal:
        with plain_torch():
            rows = torch.tensor(picks.get(query_axis, range(num_queries)))
            attn_mask = torch.arange(key.shape[-2]) <= rows[:, None]
    elif attn_mask is not None:
        attn_mask = take_broadcast(attn_mask, picks, query.dim())
    return _Part((take(query, picks), key, value, attn_mask), {"scale": scale}, picks)


def _cached_attention(
    picker: Picker, query: Tensor, keys: Tensor, values: Tensor, pages: Sequence[Sequence[int]], *plan: object
) -> _Part:
    """The whole call, with only the pages of the cache that it reads."""
    used_pages = sorted({page for row in pages for page in row})
    new_numbers = {page: number for number, page in enumerate(used_pages)}
    new_pages = [[new_numbers[page] for page in row] for row in pages]
    picks = {0: used_pages}
    return _Part((to_host(query), take(keys, picks), take(values, picks), new_pages, *plan), {}, {})


_ARITHMETIC = r"(__[ri]?)?(add|r?sub|mul|div|truediv|pow|neg|eq|ne|[gl][te])(_|__)?"
_FUNCTIONS = r"(exp|log|sin|cos|tanh|sigmoid|silu|gelu|mish|\w*relu|r?sqrt|abs|clamp|clip|addcmul|lerp|masked_fill)_?"
_RULES: dict[str, Callable[..., _Part | None]] = {
    f"{_ARITHMETIC}|{_FUNCTIONS}": _elementwise,
    "|".join([*CASTS, "clone"]): _cast,
    "layer_norm|rms_norm": _layer_norm,
    "group_norm": _group_norm,
    "softmax|log_softmax|cumsum": _along_axis,
    "mean|sum|amax": _reduction,
    r"interpolate|avg_pool\dd": _by_channel,
    "pad": _pad,
    "cat|concat": _cat,
    "index_copy_?": _index_copy,
    "embedding": _embedding,
    "linear": _linear,
    "matmul|__matmul__|mm|bmm": _matmul,
    "addmm|baddbmm": _added_matmul,
    r"conv\dd": _convolution,
    "scaled_dot_product_attention": _attention,
    "cached_attention": _cached_attention,
}


@cache
def _rule_for(name: str) -> Callable[..., _Part | None] | None:
    return next((rule for pattern, rule in _RULES.items() if re.fullmatch(pattern, name)), None)
