"""The verdicts and causes for the built-in kinds of request."""

from collections import Counter

import pytest
import torch
from PIL import Image

from omni_core import ModelTransform, Probe
from omni_parity.capture.stored.recording import load, save
from omni_parity.capture.stored.tensor_store import ESSENTIAL
from omni_parity.capture.stored.trace import Trace
from omni_parity.compare.measures.replies import add_first_other_token
from omni_parity.report.schema import OutputComparison
from omni_parity.report.text import as_text
from omni_parity.target import Target
from parity.comparing import BUDGET, check, kinds_and_ops, record, shared_recording
from support.pictures import CIFAR, noise_picture
from support.texts import MINILM, SMOL, user

PICTURE = {"prompt": "a cat", "seed": 1, "num_inference_steps": 2}
TEXT = {"input": "a cat"}


@pytest.mark.parametrize(
    ("model", "asked"),
    [
        (CIFAR, {"seed": 0, "num_inference_steps": 3}),
        pytest.param(SMOL, {"messages": user("Hi"), "seed": 0, "max_tokens": 3}, marks=pytest.mark.slow),
        (MINILM, {"input": "The river runs under the old bridge."}),
    ],
    ids=["ddpm", "smollm2", "minilm"],
)
def test_bfloat16_is_rounding_and_a_target_is_identical_to_itself(model, asked):
    with Target(model, platform="cpu") as target:
        recording = target.record([(asked, {})], BUDGET)
        assert target.check(recording).verdict == "identical"
    report = check(recording, dtype="bfloat16")
    assert report.verdict == "rounding", as_text(report)
    assert report.cases[0].checked.module_outputs > 100


def test_several_causes_at_once_are_all_found_in_an_edit(tiny, altered):
    request = PICTURE | {"image": noise_picture(0), "mask": Image.new("L", (16, 16), 200), "generator_device": "device"}
    other_model = altered("sd", "vae/config.json", act_fn="relu")
    report = check(record(tiny["sd"], request), other_model, platform="sim", sim_faults="tf32,layer_norm_eps")
    expected = [("setup", None), ("noise", None), ("kernel", "layer_norm"), ("precision", "linear")]
    assert kinds_and_ops(report) == expected
    assert "config.vae.act_fn is relu, not silu" in report.causes[0].evidence
    assert report.causes[1].gap_closed > 0


@pytest.mark.parametrize("kernel", ["linear", "cached_attention"])
def test_the_tuned_kernels_are_checked_as_deployed(kernel, llama, monkeypatch):
    from omni_cpu.kernels import attention, native

    with Target(str(llama), platform="cpu") as target:
        recording = target.record([({"prompt": "abc", "max_tokens": 3, "seed": 0}, {})], BUDGET)
        owner, name = (native.NativeLinear, "run") if kernel == "linear" else (attention._Kernel, "__call__")
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *arguments: original(*arguments) * 1.001)
        report = target.check(recording)
    assert kinds_and_ops(report) == [("kernel", kernel)]
    assert len(report.cases[0].output.positions) == 3


def test_a_real_overflow_is_placed_where_it_begins(bert):
    class Amplify(Probe):
        def attach(self, modules):
            modules["model"].encoder.layer[1].output.dense.weight.mul_(3e4)

    report = check(record(bert, TEXT, probes=[Amplify()]), probes=[Amplify()], dtype="float16")
    [cause] = report.causes
    assert (cause.kind, cause.module) == ("precision", "model.encoder.layer.1.output.dense")
    assert "the candidate failed" in report.cases[0].notes[0]


class Tie(Probe):
    """Puts tokens 5 and 6 ahead of all others after four tokens, and one of them a hair ahead of the other."""

    def __init__(self, winner):
        self.winner = winner
        self.lengths = Counter()

    def on_step_input(self, ticket, inputs):
        self.lengths[ticket] += len(inputs["input_ids"])
        return inputs

    def on_step_output(self, ticket, logits):
        if self.lengths[ticket] != 4:
            return logits
        tied = logits.clone()
        tied[[5, 6]] = logits.max() + 1
        tied[self.winner] = torch.nextafter(tied[self.winner], torch.tensor(torch.inf))
        return tied


def test_a_flipped_token_is_called_a_near_tie(llama):
    request = {"prompt": [7, 8, 9], "temperature": 0, "max_tokens": 3, "ignore_eos": True}
    report = check(record(llama, request, probes=[Tie(5)]), probes=[Tie(6)])
    output = report.cases[0].output
    assert report.verdict == "rounding", as_text(report)
    assert (output.first_other_token, output.near_tie) == (2, True)


