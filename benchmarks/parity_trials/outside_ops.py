"""Faults in compilers, between modules, in transfers and in unstable kernels.

They were written after parity's code for such faults. docs/performance.md has the result of their first run.
"""

import operator
from contextlib import contextmanager

import torch
from diffusers.image_processor import VaeImageProcessor
from diffusers.models import embeddings
from diffusers.models.transformers import transformer_flux
from diffusers.video_processor import VideoProcessor
from torch.nn import functional as F

from parity_trials import Trial, aten, compiled, on_modules, patched, sim_kernel

CPU = {"candidate": "cpu/float32"}
BF16 = {"candidate": "sim/bfloat16"}
ATTENTION = "scaled_dot_product_attention"


# Compilers


def miscompiling(is_affected, change):
    """A compiler that calls `change` on each affected node of its graph."""

    def compiler(graph, example_inputs):
        for node in graph.graph.nodes:
            if node.op.startswith("call") and is_affected(node):
                change(node)
        graph.recompile()
        return graph.forward

    return compiler


def named(text):
    return lambda node: text in getattr(node.target, "__name__", str(node.target))


def swapped_for(function):
    return lambda node: setattr(node, "target", function)


def rounding_its_result(node):
    target = node.target
    node.target = lambda *args, **kwargs: target(*args, **kwargs).bfloat16().float()


def without_its_bias(node):
    node.args = node.args[:2]


def layer_norm_over_all_tokens(x, shape, weight=None, bias=None, eps=1e-5):
    normalised = F.layer_norm(x, x.shape[-2:], eps=eps)
    return normalised if weight is None else normalised * weight + bias


def with_stale_constants(graph, example_inputs):
    """A compiler that takes each small input for a constant, as a badly captured graph does."""
    first = []

    def run(*inputs):
        if not first:
            first.extend(inputs)
        pairs = zip(first, inputs, strict=True)
        return graph.forward(*(old if torch.is_tensor(old) and old.numel() == 1 else new for old, new in pairs))

    return run


# Between modules


def angles_off_by_one(own, x, frequencies, *args, **kwargs):
    return own(x, [table.roll(1, 0) for table in frequencies], *args, **kwargs)


def sines_for_cosines(own, timesteps, width, flip_sin_to_cos=False, **options):
    return own(timesteps, width, flip_sin_to_cos=not flip_sin_to_cos, **options)


def residual_dropped(modules):
    output = modules["model"].encoder.layer[4].output
    output.forward = lambda hidden, residual: output.LayerNorm(output.dropout(output.dense(hidden)))


def conditioning_scaled(modules):
    block = modules["transformer"].single_transformer_blocks[0]
    forward = block.forward
    block.forward = lambda *args, temb, **kwargs: forward(*args, temb=temb * 0.9, **kwargs)


def context_truncated(modules):
    block = modules["transformer"].blocks[1]
    forward = block.forward

    def cut_short(hidden, context, *rest):
        return forward(hidden, F.pad(context[:, :4], (0, 0, 0, context.shape[1] - 4)), *rest)

    block.forward = cut_short


def frames_reversed(own, processor, video, *args, **kwargs):
    return own(processor, video.flip(2), *args, **kwargs)


# Transfers


def transfers(spoil):
    """`spoil` gets the source and the copy of each float transfer to the host, and may change the copy."""

    @contextmanager
    def plant(model):
        from omni_sim import backend

        def to_copy(source, *, non_blocking=False, **options):
            target = backend._to_copy(source, **options)
            if target.is_cpu and not source.is_cpu and source.is_floating_point() and source.numel():
                spoil(source, target)
            return target

        library = torch.library.Library("aten", "IMPL")
        library.impl(aten._to_copy.default, to_copy, "PrivateUse1", allow_override=True)
        try:
            yield model, {}
        finally:
            library._destroy()

    return plant


def through_float16(source, target):
    target.copy_(target.half())


