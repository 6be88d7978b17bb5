"""The ops that diffusers and transformers models rely on, each with the shapes of its inputs."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional as F

# The size that each letter of a shape stands for. Odd sizes leave the last tile of a tiled kernel partly empty.
ROUND_SIZES = {"b": 2, "m": 32, "k": 128, "n": 64, "c": 32, "h": 8, "d": 64}
ODD_SIZES = {"b": 3, "m": 37, "k": 131, "n": 67, "c": 12, "h": 7, "d": 24}


@dataclass(frozen=True)
class Op:
    """A computation to check, which may combine a few small ops."""

    # A word for each input, with a character for each axis: a digit is that size, and a letter is looked up in the
    # tables above. So "bmk nk" is two inputs, of shapes [b, m, k] and [n, k].
    shapes: str
    run: Callable[..., Tensor]
    hint: str | None = None  # a known cause of a small error in float32, if it is not TF32

    def input_shapes(self, sizes: dict[str, int]) -> list[list[int]]:
        shapes = []
        for word in self.shapes.split():
            shapes.append([sizes.get(character) or int(character) for character in word])
        return shapes


def _baddbmm_with_beta_0(ignored: Tensor, left: Tensor, right: Tensor) -> Tensor:
    """With beta=0 the first input must not be read at all. diffusers passes uninitialised memory for it."""
    return torch.baddbmm(ignored * float("nan"), left, right, beta=0, alpha=0.5)


def _masked_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask > -1, scale=0.2)


def _padded_attention(q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
    """The mask has one row for all queries, as Qwen-Image's has. Some fused kernels cannot broadcast it."""
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask > -1)


def _rotary(x: Tensor, angle: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


def _sort_topk_argmax(x: Tensor) -> Tensor:
    smallest_five = x.sort().values[:, :5]
    largest_five = x.topk(5).values
    largest = x.gather(1, x.argmax(1, keepdim=True))
    return smallest_five + largest_five - largest


def _where_clamp(x: Tensor, y: Tensor) -> Tensor:
    chosen = torch.where(x > y, x, y.clamp(-0.5, 0.5))
    return chosen.masked_fill(x > 1, 0)


def _alternate_rows_backwards(x: Tensor) -> Tensor:
    return torch.arange(len(x) - 1, -1, -2, device=x.device)


def _embedding_index(x: Tensor) -> Tensor:
    rows = _alternate_rows_backwards(x)
    return F.embedding(rows, x) + x[rows] * 2


def _index_add_copy(x: Tensor) -> Tensor:
    rows = _alternate_rows_backwards(x)
    added = x.index_add(0, rows, x[rows])
    return added.index_copy(0, rows[:2], x[:2])


def _cat_repeat_pad(x: Tensor) -> Tensor:
    joined = torch.cat([x, x.flip(-1)], 1)
    return F.pad(joined.repeat_interleave(2, 0), (0, 1, 2, 0))


OPS = {
    # Matrix products
    "linear": Op("bmk nk n", F.linear),
    "linear, one row": Op("1k nk", F.linear),
    "matmul": Op("b2mk b2kn", torch.matmul),
    "baddbmm, beta 0": Op("bmn bmk bkn", _baddbmm_with_beta_0),
    # Convolutions
    "conv1d": Op("bcm nc3 n", F.conv1d),
    "conv2d": Op("bchh nc33 n", lambda x, w, b: F.conv2d(x, w, b, padding=1)),
    "conv2d, stride 2": Op("bchh nc33", lambda x, w: F.conv2d(x, w, stride=2)),
    "conv2d, 1x1": Op("bchh nc11 n", F.conv2d),
    "conv2d, depthwise": Op("bchh c133", lambda x, w: F.conv2d(x, w, groups=len(w))),
    "conv3d": Op("b4hhh c4333 c", F.conv3d),
    "conv_transpose2d": Op("bchh c422", lambda x, w: F.conv_transpose2d(x, w, stride=2)),
    # Attention
    "attention": Op("b2md b2nd b2nd", F.scaled_dot_product_attention),
    "attention, causal": Op("b2md b2md b2md", partial(F.scaled_dot_product_attention, is_causal=True)),
    "attention, masked": Op("b2md b2nd b2nd mn", _masked_attention),
    "attention, padded": Op("b2md b2nd b2nd b11n", _padded_attention),
    "attention, biased": Op("b2md b2nd b2nd 2mn", F.scaled_dot_product_attention),
    "attention, grouped": Op("b4md b2nd b2nd", partial(F.scaled_dot_product_attention, enable_gqa=True)),
    "softmax": Op("bmk", lambda x: (x * 4).softmax(-1)),
    "log_softmax": Op("bmk", lambda x: (x * 64).log_softmax(-1)),
    # Norms. The inputs are small and eps is large, so that a kernel that ignores eps fails.
    "layer_norm": Op("bmk k k", lambda x, w, b: F.layer_norm(x / 8, w.shape, w, b, eps=1e-2)),
    "group_norm": Op("bchh c c", lambda x, w, b: F.group_norm(x / 8, 4, w, b, eps=1e-2)),
    "rms_norm": Op("bmk k", lambda x, w: F.rms_norm(x / 8, w.shape, w, eps=1e-2)),
    "normalize": Op("mk", F.normalize),
    # Element by element
    "gelu": Op("mk", F.gelu, hint="compute the exact GELU, not its tanh form"),
    "gelu, tanh": Op("mk", lambda x: F.gelu(x, approximate="tanh")),
    "silu": Op("mk", F.silu),
    "sigmoid, tanh, exp": Op("mk", lambda x: torch.stack([x.sigmoid(), x.tanh(), (x / 4).exp()])),
    "pow, rsqrt, log": Op("mk", lambda x: (x.pow(2) + 1).rsqrt() + (x.abs() + 1).log()),
    "sin, cos of large angles": Op("mk", lambda x: torch.stack([(x * 1024).sin(), (x * 1024).cos()])),
    "arithmetic": Op("bmk k m1", lambda x, y, z: (x + y) * z - x / (y.abs() + 1)),
    "rotary embedding": Op("b2md md", _rotary),
    # Reductions
    "sum, mean, var": Op("bmk", lambda x: torch.stack([x.sum(-1) / 8, x.mean(-1), x.var(-1)])),
    "cumsum": Op("mh", lambda x: x.cumsum(-1)),
    "sort, topk, argmax": Op("mk", _sort_topk_argmax),
    # Selecting and rearranging
    "where, clamp": Op("mk mk", _where_clamp),
    "embedding, index": Op("mk", _embedding_index),
    "index_add, index_copy": Op("mk", _index_add_copy),
    "cat, repeat, pad": Op("bchh", _cat_repeat_pad),
    "interpolate, nearest": Op("bchh", lambda x: F.interpolate(x, scale_factor=2)),
    "interpolate, bilinear": Op("bchh", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "avg_pool2d": Op("bchh", lambda x: F.avg_pool2d(x, 2)),
}
