"""The ops that diffusers and transformers models rely on, against float64 on the host."""

from collections.abc import Callable, Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

from omni_core.sdk.error_text import describe
from omni_core.testing.subject import Subject, require, sample

# Each letter of a shape has a round size and an odd one. The odd ones leave a last tile unfilled.
_SIZES = {"b": (2, 3), "m": (32, 37), "k": (128, 131), "n": (64, 67), "c": (32, 12), "h": (8, 7), "d": (64, 24)}
_SIZES |= {str(size): (size, size) for size in range(1, 5)}


@dataclass(frozen=True)
class Op:
    shapes: str  # one word for each input
    run: Callable[..., torch.Tensor]


def _masked_attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    return F.scaled_dot_product_attention(q, k, v, attn_mask=mask > -1, scale=0.2)


def _rotary(x: torch.Tensor, angle: torch.Tensor) -> torch.Tensor:
    first, second = x.chunk(2, -1)
    return x * angle.cos() + torch.cat([-second, first], -1) * angle.sin()


def _indexes(like: torch.Tensor) -> torch.Tensor:
    return torch.arange(len(like) - 1, -1, -2, device=like.device)


OPS = {
    "linear": Op("bmk nk n", F.linear),
    "linear, one row": Op("1k nk", F.linear),
    "matmul": Op("b2mk b2kn", torch.matmul),
    "baddbmm, beta 0": Op("bmn bmk bkn", lambda c, a, b: torch.baddbmm(c * float("nan"), a, b, beta=0, alpha=0.5)),
    "conv1d": Op("bcm nc3 n", F.conv1d),
    "conv2d": Op("bchh nc33 n", lambda x, w, b: F.conv2d(x, w, b, padding=1)),
    "conv2d, stride 2": Op("bchh nc33", lambda x, w: F.conv2d(x, w, stride=2)),
    "conv2d, 1x1": Op("bchh nc11 n", F.conv2d),
    "conv2d, depthwise": Op("bchh c133", lambda x, w: F.conv2d(x, w, groups=len(w))),
    "conv3d": Op("b4hhh c4333 c", F.conv3d),
    "conv_transpose2d": Op("bchh c422", lambda x, w: F.conv_transpose2d(x, w, stride=2)),
    "attention": Op("b2md b2nd b2nd", F.scaled_dot_product_attention),
    "attention, causal": Op("b2md b2md b2md", partial(F.scaled_dot_product_attention, is_causal=True)),
    "attention, masked": Op("b2md b2nd b2nd mn", _masked_attention),
    "attention, biased": Op("b2md b2nd b2nd 2mn", F.scaled_dot_product_attention),
    "attention, grouped": Op("b4md b2nd b2nd", partial(F.scaled_dot_product_attention, enable_gqa=True)),
    "softmax": Op("bmk", lambda x: (x * 4).softmax(-1)),
    "log_softmax": Op("bmk", lambda x: (x * 64).log_softmax(-1)),
    "layer_norm": Op("bmk k k", lambda x, w, b: F.layer_norm(x / 8, w.shape, w, b, eps=1e-2)),
    "group_norm": Op("bchh c c", lambda x, w, b: F.group_norm(x / 8, 4, w, b, eps=1e-2)),
    "rms_norm": Op("bmk k", lambda x, w: F.rms_norm(x / 8, w.shape, w, eps=1e-2)),
    "normalize": Op("mk", F.normalize),
    "gelu": Op("mk", F.gelu),
    "gelu, tanh": Op("mk", lambda x: F.gelu(x, approximate="tanh")),
    "silu": Op("mk", F.silu),
    "sigmoid, tanh, exp": Op("mk", lambda x: torch.stack([x.sigmoid(), x.tanh(), (x / 4).exp()])),
    "pow, rsqrt, log": Op("mk", lambda x: (x.pow(2) + 1).rsqrt() + (x.abs() + 1).log()),
    "sin, cos of large angles": Op("mk", lambda x: torch.stack([(x * 1024).sin(), (x * 1024).cos()])),
    "arithmetic": Op("bmk k m1", lambda x, y, z: (x + y) * z - x / (y.abs() + 1)),
    "rotary embedding": Op("b2md md", _rotary),
    "sum, mean, var": Op("bmk", lambda x: torch.stack([x.sum(-1) / 8, x.mean(-1), x.var(-1)])),
    "cumsum": Op("mh", lambda x: x.cumsum(-1)),
    "sort, topk, argmax": Op(
        "mk", lambda x: x.sort().values[:, :5] + x.topk(5).values - x.gather(1, x.argmax(1, True))
    ),
    "where, clamp": Op("mk mk", lambda x, y: torch.where(x > y, x, y.clamp(-0.5, 0.5)).masked_fill(x > 1, 0)),
    "embedding, index": Op("mk", lambda x: F.embedding(_indexes(x), x) + x[_indexes(x)] * 2),
    "index_add, index_copy": Op("mk", lambda x: x.index_add(0, i := _indexes(x), x[i]).index_copy(0, i[:2], x[:2])),
    "cat, repeat, pad": Op(
        "bchh", lambda x: F.pad(torch.cat([x, x.flip(-1)], 1).repeat_interleave(2, 0), (0, 1, 2, 0))
    ),
    "interpolate, nearest": Op("bchh", lambda x: F.interpolate(x, scale_factor=2)),
    "interpolate, bilinear": Op("bchh", lambda x: F.interpolate(x, scale_factor=2, mode="bilinear")),
    "avg_pool2d": Op("bchh", lambda x: F.avg_pool2d(x, 2)),
}


