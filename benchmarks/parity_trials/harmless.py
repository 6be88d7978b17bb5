"""Changes that must raise no alarm."""

from contextlib import contextmanager

import torch
from torch.nn import functional as F

from parity_trials import (
    REAL,
    TINY,
    Trial,
    aten,
    compiled,
    int8,
    on_modules,
    other_noise,
    patched,
    settings,
    sim_kernel,
    unchanged,
    with_adapter,
)

_attention = aten.scaled_dot_product_attention.default


def backwards_in_chunks(x, weight, bias=None):
    pairs = list(zip(x.float().split(24, -1), weight.float().split(24, -1), strict=True))
    total = sum(F.linear(part, weights) for part, weights in reversed(pairs))
    return (total if bias is None else total + bias).to(x.dtype)


def in_a_larger_batch(x, *rest):
    return aten.convolution.default(torch.cat([x, x * 2, x * 3]), *rest)[: len(x)]


def by_unfolding(x, weight, bias, stride, padding, dilation, *rest):
    if x.dim() != 4:
        return aten.convolution.default(x, weight, bias, stride, padding, dilation, *rest)
    shape = aten.convolution.default(x.to("meta"), weight.to("meta"), None, stride, padding, dilation, *rest).shape
    columns = F.unfold(x, weight.shape[2:], dilation, padding, stride)
    return F.linear(columns.mT, weight.flatten(1), bias).mT.reshape(shape).contiguous()


def plain_attention(q, k, v, mask=None, dropout=0.0, causal=False, scale=None, enable_gqa=False):
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    if causal:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    return scores.softmax(-1) @ v


def plain_layer_norm(x, shape, weight, bias, eps):
    mean = x.mean(-1, keepdim=True)
    inverse = ((x - mean).square().mean(-1, keepdim=True) + eps).rsqrt()
    result = (x - mean) * inverse
    return (result if weight is None else result * weight + bias), mean, inverse


def large_negative_mask(q, k, v, mask=None, *rest, **options):
    if mask is not None and mask.is_floating_point():
        mask = mask.clamp_min(-3e4)
    return _attention(q, k, v, mask, *rest, **options)


def in_float64(x, weight, bias=None):
    return F.linear(x.double(), weight.double(), None if bias is None else bias.double()).to(x.dtype)


def last_bit(count, values, source):
    return torch.nextafter(values, values.flip(-1))


def channels_last(modules):
    for module in modules.values():
        for layer in module.modules():
            if isinstance(layer, torch.nn.Conv2d):
                layer.register_forward_pre_hook(lambda _, args: args[0].contiguous(memory_format=torch.channels_last))


@contextmanager
def three_threads(model):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    yield model, {"tuned": False}
    torch.set_num_threads(before)


ORDER = sim_kernel(aten.linear.default, backwards_in_chunks)
BATCH = sim_kernel(aten.convolution.default, in_a_larger_batch)
ATTENTION = sim_kernel(_attention, plain_attention)
NORM = sim_kernel(aten.native_layer_norm.default, plain_layer_norm)
UNFOLD = sim_kernel(aten.convolution.default, by_unfolding)
EXACT = sim_kernel(aten.linear.default, in_float64)
MASK = sim_kernel(_attention, large_negative_mask)
SAME_GELU = patched(F, "gelu", lambda own, x, **options: x * 0.5 * (1 + torch.erf(x * 0.5**0.5)))
FLIPS = {"messages": [{"role": "user", "content": "Tell me about the moon."}], "max_tokens": 24}
ALL = [*REAL, *TINY]
CHANGES = [  # the name, how, the models, the candidate, the reference
    ("bfloat16", unchanged, ALL, "cpu/bfloat16", "cpu/float32"),
    ("float16", unchanged, ["minilm", "flux", "wan"], "cpu/float16", "cpu/float32"),
    ("another device", unchanged, ALL, "sim/float32", "cpu/float32"),
    ("a more exact side", unchanged, ["ddpm", "minilm", "flux"], "cpu/float32", "cpu/bfloat16"),
    ("a more exact kernel", EXACT, ["minilm", "wan"], "sim/float32", "cpu/float32"),
    ("another summation order", ORDER, ["minilm", "flux", "wan"], "sim/float32", "cpu/float32"),
    ("another summation order", ORDER, ["minilm", "flux"], "sim/bfloat16", "cpu/bfloat16"),
    ("another thread count", three_threads, ["ddpm", "smol"], "cpu/float32", "cpu/float32"),
    ("another batch size", BATCH, ["ddpm", "wan"], "sim/float32", "cpu/float32"),
    ("another memory format", on_modules(channels_last), ["ddpm", "flux"], "sim/float32", "cpu/float32"),
    ("another convolution algorithm", UNFOLD, ["ddpm"], "sim/bfloat16", "cpu/float32"),
    ("another convolution algorithm", settings(tuned=True), ["ddpm"], "cpu/float32", "sim/float32"),
    ("plain attention", ATTENTION, ["minilm", "flux"], "sim/float32", "cpu/float32"),
    ("plain attention", ATTENTION, ["ddpm", "smol", "minilm"], "sim/bfloat16", "cpu/float32"),
    ("plain norms", NORM, ["minilm", "wan"], "sim/float32", "cpu/float32"),
    ("plain norms", NORM, ["minilm", "flux"], "sim/bfloat16", "cpu/float32"),
    ("a patch that changes nothing", SAME_GELU, ["minilm"], "cpu/float32", "cpu/float32"),
    ("a large negative mask for -inf", MASK, ["smol"], "sim/float32", "cpu/float32"),
    ("the last bit of host noise", other_noise(last_bit), ["ddpm", "flux"], "cpu/float32", "cpu/float32"),
]
TRIALS = [
    Trial(name, model, plant, candidate, reference)
    for name, plant, models, candidate, reference in CHANGES
    for model in models
]
TRIALS.append(Trial("a near-tie token flip", "smol", candidate="cpu/bfloat16", request=FLIPS))
TRIALS += [
    Trial("Inductor", "minilm", compiled("model.encoder.layer.2.output", "wrapper", "inductor"), "cpu/float32"),
    Trial("Inductor", "flux", compiled("transformer.transformer_blocks.0", "in place", "inductor"), "cpu/bfloat16"),
    Trial("Inductor", "wan", compiled("transformer.blocks.0.ffn", "forward", "inductor"), "cpu/float32"),
    Trial(
        "decomposed by a compiler",
        "flux",
        compiled("vae.decoder", "in place", "aot_eager_decomp_partition"),
        "cpu/float32",
    ),
    Trial("traced by a compiler", "flux", compiled("transformer", "forward", "eager"), "cpu/bfloat16"),
]
SAMPLED = {"temperature": 0.8, "top_p": 0.9, "repetition_penalty": 1.2, "frequency_penalty": 0.5}
for candidate in ("sim/float32", "sim/bfloat16", "cpu/bfloat16"):
    TRIALS += [
        Trial("a sampled reply", "llama", candidate=candidate, request=SAMPLED),
        Trial("portable noise", "llama", candidate=candidate, request=SAMPLED | {"generator_device": "portable"}),
        Trial("recurrent layers", "hybrid", candidate=candidate),
        Trial("an adapter", "llama", candidate=candidate, request={"lora": "a"}, shared=with_adapter),
        Trial("quantised weights", "llama", candidate=candidate, shared=int8),
    ]