def tail_of_pictures_lost(source, target):
    if target.dim() == 4 and 3 in target.shape[1::2]:
        target[:, -1] = 0


def strides_ignored(source, target):
    if source.dim() > 2 and not source.is_contiguous() and target.stride() == source.stride():
        target.copy_(target.as_strided(target.shape, target.contiguous().stride()).clone())


def one_value_spoilt(source, target):
    if target.shape[-1:] == (384,) and target.numel() == 384 and target.dim() == 2:
        target[0, 100] *= -4


# Unstable kernels


def one_pass_layer_norm(x, shape, weight, bias, eps):
    """The sums are in bfloat16."""
    narrow = x.bfloat16()
    mean = narrow.mean(-1, keepdim=True)
    inverse = ((narrow.square().mean(-1, keepdim=True) - mean.square()).float() + eps).rsqrt()
    result = (x - mean) * inverse
    return (result if weight is None else result * weight + bias), mean.float(), inverse


def softmax_without_its_maximum(query, key, value, mask=None, dropout=0.0, causal=False, scale=None, enable_gqa=False):
    """The exponentials are kept in float16."""
    scores = query @ key.mT * (scale or query.shape[-1] ** -0.5)
    if mask is not None:
        scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
    weights = scores.exp().half().float()
    return weights / weights.sum(-1, keepdim=True) @ value


def gelu_by_cancellation(x, approximate="none"):
    return (x * ((torch.erf(x * 0.5**0.5) + 4097) - 4096)) / 2


def sine_with_rough_reduction(x):
    return torch.sin(x - (x / 6.2832).round() * 6.2832)


def convolution_by_cancellation(x, weight, bias, *options):
    """A convolution by a transform that adds a large term and takes it off again."""
    offset = 64 * x.abs().max()
    convolve = aten.convolution.default
    return convolve(x + offset, weight, bias, *options) - convolve(torch.full_like(x, offset), weight, None, *options)


def running_mean(x, dims, keepdim=False, **options):
    if list(dims) != [-1] or x.shape[-1] < 16:
        return aten.mean.dim(x, dims, keepdim, **options)
    total = torch.zeros_like(x[..., :1], dtype=torch.bfloat16)
    for column in x.split(1, -1):
        total = (total + column).bfloat16()
    mean = total.to(x.dtype) / x.shape[-1]
    return mean if keepdim else mean[..., 0]


