"""Large ops are checked on samples, so the host's work does not grow with them."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from omni_parity.ops import sketch
from omni_parity.ops.checks import allowance
from omni_parity.ops.checks.auditor import Auditor
from omni_parity.ops.checks.findings import Place
from omni_parity.ops.checks.sample_rules import sample_of
from omni_parity.ops.checks.sampling import Picker, take
from omni_parity.ops.op_call import OpCall
from omni_parity.target import Target
from omni_sim import backend
from parity.comparing import check, record, shared_recording
from support.texts import MINILM

attention = F.scaled_dot_product_attention


def random(*shape):
    return torch.randn(shape, dtype=torch.float64)


def call(op, *args, **kwargs):
    return OpCall(op, args, kwargs)


CALLS = {
    "linear": lambda: call(F.linear, random(3, 200, 16), random(500, 16), random(500)),
    "matmul": lambda: call(torch.matmul, random(5, 1, 200, 8), random(7, 8, 300)),
    "baddbmm": lambda: call(torch.baddbmm, random(1, 300), random(9, 200, 8), random(9, 8, 300), alpha=0.5),
    "conv1d": lambda: call(F.conv1d, random(2, 4, 5000), random(8, 4, 5), None, 2, 3),
    "conv2d": lambda: call(F.conv2d, random(2, 3, 61, 67), random(200, 3, 3, 3), random(200), (1, 2), (1, 2), (2, 1)),
    "conv2d, grouped": lambda: call(F.conv2d, random(1, 8, 99, 99), random(8, 2, 3, 3), padding=1, groups=4),
    "conv3d": lambda: call(F.conv3d, random(1, 2, 9, 40, 40), random(16, 2, 3, 3, 3), None, 1, (0, 1, 1)),
    "attention": lambda: call(attention, random(3, 20, 90, 16), random(3, 20, 70, 16), random(3, 20, 70, 16)),
    "attention, causal": lambda: call(attention, *(random(1, 2, 900, 16) for _ in range(3)), is_causal=True, scale=0.1),
    "attention, masked": lambda: call(attention, *(random(9, 8, 99, 16) for _ in range(3)), random(9, 1, 1, 99) > -1),
    "attention, grouped": lambda: call(
        attention, random(1, 64, 50, 16), random(1, 8, 50, 16), random(1, 8, 50, 16), random(50, 50), enable_gqa=True
    ),
    "layer_norm": lambda: call(F.layer_norm, random(4, 900, 64), (64,), weight=random(64), bias=None, eps=0.1),
    "group_norm": lambda: call(F.group_norm, random(3, 64, 30, 30), 16, weight=random(64), bias=random(64), eps=0.1),
    "softmax": lambda: call(F.softmax, random(50, 40, 60), dim=1),
    "mean": lambda: call(torch.Tensor.mean, random(50, 90, 60), -1, keepdim=True),
    "add": lambda: call(torch.Tensor.add, random(300, 1, 7), random(200, 7)),
    "to": lambda: call(torch.Tensor.to, random(300, 200), torch.zeros(5, 5)),
    "cat": lambda: call(torch.cat, [random(90, 5, 90), random(90, 9, 90)], dim=1),
    "pad": lambda: call(F.pad, random(9, 90, 9, 30), (1, 2, 0, 1), mode="constant", value=3),
    "interpolate": lambda: call(F.interpolate, random(9, 90, 9, 30), scale_factor=2, mode="nearest"),
    "embedding": lambda: call(F.embedding, torch.randint(50, (40, 40)), random(50, 64), padding_idx=3),
    "index_copy": lambda: call(torch.Tensor.index_copy, random(900, 9, 30), 0, torch.tensor([7, 2]), random(2, 9, 30)),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_sample_gives_exactly_its_part_of_the_output(name):
    whole = CALLS[name]()
    output = whole.run()
    focus = tuple(size // 3 for size in output.shape)
    for picker in (Picker(turn=0), Picker(turn=5), Picker(turn=1, focus=focus)):
        sample = sample_of(whole, picker)
        part = take(output, sample.picks)
        assert part.numel() < output.numel()
        torch.testing.assert_close(sample.call.run(), part)
        for axis, indices in sample.picks.items():
            assert output.shape[axis] - 1 in indices
            assert not picker.focus or focus[axis] in indices


def test_a_video_models_attention_is_checked_with_little_work_on_the_host():
    """The shapes are those of Wan at 720p: 40 heads of 128, and 75,600 tokens. The device is a stand-in."""
    shape = (1, 40, 75_600, 128)
    query = key = torch.zeros(()).expand(shape)
    value = torch.ones(()).expand(shape)

    def scaled_dot_product_attention(query, key, value):
        return torch.tensor([1.0] * 39 + [0.0])[:, None, None].expand(shape)  # the last head is dropped

    scaled_dot_product_attention.reference = attention
    auditor = Auditor(allowance=allowance.HostAllowance(seconds=10))
    whole = call(scaled_dot_product_attention, query, key, value)
    assert sum(tensor.numel() for tensor in sample_of(whole, Picker(0)).call.inputs()) < 4e7
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("omni_parity.ops.checks.auditor._LARGEST_COPY", 2**27)
        auditor.run_and_check(whole, Place("attention", 1))
    assert list(auditor.findings) == ["scaled_dot_product_attention"]
    assert auditor.uncorrected_ops == {"scaled_dot_product_attention"}


def test_an_op_that_is_too_slow_on_the_host_is_named_without_proof(bert, monkeypatch):
    monkeypatch.setattr(Target, "host_seconds", 0)
    report = check(shared_recording(bert, {"input": "a cat"}), platform="sim", sim_faults="layer_norm_eps")
    [cause] = report.causes
    assert (cause.op, cause.gap_closed) == ("layer_norm", None)
    assert "the host would take too long" in cause.evidence


def test_a_fault_outside_the_samples_is_found_by_a_closer_look(monkeypatch):
    def stale_value(x, weight, bias=None):
        result = F.linear(x, weight, bias)
        if weight.shape == (1536, 384) and x.shape[-2] > 100:
            result[..., 57, 701] += 5
        return result

    recording = record(MINILM, {"input": "The river runs under the old bridge. " * 16})
    monkeypatch.setitem(backend.kernels, torch.ops.aten.linear.default, stale_value)
    [cause] = check(recording, platform="sim").causes
    assert (cause.op, cause.module) == ("linear", "model.encoder.layer.0.intermediate.dense")
    assert cause.gap_closed > 0.99


def test_one_overflowing_element_of_a_large_output_is_found():
    x = torch.ones(700, 700, dtype=torch.float16)
    x[333, 222] = 300
    auditor = Auditor()
    auditor.run_and_check(call(torch.Tensor.mul, x, x), Place("layer", 1))
    assert auditor.hazards.overflow_behind("layer", 1).fault.evidence == "an overflow: 9e+04 does not fit in float16"


def test_a_sketch_in_pieces_equals_the_sketch_of_the_whole(monkeypatch):
    tensor = nn.init.normal_(torch.empty(1, 5, 211, 97)).mT
    whole = sketch.sketch([tensor])
    monkeypatch.setattr(sketch, "_PIECE_ELEMENTS", 5000)
    assert sketch.sketch_distance(whole, sketch.sketch([tensor])) < 1e-6
