"""A fault is named where it arises, and what is harmless is not named."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import omni_parity
from omni_core import DeviceOutOfMemoryError, Probe
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.op_call import OpCall
from omni_parity.report.text import as_text
from omni_parity.target import Target
from parity.comparing import check, kinds_and_ops, record, shared_recording

PICTURE = {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}
VIDEO = PICTURE | {"width": 16, "height": 16, "num_frames": 5}
TEXT = {"input": "a cat"}


class Edit(Probe):
    def __init__(self, edit):
        self.edit = edit

    def attach(self, modules):
        self.edit(modules)


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(16, 48)
        self.out = nn.Linear(16, 16)
        self.prepare_mask = lambda mask: mask

    def forward(self, x, mask):
        query, key, value = self.qkv(x).chunk(3, -1)
        return self.out(F.scaled_dot_product_attention(query, key, value, self.prepare_mask(mask)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(16)
        self.attention = Attention()
        self.make_bias = lambda: -torch.arange(6.0).expand(6, 6)

    def forward(self, x):
        return x + self.attention(self.norm(x), self.make_bias())


@pytest.mark.parametrize(
    ("spoil", "module", "evidence"),
    [
        (
            lambda layer: setattr(layer.attention, "prepare_mask", torch.Tensor.bool),
            "model.attention",
            "between model.attention.qkv and model.attention.out",
        ),
        (
            lambda layer: setattr(layer, "make_bias", lambda: torch.arange(6.0).expand(6, 6)),
            "model",
            "the argument 1 of model.attention is already off",
        ),
    ],
    ids=["a mask cast to bool", "a wrong bias from the caller"],
)
def test_a_module_whose_input_is_off_is_not_blamed(spoil, module, evidence, tmp_path):
    torch.manual_seed(0)
    layer = Layer()
    x = torch.randn(1, 6, 16)
    with omni_parity.record(tmp_path / "r", layer):
        layer(x)
    spoil(layer)
    with omni_parity.check(tmp_path / "r", layer) as report:
        layer(x)
    [cause] = report["causes"]
    assert cause["module"] == module
    assert evidence in cause["evidence"]


def test_a_fault_after_the_last_module_is_not_acquitted(tiny, monkeypatch):
    from diffusers.image_processor import VaeImageProcessor

    recording = shared_recording(tiny["sd"], PICTURE)
    monkeypatch.setattr(VaeImageProcessor, "denormalize", staticmethod(lambda x: (x * 0.47 + 0.5).clamp(0, 1)))
    [cause] = check(recording).causes
    assert "the code after that module differs" in cause.evidence
    assert "vae.decoder" in cause.evidence


def one_pass_group_norm(x, groups, weight=None, bias=None, eps=1e-5):
    rows = x.reshape(len(x), groups, -1)
    mean = rows.mean(-1, keepdim=True)
    variance = (rows.square().mean(-1, keepdim=True) - mean.square()).clamp_min(0)
    normalised = ((rows - mean) / (variance + eps).sqrt()).reshape(x.shape)
    shape = (-1, *[1] * (x.dim() - 2))
    return normalised * weight.view(shape) + bias.view(shape)


def test_an_unstable_kernel_is_not_excused_by_the_hosts_own(tiny, monkeypatch):
    offset = Edit(lambda modules: modules["vae"].decoder.up_blocks[-1].resnets[-1].conv2.bias.add_(1500))
    recording = record(tiny["sd"], PICTURE, probes=[offset])
    monkeypatch.setattr(F, "group_norm", one_pass_group_norm)
    report = check(recording, probes=[offset])
    assert len(report.causes) == 1, as_text(report)
    [cause] = report.causes
    assert (cause.op, cause.module) == ("group_norm", "vae.decoder.conv_norm_out")
    assert cause.gap_closed > 0.9


def test_unfused_attention_on_large_scores_is_right_whatever_the_hosts_kernel():
    def scaled_dot_product_attention(query, key, value):
        return (query @ key.mT * 0.125).softmax(-1) @ value

    scaled_dot_product_attention.reference = F.scaled_dot_product_attention
    torch.manual_seed(0)
    shared = torch.randn(64) * 2  # real queries and keys have a large part in common
    inputs = [(torch.randn(1, 4, 32, 64) + shared).bfloat16() for _ in range(2)] + [
        torch.randn(1, 4, 32, 64).bfloat16()
    ]
    auditor = Auditor()
    result = auditor.run_and_check(OpCall(scaled_dot_product_attention, tuple(inputs), {}), Place(None, 0))
    exact = F.scaled_dot_product_attention(*(tensor.float() for tensor in inputs))
    host_error = (F.scaled_dot_product_attention(*inputs) - exact).norm()
    assert (result - exact).norm() > 3 * host_error
    assert (auditor.num_checked, auditor.findings) == (1, {})


def overflow_inside_gelu(modules):
    layer = modules["text_encoder"].encoder.block[0].layer[1].DenseReluDense
    layer.wi_0.weight.mul_(30)
    layer.wo.weight.div_(30)


def and_a_real_overflow(modules):
    overflow_inside_gelu(modules)
    modules["transformer"].blocks[0].ffn.net[2].weight.mul_(2e5)
    modules["transformer"].blocks[0].ffn.net[0].proj.weight.mul_(30)


def test_an_overflow_that_changes_nothing_is_no_cause(tiny):
    harmless = [Edit(overflow_inside_gelu)]
    report = check(record(tiny["wan"], VIDEO, probes=harmless), probes=harmless, dtype="float16")
    assert report.verdict == "rounding", as_text(report)

    both = [Edit(and_a_real_overflow)]
    report = check(record(tiny["wan"], VIDEO, probes=both), probes=both, dtype="float16")
    causes = [(cause.kind, cause.module) for cause in report.causes]
    assert causes == [("precision", "transformer.blocks.0.ffn.net.2")], as_text(report)


class RunsOutOfMemory(Probe):
    """Makes one call of a module fail, in or after the second step."""

    def __init__(self, find_module):
        self.find_module = find_module
        self.num_calls = 0
        self.num_failures = 0

    def attach(self, modules):
        self.find_module(modules).register_forward_pre_hook(self.fail_once)

    def on_step_input(self, ticket, inputs):
        self.num_calls += 1
        return inputs

    def fail_once(self, module, args):
        if self.num_calls == 2 and not self.num_failures:
            self.num_failures += 1
            raise DeviceOutOfMemoryError("the device is full")


@pytest.mark.parametrize("component", ["unet", "vae"])
def test_a_restart_after_running_out_of_memory_leaves_no_trace(component, tiny):
    probe = RunsOutOfMemory(
        lambda modules: modules["unet"].mid_block if component == "unet" else modules["vae"].decoder
    )
    [restarted] = record(tiny["sd"], PICTURE, probes=[probe], platform="sim").cases
    [plain] = record(tiny["sd"], PICTURE, platform="sim").cases
    assert probe.num_failures == 1
    assert (restarted.passes, restarted.steps, restarted.draws) == (plain.passes, plain.steps, plain.draws)


def test_an_output_that_watching_changes_is_not_passed(bert):
    class CuredByCopies(Probe):
        """Spoils the embedding unless something has read the step's output, as a lazy backend may."""

        def on_step_output(self, ticket, vector):
            return vector if target.watcher._run else vector.flip(0)

    with Target(str(bert), platform="cpu", probes=[CuredByCopies()]) as target:
        report = target.check(shared_recording(bert, TEXT))
    assert (report.verdict, kinds_and_ops(report)) == ("inconclusive", [])
    assert "watching the steps changes the output" in report.cases[0].notes[0]
    assert report.cases[0].output.cosine < 0.9


def test_a_scripts_fault_that_hooks_cure_is_not_passed(tmp_path):
    class FastPath(nn.Linear):
        is_broken = False

        def forward(self, x):
            return super().forward(x) * (1.1 if self.is_broken and not self._forward_hooks else 1)

    model = nn.Sequential(FastPath(8, 8))
    with omni_parity.record(tmp_path / "r", model):
        model(torch.ones(8))
    model[0].is_broken = True
    with omni_parity.check(tmp_path / "r", model) as report:
        model(torch.ones(8))
    assert report["verdict"] == "inconclusive"
    assert "watching changes that output" in str(report)