FLUX_BLOCK = "transformer.transformer_blocks.0"
BERT_LAYER = "model.encoder.layer.2"
TRIALS = [
    Trial(
        "a compiler fuses through bfloat16",
        "minilm",
        compiled(BERT_LAYER, "wrapper", miscompiling(named("gelu"), rounding_its_result)),
        **CPU,
        kind="kernel",
        where=BERT_LAYER,
    ),
    Trial(
        "a compiler drops a bias",
        "minilm",
        compiled(f"{BERT_LAYER}.output", "in place", miscompiling(named("linear"), without_its_bias)),
        "cpu/bfloat16",
        kind="kernel",
        where=f"{BERT_LAYER}.output",
    ),
    Trial(
        "a compiler turns a sum into a difference",
        "flux",
        compiled(f"{FLUX_BLOCK}.norm1", "forward", miscompiling(named("add"), swapped_for(operator.sub))),
        **CPU,
        kind="kernel",
        where=f"{FLUX_BLOCK}.norm1",
    ),
    Trial(
        "a compiler normalises over the wrong axes",
        "flux",
        compiled(FLUX_BLOCK, "in place", miscompiling(named("layer_norm"), swapped_for(layer_norm_over_all_tokens))),
        **CPU,
        kind="kernel",
        where=FLUX_BLOCK,
    ),
    Trial(
        "a compiler freezes the timestep",
        "flux",
        compiled("transformer.time_text_embed", "wrapper", with_stale_constants),
        **CPU,
        kind="kernel",
        where="transformer.time_text_embed",
    ),
    Trial(
        "a compiler takes another activation in the VAE",
        "flux",
        compiled("vae.decoder", "forward", miscompiling(named("silu"), swapped_for(F.hardswish))),
        **CPU,
        kind="kernel",
        where="vae.decoder",
    ),
    Trial(
        "a compiler is wrong in the second transformer",
        "wan",
        compiled(
            "transformer_2.blocks.1.ffn", "wrapper", miscompiling(named("gelu"), swapped_for(lambda x, **_: x.relu()))
        ),
        **CPU,
        kind="kernel",
        where="transformer_2.blocks.1.ffn",
    ),
    Trial(
        "rotary angles off by one token",
        "flux",
        patched(transformer_flux, "apply_rotary_emb", angles_off_by_one),
        kind="kernel",
        module=f"{FLUX_BLOCK}.attn",
    ),
    Trial(
        "sines for cosines in the timestep",
        "wan",
        patched(embeddings, "get_timestep_embedding", sines_for_cosines),
        **BF16,
        kind="kernel",
        module="transformer.condition_embedder.timesteps_proj",
    ),
    Trial(
        "a residual dropped",
        "minilm",
        on_modules(residual_dropped),
        **BF16,
        kind="kernel",
        module="model.encoder.layer.4.output",
    ),
    Trial(
        "a block scales its conditioning",
        "flux",
        on_modules(conditioning_scaled),
        kind="kernel",
        module="transformer.single_transformer_blocks.0",
    ),
    Trial(
        "a block cuts its context short",
        "wan",
        on_modules(context_truncated),
        kind="kernel",
        module="transformer.blocks.1",
    ),
    Trial(
        "red and blue swapped after the VAE",
        "flux",
        patched(VaeImageProcessor, "numpy_to_pil", lambda own, *args: own(args[-1][..., ::-1].copy())),
        **BF16,
        kind="setup",
        where="after that module",
    ),
    Trial(
        "frames reversed after the VAE",
        "wan",
        patched(VideoProcessor, "postprocess_video", frames_reversed),
        kind="setup",
        where="after that module",
    ),
    Trial(
        "copies to the host go through float16", "minilm", transfers(through_float16), kind="kernel", where="transfer"
    ),
    Trial(
        "the end of a picture is not copied", "flux", transfers(tail_of_pictures_lost), kind="kernel", where="transfer"
    ),
    Trial("copies to the host ignore strides", "wan", transfers(strides_ignored), kind="kernel", where="transfer"),
    Trial(
        "one value of a vector is spoilt",
        "minilm",
        transfers(one_value_spoilt),
        **BF16,
        kind="kernel",
        where="transfer",
    ),
    Trial(
        "a layer norm sums in bfloat16",
        "minilm",
        sim_kernel(aten.native_layer_norm.default, one_pass_layer_norm),
        kind="kernel",
        op="layer_norm",
    ),
    Trial(
        "a softmax without its maximum",
        "minilm",
        sim_kernel(aten.scaled_dot_product_attention.default, softmax_without_its_maximum),
        kind="kernel",
        op=ATTENTION,
    ),
    Trial(
        "a GELU that cancels", "minilm", sim_kernel(aten.gelu.default, gelu_by_cancellation), kind="kernel", op="gelu"
    ),
    Trial(
        "a sine with a rough period",
        "flux",
        sim_kernel(aten.sin.default, sine_with_rough_reduction),
        kind="kernel",
        op="sin",
    ),
    Trial(
        "a convolution that cancels",
        "flux",
        sim_kernel(aten.convolution.default, convolution_by_cancellation),
        **BF16,
        kind="kernel",
        op="conv2d",
    ),
    Trial(
        "a mean with a running sum in bfloat16",
        "wan",
        sim_kernel(aten.mean.dim, running_mean),
        kind="kernel",
        op="mean",
    ),
]