@pytest.mark.parametrize(("lead", "other_lead", "is_near"), [(0.1, 0.2, True), (0.1, 4, False), (4, 0.1, False)])
def test_a_wide_tolerance_does_not_make_a_tie_near(lead, other_lead, is_near):
    def trace_of(logits):
        trace = Trace(request={"temperature": 0, "top_k": 50})
        trace.steps = [trace.keep(torch.tensor(logits), ESSENTIAL)]
        trace.output = trace.keep(torch.tensor(logits).argmax()[None], ESSENTIAL)
        return trace

    output = OutputComparison()
    free = trace_of([20, 20.0 + other_lead, 0])
    add_first_other_token(output, trace_of([20.0 + lead, 20, 0]), free, free, [1])
    assert output.near_tie is is_near


def test_a_fault_that_hooks_cure_is_inconclusive(bert):
    class WrongUnlessHooked(Probe):
        def attach(self, modules):
            layer = modules["model"].encoder.layer[0].output
            layer.register_forward_hook(lambda _, args, output: output if layer._forward_pre_hooks else output.flip(-1))

    report = check(shared_recording(bert, TEXT), probes=[WrongUnlessHooked()])
    assert report.verdict == "inconclusive"
    assert "the hooks may hide the fault" in report.cases[0].notes[0]


def test_a_small_budget_is_kept_and_owned_up_to(tiny):
    request = PICTURE | {"num_inference_steps": 8, "width": 32, "height": 32}
    report = check(record(tiny["flux"], request, budget=60_000), platform="sim")
    assert report.verdict == "rounding"
    assert any("not recorded whole" in line for line in report.not_checked)


class Int8Linear(torch.nn.Module):
    def __init__(self, linear):
        super().__init__()
        self.scale = float(linear.weight.abs().max()) / 127
        self.register_buffer("codes", (linear.weight / self.scale).round().to(torch.int8))
        self.bias = linear.bias

    def forward(self, x):
        return torch.nn.functional.linear(x, self.codes.to(x.dtype) * self.scale, self.bias)


class Int8(ModelTransform):
    name = "int8"

    def apply(self, component, module):
        for parent in list(module.modules()):
            for name, child in parent.named_children():
                if isinstance(child, torch.nn.Linear):
                    setattr(parent, name, Int8Linear(child))

    def describe(self):
        return "8-bit weights"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_lossy_transform_on_one_side_is_named_and_judged_by_its_budget(bert, dtype):
    report = check(shared_recording(bert, TEXT), transforms=[Int8()], dtype=dtype)
    assert report.verdict == "rounding"
    assert report.cases[0].lossy.transforms == ["int8"]
    assert report.cases[0].setup[0].candidate == "8-bit weights (lossy)"


def test_a_transform_on_both_sides_is_no_difference(bert, tmp_path):
    save(record(bert, TEXT, transforms=[Int8()]), tmp_path / "recording", BUDGET)
    report = check(load(tmp_path / "recording"), transforms=[Int8()])
    assert report.verdict == "identical"
    assert report.cases[0].setup == []


def test_noise_from_outside_the_requests_stream_is_a_cause(tiny):
    class AddNoise(Probe):
        def __init__(self, seed):
            self.seed = seed

        def attach(self, modules):
            modules["vae"].decoder.register_forward_hook(self.add_noise)

        def add_noise(self, module, args, output):
            return output + torch.randn(output.shape, generator=torch.Generator().manual_seed(self.seed))

    report = check(record(tiny["sd"], PICTURE, probes=[AddNoise(0)]), probes=[AddNoise(1)])
    assert kinds_and_ops(report) == [("noise", None)]
    assert "came from a generator that the model's library made" in report.causes[0].evidence


@pytest.mark.parametrize(
    ("fault", "op", "fields"), [("short_topk", "topk", {"top_k": 20}), ("cumsum_in_tiles", "cumsum", {"top_p": 0.6})]
)
def test_a_faulty_op_of_the_sampler_is_named_and_proved(fault, op, fields, llama):
    recording = shared_recording(llama, {"prompt": "Hello", "temperature": 3, "seed": 0, "max_tokens": 12, **fields})
    assert check(recording, platform="sim").verdict in ("identical", "rounding")
    report = check(recording, platform="sim", sim_faults=fault)
    assert kinds_and_ops(report) == [("kernel", op)]
    assert report.causes[0].gap_closed > 0.99
