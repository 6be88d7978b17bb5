"""A tiny model through the engine on CUDA's path: its Triton kernels, interpreted, inside the graphs of `sim`."""

from collections import Counter
from functools import partial

import pytest
import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd

from omni_core import Omni, Probe
from omni_cuda import quantized
from omni_cuda.kernel_set import CudaKernels
from omni_cuda.kernels import ops, paged_attention, recurrent
from omni_sim import backend
from omni_sim.platform import SimKernels, SimPlatform
from omni_transformers.tiny import save_language_model
from parity.comparing import check, kinds_and_ops, record
from support.paged import WINDOWED
from support.texts import Stock

SMALL = {"num_hidden_layers": 1, "num_key_value_heads": 1, "vocab_size": 64, "intermediate_size": 64}
PROMPTS = [list(range(3, 18)), [7, 9]]  # the first crosses into a second page as it decodes


@pytest.fixture(scope="module")
def calls():
    """Gives `sim` CUDA's kernels, and counts the calls of each op."""
    calls = Counter()

    def run(op, *arguments):
        calls[op.__name__] += 1
        return backend._run(op, *arguments)

    library = torch.library.Library("omni_cuda", "IMPL")
    own = (ops.paged_attention, ops.write_cache_, ops.linear, ops.quantized_linear, ops.experts_linear)
    for op in (*own, recurrent.convolve, recurrent.recur):
        library.impl(op._name, partial(run, op._opoverload), "PrivateUse1")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SimPlatform, "kernels", lambda self: CudaKernels(self))
        patch.setattr(CudaKernels, "capture_graph", SimKernels.capture_graph)
        patch.setattr(CudaKernels, "compile_by_default", False)
        patch.setattr(paged_attention, "_MAX_SPLITS", 2)  # the interpreter takes the programs one at a time
        yield calls
    library._destroy()


@pytest.mark.parametrize(
    ("kind", "dtype", "changes"),
    [
        ("qwen2", "float16", {}),
        ("gemma2", "float32", WINDOWED | {"sliding_window": 6, "layer_types": ["sliding_attention"]}),
    ],
)
def test_replies_are_stocks(kind, dtype, changes, calls, tmp_path, caplog):
    folder = save_language_model(kind, tmp_path, **SMALL | changes)
    stock = Stock(folder, attn_implementation="eager").model
    with Omni(folder, platform="sim", dtype=dtype, max_num_seqs=2, max_num_batched_tokens=9) as omni:
        torch.sim.reset_counters()
        requests = [{"prompt": prompt} for prompt in PROMPTS]
        results = omni.chat(requests, max_tokens=4, temperature=0, ignore_eos=True, logprobs=True)
    assert not caplog.records
    assert set(results[0].fast_paths.values()) == {"on"}
    assert torch.sim.counters().graph_launches >= 3
    assert len(calls) == 3
    for prompt, result in zip(PROMPTS, results, strict=True):
        logits = stock(torch.tensor([prompt + result.token_ids])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1).amax(-1).tolist()
        tolerance = 0.03 if dtype == "float16" else 1e-4
        assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=tolerance)


def test_a_hybrid_with_experts_reads_even_its_prompts_in_a_graph(calls, tmp_path):
    sizes = {
        "linear_num_key_heads": 1,
        "linear_num_value_heads": 2,
        "linear_key_head_dim": 8,
        "linear_value_head_dim": 8,
    }
    sizes |= {
        "num_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
    }
    sizes |= {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = save_language_model("qwen3_5_moe_text", tmp_path, **SMALL | sizes)
    with Omni(folder, platform="sim", max_num_seqs=2) as omni:
        torch.sim.reset_counters()
        [result] = omni.chat({"prompt": PROMPTS[1]}, max_tokens=3, temperature=0, ignore_eos=True, logprobs=True)
    assert set(result.fast_paths.values()) == {"on"}
    assert torch.sim.counters().graph_launches == 3
    assert all(calls[f"{name}.default"] for name in ("convolve", "recur", "experts_linear"))
    logits = Stock(folder).model(torch.tensor([PROMPTS[1] + result.token_ids])).logits[0, 1:-1]
    expected = logits.log_softmax(-1).amax(-1).tolist()
    assert [entry.logprob for entry in result.logprobs] == pytest.approx(expected, abs=1e-4)


def test_the_compiler_keeps_the_kernels_in_one_graph_for_a_block(calls, tmp_path, monkeypatch):
    def compiler(graph, inputs):
        called.append([str(node.target) for node in graph.graph.nodes if "omni_" in str(node.target)])
        return graph.forward

    called = []
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=compiler))
    monkeypatch.setattr(CudaKernels, "compile_by_default", True)
    folder = save_language_model("llama", tmp_path, **SMALL | {"num_hidden_layers": 2, "max_position_embeddings": 23})
    with Omni(folder, platform="sim", max_num_seqs=2) as omni:
        [result] = omni.chat({"prompt": PROMPTS[0]}, max_tokens=3, temperature=0, ignore_eos=True)
    expected = Stock(folder).model.generate(torch.tensor(PROMPTS[:1]), max_new_tokens=3, eos_token_id=-1)
    assert result.token_ids == expected[0, -3:].tolist()
    linear = "omni_cuda.linear.default"
    assert called == [[linear, "omni_transformers.packed_attention.default", linear, linear, linear]] * 2


def test_a_quantized_model_is_merged_and_compiled_around_its_kernel(calls, tmp_path, monkeypatch):
    def compiler(graph, inputs):
        called.append([str(node.target) for node in graph.graph.nodes if "omni_cuda" in str(node.target)])
        return make_boxed_func(graph.forward)

    called = []
    folder = save_language_model("llama", tmp_path, **SMALL | {"max_position_embeddings": 7})
    request = {"prompt": [7, 9], "max_tokens": 3, "temperature": 0, "ignore_eos": True}
    with Omni(folder, platform="cpu", quantization="int4") as omni:
        [expected] = omni.chat(request)
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=aot_autograd(fw_compiler=compiler)))
    monkeypatch.setattr(CudaKernels, "compile_by_default", True)
    monkeypatch.setattr(quantized, "_TRIAL_ROWS", (1, 5))
    with Omni(folder, platform="sim", quantization="int4", max_num_seqs=1) as omni:
        [result] = omni.chat(request)
    assert result.token_ids == expected.token_ids
    assert set(result.fast_paths.values()) == {"on"}
    assert called == [["omni_cuda.quantized_linear.default"] * 4] * 2


@pytest.mark.parametrize("faulty_op", [None, ops.linear, ops.write_cache_], ids=str)
def test_parity_sees_the_kernels(faulty_op, calls, tmp_path, monkeypatch):
    """A fault is planted once start-up is over, or the trials would switch its kernel off."""
    folder = save_language_model("llama", tmp_path, **SMALL)
    recording = record(folder, {"prompt": [5, 6, 7], "max_tokens": 2, "temperature": 0})

    class Plant(Probe):
        def attach(self, modules):
            if faulty_op:
                op = faulty_op._opoverload
                monkeypatch.setitem(backend.kernels, op, partial(with_one_argument_doubled, op))

        def needs_every_pass(self):
            return False

    report = check(recording, platform="sim", dtype="float16", probes=[Plant()], max_num_seqs=1, max_model_len=8)
    assert kinds_and_ops(report) == ([("kernel", faulty_op._name)] if faulty_op else [])
    assert report.verdict == ("differs" if faulty_op else "rounding")


def with_one_argument_doubled(op, first, second, third):
    return op(first, second, 2 * third) if op._schema.is_mutable else op(2 * first, second, third)
