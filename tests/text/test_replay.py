"""A decoding step is recorded once and replayed, with the bits of the model's own code and one wait for the device."""

import logging

import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_core import Engine, ModelTransform, Omni, Probe, SetupError
from omni_cpu.replay import fusion
from omni_sim import graphs
from omni_transformers.tiny import save_language_model
from support.paged import LAYER_BYTES, WINDOWED
from support.texts import Stock

NOT_REPLAYED = "decoding steps are not replayed"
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
def test_a_replay_has_the_bits_of_the_models_own_pass(kind, dtype, load, tmp_path, caplog):
    folder = save_language_model(kind, tmp_path, **ARCHITECTURES[kind])
    passes, counter = count_passes()
    omni = load(folder, transforms=[counter], dtype=dtype)
    passes.clear()
    [replayed] = omni.chat("Tell me more.", **FIELDS)
    assert len(passes) == 1  # the prompt's
    assert (
        replayed.logprobs == load(folder, enforce_eager=True, dtype=dtype).chat("Tell me more.", **FIELDS)[0].logprobs
    )
    assert NOT_REPLAYED not in caplog.text


@pytest.mark.parametrize("settings", [{"platform": "cpu"}, {"platform": "sim", "device_graphs": True}])
def test_batches_of_every_size_give_stocks_tokens(settings, llama, caplog):
    stock = Stock(llama)
    requests = [{"messages": [{"role": "user", "content": "ab" * count}], "max_tokens": count} for count in range(2, 9)]
    with Omni(llama, **settings) as omni:
        results = omni.chat(requests, temperature=0)
    assert [result.token_ids for result in results] == [stock.tokens("ab" * count, count) for count in range(2, 9)]
    assert NOT_REPLAYED not in caplog.text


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
        assert f"{NOT_REPLAYED}, so they are slower: its results are off by" in caplog.text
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
    with caplog.at_level(logging.INFO, "omni_transformers"):
        Omni(folder, platform="cpu").close()
    assert f"{NOT_REPLAYED}, as the model takes the plain path" in caplog.text
    with pytest.raises(SetupError, match="device_graphs cannot be used, as the model takes the plain path"):
        Omni(folder, platform="sim", device_graphs=True)


@pytest.mark.parametrize("generator_device", ["host", "portable", "device"])
def test_a_step_of_32_sampled_replies_waits_once_and_copies_no_past(generator_device, llama):
    options = [{}, {"top_p": 0.8, "top_k": 9}, {"repetition_penalty": 1.3, "logprobs": 2}, {"frequency_penalty": 1}]
    requests = [{"prompt": [5 + index] * (100 + index), **options[index % 4]} for index in range(32)]
    fields = {"seed": 1, "max_tokens": 9, "ignore_eos": True, "generator_device": generator_device}
    with Engine(llama, platform="sim", sim_profile="ascend", device_graphs=True) as engine:
        engine.add(requests, **fields)
        for _ in range(4):
            engine.step()
        torch.sim.reset_counters()
        torch.sim.reset_peak_memory_stats(0)
        before = torch.sim.memory_allocated(0)
        assert engine.step() == []
        counters = torch.sim.counters()
        extra_bytes = torch.sim.max_memory_allocated(0) - before
    assert counters.syncs == {"synchronize": 1}
    assert counters.to_host.bytes < 32 * 64
    assert extra_bytes < 32 * 100 * LAYER_BYTES / 2  # which is the keys of the past in one layer


@pytest.mark.parametrize("breach", [lambda x: x.sum().item(), lambda x: x.cpu(), lambda x: torch.ones(2).to("sim")])
def test_sim_refuses_what_a_graph_cannot_hold(breach, llama):
    Omni(llama, platform="sim").close()
    values = torch.ones(2).to("sim")
    with pytest.raises(RuntimeError, match="SIM-E400"):
        graphs.capture(lambda: breach(values))


def test_a_graph_on_sim_keeps_addresses_and_no_python(llama):
    Omni(llama, platform="sim").close()
    state = {"input": torch.ones(2).to("sim")}
    fixed_input = state["input"]
    launch = graphs.capture(lambda: state.update(output=state["input"] * 2 + 1))
    output = state["output"]
    state["input"] = torch.zeros(2).to("sim")
    fixed_input.fill_(5)
    launch()
    assert state["output"] is output
    assert output.tolist() == [11, 11]
