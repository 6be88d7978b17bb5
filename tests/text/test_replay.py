"""A decoding step is captured once and replayed, with the bits of the model's own code, or else it says why not."""

import gc
import logging
from types import SimpleNamespace

import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_core import AttentionBackend, ModelTransform, Omni, Probe, SetupError
from omni_cpu.replay import fusion
from omni_sim import backend
from omni_sim.attention import PagedAttention
from omni_transformers.decoding import packed_decoder
from omni_transformers.sampling import distribution
from omni_transformers.tiny import save_language_model
from support.helpers import stepped_down
from support.paged import WINDOWED
from support.texts import Stock

NOT_REPLAYED = stepped_down("decoding graphs")
FIELDS = {"max_tokens": 12, "ignore_eos": True, "logprobs": 3, "seed": 0}
ARCHITECTURES = {
    "llama": {},
    "qwen2": {},  # biases
    "gpt2": {"head_dim": None},  # learnt positions, layer norms, and weights that are stored inputs first
    "gemma2": {**WINDOWED, "attn_logit_softcapping": 1.0},
    "phi3": {},  # fused projections
}


class Change(ModelTransform):
    name = "change"

    def __init__(self, edit):
        self.edit = edit

    def apply(self, component, module):
        self.edit(module)


class RecordLater(Probe):
    """It keeps the first recording from being made at start-up."""

    is_attached = False

    def attach(self, modules):
        self.is_attached = True

    def needs_every_pass(self):
        return not self.is_attached


def count_passes():
    """A list, and a transform that adds to it whenever the model's own code runs."""
    passes = []
    return passes, Change(lambda model: model.register_forward_pre_hook(lambda *_: passes.append(1)))


@pytest.mark.parametrize(("kind", "dtype"), [*((kind, "float32") for kind in ARCHITECTURES), ("llama", "bfloat16")])
def test_a_replay_has_the_bits_of_the_models_own_pass(kind, dtype, load, tmp_path):
    folder = save_language_model(kind, tmp_path, **ARCHITECTURES[kind])
    passes, counter = count_passes()
    omni = load(folder, transforms=[counter], dtype=dtype, max_num_seqs=2)  # too few rows for the prompt
    passes.clear()
    [replayed] = omni.chat("Tell me more.", **FIELDS)
    assert len(passes) == 1  # the prompt's
    eager = load(folder, enforce_eager=True, dtype=dtype)
    assert replayed.logprobs == eager.chat("Tell me more.", **FIELDS)[0].logprobs
    assert replayed.fast_paths["decoding graphs"] == "on"


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_on_an_accelerator_short_prompts_join_the_graph_of_running_replies(kind, tmp_path, monkeypatch):
    folder = save_language_model(kind, tmp_path, **ARCHITECTURES[kind])
    stock = Stock(folder, attn_implementation="eager")
    passes, counter = count_passes()
    texts = ["Hi", "ab" * 25, "Tell me more."]
    with Omni(folder, platform="sim", transforms=[counter], max_num_seqs=32, max_num_batched_tokens=32) as omni:
        passes.clear()
        results = omni.chat(texts, max_tokens=8, temperature=0)
        assert not passes
        monkeypatch.setattr(packed_decoder, "_MAX_REPEATED_KEYS", 1000)
        results += omni.chat("cd" * 25, max_tokens=8, temperature=0)
        assert len(passes) == 1  # for the second of its three chunks, which has both many tokens and many keys
    assert [result.token_ids for result in results] == [stock.tokens(text, 8) for text in [*texts, "cd" * 25]]


@pytest.mark.parametrize("settings", [{"platform": "cpu"}, {"platform": "sim"}])
def test_batches_of_every_size_give_stocks_tokens(settings, llama):
    stock = Stock(llama)
    requests = [{"messages": [{"role": "user", "content": "ab" * count}], "max_tokens": count} for count in range(2, 9)]
    with Omni(llama, **settings) as omni:
        results = omni.chat(requests, temperature=0)
    assert [result.token_ids for result in results] == [stock.tokens("ab" * count, count) for count in range(2, 9)]
    assert results[-1].fast_paths["decoding graphs"] == "on"


def reads_a_value(module, args, output):
    return output * 2 if output.sum() > 0 else output


def reads_a_list(module, args, output):
    return output + output.flatten()[0].tolist() / 10


def selects_by_value(module, args, output):
    return output + output[output > 0].sum() * 0


@pytest.mark.parametrize("hook", [reads_a_value, reads_a_list, selects_by_value])
def test_a_model_that_looks_at_its_values_is_not_replayed(hook, llama, caplog):
    passes = []

    def edit(model):
        # It acts only on single tokens of a lone reply, so the start-up trial of packing does not mind.
        def on_single_tokens(module, args, output):
            passes.append(1)
            return hook(module, args, output) if is_on and output.shape[1] == 1 else output

        model.model.norm.register_forward_hook(on_single_tokens)

    is_on = False
    with Omni(llama, platform="cpu", transforms=[Change(edit)], probes=[RecordLater()]) as omni:
        is_on = True
        passes.clear()
        omni.chat("a", **FIELDS)
    assert "in the middle of a step" in caplog.text
    assert len(passes) > FIELDS["max_tokens"]