def check_op(name: str, subject: Subject) -> str:
    op, worst = OPS[name], 0.0
    for dtype in subject.dtypes:
        for layout, inputs, view in _cases(op, dtype):
            case, fix = f"in {dtype}, on {layout} inputs", f"the device's kernel for {name}"
            expected = op.run(*(view(tensor.double()) for tensor in inputs))
            placed = [tensor.to(subject.device, copy=True) for tensor in inputs]
            try:
                result = op.run(*map(view, placed)).cpu()
            except Exception as error:
                require(False, f"{case}, it raises {describe(error)}", fix)
            worst = max(worst, _share_of_tolerance(result, expected, dtype, case, fix))
            intact = all(torch.equal(there.cpu(), here) for there, here in zip(placed, inputs, strict=True))
            require(intact, f"{case}, it overwrites an input", fix)
    return f"at most {worst:.0%} of the tolerance"


def _cases(op: Op, dtype: torch.dtype) -> Iterator[tuple[str, list[torch.Tensor], Callable[[Any], torch.Tensor]]]:
    """The inputs, and the view to take of each once it is on the device."""

    def inputs(odd: bool) -> list[torch.Tensor]:
        shapes = [[_SIZES[letter][odd] for letter in word] for word in op.shapes.split()]
        return [sample(*shape, seed=seed).to(dtype) for seed, shape in enumerate(shapes)]

    def reversed_axes(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.permute(*reversed(range(tensor.dim())))

    yield "contiguous", inputs(odd=False), lambda tensor: tensor
    yield "odd-sized", inputs(odd=True), lambda tensor: tensor
    yield "transposed", [reversed_axes(tensor).contiguous() for tensor in inputs(odd=False)], reversed_axes
    yield "sliced", [torch.stack([-tensor, tensor], -1) for tensor in inputs(odd=True)], lambda tensor: tensor[..., 1]


def _share_of_tolerance(result: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype, case: str, fix: str) -> float:
    seen = f"{case}, it gives {tuple(result.shape)} of {result.dtype}"
    require((result.shape, result.dtype) == (expected.shape, dtype), seen, fix)
    # Of the largest value. float32 gets room for any order of summation, and too little for TF32.
    tolerance = 2e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    error = ((result.double() - expected).abs().max() / expected.abs().max()).item()
    if dtype == torch.float32 and error < 2e-3:
        fix = f"turn reduced precision (TF32, HF32) off in `precision`, or else {fix}"
    require(error <= tolerance, f"{case}, it is off by {error:.1e}, where rounding allows {tolerance:.0e}", fix)
    return error / tolerance


def tuned_kernels(subject: Subject) -> None:
    for dtype in subject.dtypes:
        layers = [nn.Conv2d(32, 64, 3, padding=1), nn.Conv2d(64, 64, 1), nn.Flatten(2), nn.Linear(35, 64)]
        model, x = nn.Sequential(*layers).requires_grad_(False).to(dtype), sample(3, 32, 5, 7).to(dtype)
        for seed, weight in enumerate(model.parameters()):
            weight.copy_(sample(*weight.shape, seed=seed) / 8)
        weights, expected = deepcopy(model.state_dict()), deepcopy(model).double()(x.double())
        model.to(subject.device)
        for name, change in (("`tune`", subject.platform.tune), ("`untune`", subject.platform.untune)):
            change(model)
            _share_of_tolerance(model(x.to(subject.device)).cpu(), expected, dtype, f"in {dtype}, after {name}", name)
            after = model.state_dict()
            kept = list(after) == list(weights) and all(torch.equal(after[key].cpu(), weights[key]) for key in after)
            require(kept, f"{name} changes the state dict", "keep the names, and the dense weights obtainable")
