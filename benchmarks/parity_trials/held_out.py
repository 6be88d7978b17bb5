"""Faults that were written after the thresholds were fixed. Nothing may be tuned on them."""

import torch
from diffusers import FlowMatchEulerDiscreteScheduler
from torch.nn import functional as F

import omni_core as oc
from parity_trials import Trial, aten, edited, on_modules, other_noise, patched, sim_kernel

BF16 = {"candidate": "sim/bfloat16"}
ATTENTION = "scaled_dot_product_attention"
_attention = aten.scaled_dot_product_attention.default


def one_head_dropped(*arguments, **options):
    result = _attention(*arguments, **options).clone()
    result[:, -1] = 0
    return result


def wrong_at_one_head_size(q, k, v, *rest, **options):
    return _attention(q, k.roll(1, -1) if q.shape[-1] == 16 and q.shape[1] == 4 else k, v, *rest, **options)


def stale_buffer(x, weight, bias=None):
    result = F.linear(x, weight, bias)
    if weight.shape == (384, 1536):
        result[..., -1, :8] += 3
    return result


def reflected_padding(x, weight, bias, stride, padding, *rest):
    if x.dim() == 4 and list(padding) == [1, 1]:
        x, padding = F.pad(x, (1, 1, 1, 1), "reflect"), [0, 0]
    return aten.convolution.default(x, weight, bias, stride, padding, *rest)


def through_float16(x, *rest):
    return aten.convolution.default(x, *rest).half().to(x.dtype)


def nudge_a_norm(weights):
    weights["model.layers.20.post_attention_layernorm.weight"] *= 1.05


def timestep_through_bfloat16(modules):
    modules["unet"].time_proj.register_forward_pre_hook(lambda _, args: (args[0] + 137).bfloat16().float() - 137)


def longer_steps(own, scheduler, output, *rest, **options):
    return own(scheduler, output * 1.02, *rest, **options)


def in_the_models_dtype(own, source, shape):
    return torch.randn(shape, generator=source._generator, dtype=torch.float64).float()


TRIALS = [
    Trial(
        "noise drawn in another dtype", "wan", patched(oc.GeneratorNoise, "normal", in_the_models_dtype), kind="noise"
    ),
    Trial(
        "a stream that slips in its fourth draw",
        "ddpm",
        other_noise(lambda count, values, _: values.roll(int(count == 4), -1)),
        "cpu/float32",
        kind="noise",
        where="draw 4",
    ),
    Trial(
        "CLS for mean pooling",
        "minilm",
        edited(
            "1_Pooling/config.json", lambda c: c.update(pooling_mode_cls_token=True, pooling_mode_mean_tokens=False)
        ),
        **BF16,
        kind="setup",
        where="pooling_mode",
    ),
    Trial(
        "one norm's weight off by 5%",
        "smol",
        edited("model.safetensors", nudge_a_norm),
        "cpu/float32",
        kind="setup",
        where="layers.20.post_attention_layernorm",
    ),
    Trial(
        "a scheduler whose code differs",
        "flux",
        patched(FlowMatchEulerDiscreteScheduler, "step", longer_steps),
        kind="setup",
        step=2,
    ),
    Trial(
        "convolutions through float16",
        "ddpm",
        sim_kernel(aten.convolution.default, through_float16),
        kind="precision",
        op="conv2d",
        where="conv_in",
    ),
    Trial(
        "the timestep through bfloat16",
        "ddpm",
        on_modules(timestep_through_bfloat16),
        "cpu/float32",
        kind="precision",
        where="time_proj",
    ),
    Trial(
        "the last head dropped", "wan", sim_kernel(_attention, one_head_dropped), **BF16, kind="kernel", op=ATTENTION
    ),
    Trial(
        "wrong at one head size",
        "flux",
        sim_kernel(_attention, wrong_at_one_head_size),
        kind="kernel",
        op=ATTENTION,
        where="transformer_blocks.0.attn",
    ),
    Trial(
        "a stale buffer in eight values",
        "minilm",
        sim_kernel(aten.linear.default, stale_buffer),
        **BF16,
        kind="kernel",
        op="linear",
        where="layer.0.output.dense",
    ),
    Trial(
        "reflected padding",
        "flux",
        sim_kernel(aten.convolution.default, reflected_padding),
        **BF16,
        kind="kernel",
        op="conv2d",
        where="vae.decoder.conv_in",
    ),
    Trial(
        "tanh GELU, in a patch",
        "minilm",
        patched(F, "gelu", lambda own, x, **_: own(x, approximate="tanh")),
        "cpu/float32",
        kind="kernel",
        op="gelu",
    ),
    Trial(
        "a rough reciprocal root",
        "smol",
        sim_kernel(aten.rsqrt.default, lambda x: x.rsqrt() * 1.002),
        kind="kernel",
        op="rsqrt",
        where="layers.0.input_layernorm",
    ),
]