def test_a_wrong_replay_is_found_at_start_up(llama, monkeypatch, caplog):
    fusion._works()
    monkeypatch.setitem(fusion._BINARY_OPS, torch.ops.aten.add.Tensor, fusion._Opcode.SUBTRACT)
    with Omni(llama, platform="cpu") as omni:
        assert f"{NOT_REPLAYED}its results are off by" in caplog.text
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == Stock(llama).tokens("Hi", 8)


def test_a_torch_mode_sees_the_models_own_calls(llama):
    class CountLinear(TorchFunctionMode):
        def __torch_function__(self, op, types, args=(), kwargs=None):
            calls.append(op is torch.nn.functional.linear)
            return op(*args, **(kwargs or {}))

    calls = []
    transform = Change(lambda model: None)
    transform.context = CountLinear
    with Omni(llama, platform="cpu", transforms=[transform]) as omni:
        calls.clear()
        omni.chat("a", **FIELDS)
    assert sum(calls) == FIELDS["max_tokens"] * (3 * 7 + 1)


def test_the_log_says_why_a_model_is_not_replayed(tmp_path, caplog):
    folder = save_language_model("bloom", tmp_path)
    with caplog.at_level(logging.INFO, "omni_core"):
        Omni(folder, platform="cpu").close()
    assert f"{NOT_REPLAYED}the model takes the plain path" in caplog.text
    with pytest.raises(SetupError, match="device_graphs cannot be used, as the model takes the plain path"):
        Omni(folder, platform="sim", device_graphs=True)


def test_an_attention_kernel_that_a_graph_cannot_hold(llama, monkeypatch, caplog):
    monkeypatch.setattr(PagedAttention, "plan_graph", AttentionBackend.plan_graph)
    with Omni(llama, platform="sim") as omni:
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == Stock(llama).tokens("Hi", 8)
    assert f"{NOT_REPLAYED}the platform has no attention kernel" in caplog.text
    with pytest.raises(SetupError, match="device_graphs cannot be used, as the decoding step cannot be captured"):
        Omni(llama, platform="sim", device_graphs=True)


def test_a_graph_that_keeps_the_lengths_of_its_capture_is_found_at_start_up(llama, monkeypatch, caplog):
    def plan_graph(self, layer, buffers, num_sequences):
        frozen = SimpleNamespace(**vars(buffers) | {"key_lengths": buffers.key_lengths.clone()})
        return sound_plan(self, layer, frozen, num_sequences)

    sound_plan = PagedAttention.plan_graph
    monkeypatch.setattr(PagedAttention, "plan_graph", plan_graph)
    Omni(llama, platform="sim").close()
    assert f"{NOT_REPLAYED}its results are off by" in caplog.text


def test_a_model_that_waits_for_the_device_is_not_captured_and_spoils_nothing(llama, caplog):
    edit = Change(
        lambda model: model.model.norm.register_forward_hook(lambda *call: call[2] + 0 * call[2].sum().item())
    )
    with Omni(llama, platform="sim", transforms=[edit]) as omni:
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == Stock(llama).tokens("Hi", 8)
    assert f"{NOT_REPLAYED}NotImplementedError: it waits for the device" in caplog.text
    assert torch.randn(2, device="sim").isfinite().all()


def test_a_sampler_that_cannot_be_captured_runs_after_the_graph(llama, monkeypatch):
    def waiting_threshold(probs, order, top_p):
        top_p[0].item()
        return threshold(probs, order, top_p)

    threshold = distribution._top_p_threshold
    monkeypatch.setattr(distribution, "_top_p_threshold", waiting_threshold)
    with Omni(llama, platform="sim", max_num_seqs=2) as omni:
        torch.sim.reset_counters()
        [result] = omni.chat("Hi", max_tokens=8, seed=1, top_k=5)
    assert result.token_ids == Stock(llama).tokens("Hi", 8, seed=1, top_k=5)
    assert torch.sim.counters().graph_launches == 7
    assert result.fast_paths["sampling in the graphs"].startswith("off")


def test_graphs_that_do_not_fit_leave_their_memory_to_the_requests(llama, caplog):
    gc.collect()
    room = backend.driver.memory_allocated(0) + 2 * 2**20
    with Omni(llama, platform="sim", sim_memory=room) as omni:
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == Stock(llama).tokens("Hi", 8)
    assert f"{NOT_REPLAYED}the device has no room" in caplog.text


@pytest.mark.parametrize("settings", [{"device_graphs": False}, {"enforce_eager": True}])
def test_graphs_can_be_turned_off(settings, load, llama):
    passes, counter = count_passes()
    omni = load(llama, transforms=[counter], **settings)
    passes.clear()
    omni.chat("a", **FIELDS)
    assert len(passes) == FIELDS["max_tokens"]
