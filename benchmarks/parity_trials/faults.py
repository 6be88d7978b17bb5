"""The faults with which the thresholds were set."""

import traceback

import torch
from diffusers import DDPMScheduler
from torch.nn import functional as F
from transformers.models.llama import modeling_llama

from parity_trials import Trial, edited, on_modules, other_noise, patched, sim_fault, unchanged

BF16 = {"candidate": "sim/bfloat16"}
ATTENTION = "scaled_dot_product_attention"


def split_late(count, values, source):
    return torch.cat([values.flatten()[:3000], -values.flatten()[3000:]]).view_as(values)


def draw_once_more(own, scheduler, output, timestep, sample, generator=None, **options):
    if timestep == scheduler.timesteps[2]:
        torch.randn(5, generator=generator)
    return own(scheduler, output, timestep, sample, generator=generator, **options)


def swap_two(weights):
    first, second = (f"encoder.layer.3.attention.self.{name}.weight" for name in ("query", "key"))
    weights[first], weights[second] = weights[second], weights[first]


def dropout_left_on(modules):
    modules["transformer"].x_embedder.register_forward_hook(lambda _, args, output: F.dropout(output, 0.1))


def pairs_for_halves(own, x):
    return torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2)


def at_one_timestep(own, x, *args, **kwargs):
    frames = (frame for frame, _ in traceback.walk_stack(None))
    timestep = next((frame.f_locals["timestep"] for frame in frames if "timestep" in frame.f_locals), None)
    return own(x, *args, **kwargs) * (1.01 if timestep == 600 else 1)


def other_system_message(config):
    config["chat_template"] = config["chat_template"].replace("helpful", "terse")


TRIALS = [
    Trial("another stream", "ddpm", unchanged, request={"generator_device": "device"}, kind="noise", step=0),
    Trial(
        "a stream that splits late", "ddpm", other_noise(split_late), "cpu/bfloat16", kind="noise", where="value 3000"
    ),
    Trial(
        "an extra draw at step 3",
        "ddpm",
        patched(DDPMScheduler, "step", draw_once_more),
        "cpu/float32",
        kind="noise",
        step=3,
    ),
    Trial("a draw from the global generator", "flux", on_modules(dropout_left_on), kind="noise", where="x_embedder"),
    Trial(
        "another RoPE base",
        "smol",
        edited("config.json", lambda c: c.update(rope_theta=1e4)),
        "cpu/float32",
        kind="setup",
        where="rope_theta",
    ),
    Trial(
        "another scheduler shift",
        "wan",
        edited("scheduler/scheduler_config.json", lambda c: c.update(flow_shift=5)),
        kind="setup",
        where="flow_shift",
    ),
    Trial(
        "another chat template",
        "smol",
        edited("tokenizer_config.json", other_system_message),
        "cpu/bfloat16",
        kind="setup",
        where="template",
    ),
    Trial(
        "two weights swapped",
        "minilm",
        edited("model.safetensors", swap_two),
        **BF16,
        kind="setup",
        where="layer.3.attention.self",
    ),
    Trial("TF32", "minilm", sim_fault("tf32"), kind="precision", op="linear", where="layer.0.attention.self.query"),
    Trial("positions through bfloat16", "flux", sim_fault("bf16_positions"), kind="precision", op="cos", step=1),
    Trial("overflow", "minilm", sim_fault("overflow"), kind="precision", op="linear"),
    Trial("saturation", "ddpm", sim_fault("saturation"), **BF16, kind="precision", op="conv2d"),
    Trial("mask inverted", "smol", sim_fault("mask_inverted"), kind="kernel", op=ATTENTION, where="layers.0.self_attn"),
    Trial(
        "mask ignored",
        "smol",
        sim_fault("mask_ignored"),
        **BF16,
        kind="kernel",
        op=ATTENTION,
        where="layers.0.self_attn",
    ),
    Trial("scale omitted", "flux", sim_fault("scale_omitted"), **BF16, kind="kernel", op=ATTENTION),
    Trial("another eps", "wan", sim_fault("layer_norm_eps"), kind="kernel", op="layer_norm", where="blocks.0.norm1"),
    Trial(
        "RoPE pairs for halves",
        "smol",
        patched(modeling_llama, "rotate_half", pairs_for_halves),
        "cpu/float32",
        kind="kernel",
        where="layers.0.self_attn",
    ),
    Trial("strides ignored", "ddpm", sim_fault("strides_ignored"), kind="kernel", op="linear", where="attentions.0"),
    Trial("last tile skipped", "wan", sim_fault("last_tile"), **BF16, kind="kernel", op="conv2d", where="vae.decoder"),
    Trial("bfloat16 accumulator", "minilm", sim_fault("bf16_accumulator"), **BF16, kind="kernel", op="linear"),
    Trial("truncation for rounding", "minilm", sim_fault("truncation"), **BF16, kind="kernel", op="linear"),
    Trial("an input overwritten", "flux", sim_fault("input_overwritten"), kind="kernel", op="silu"),
    Trial(
        "wrong at one step, in a patch",
        "ddpm",
        patched(F, "group_norm", at_one_timestep),
        "cpu/float32",
        kind="kernel",
        op="group_norm",
        step=2,
    ),
]
