"""The digests that are stored in the repository are reproduced however a request is run."""

import json
import os
import platform as host
from pathlib import Path

import pytest
import torch

from omni_bitexact.mode import exact_arithmetic
from omni_core import InvalidRequestError, Omni, SetupError
from omni_core.sdk import stored_bytes
from omni_transformers.tiny import save_language_model
from support.exact_cases import REAL_MODELS, REQUESTS, TINY_MODELS, digests_of, model_of, stored
from support.helpers import drain, python
from support.paged import LAYER_BYTES, WINDOWED, OpenEngine
from support.pictures import CIFAR, Spy, grey_levels, stock
from support.pipelines import save_lora
from support.texts import SMOL, Stock, Tally

slow = pytest.mark.slow
# Each makes torch, its libraries and the C kernels do without some of this processor's instructions.
INSTRUCTION_SETS = {
    "avx2": {"ATEN_CPU_CAPABILITY": "avx2", "ONEDNN_MAX_CPU_ISA": "AVX2", "CC": "cc -mno-avx512f"},
    "scalar": {"ATEN_CPU_CAPABILITY": "default", "ONEDNN_MAX_CPU_ISA": "SSE41", "MKL_CBWR": "COMPATIBLE"},
}


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed_weights")


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("name", REQUESTS)
def test_tuned_on_two_threads_alone_and_under_mixed_load(name, folder, threads):
    threads(2)
    requests = REQUESTS[name]
    if "input" in requests[0]:
        others = [{"input": "more words " * count} for count in (1, 9)]
    elif "max_tokens" in requests[0]:
        others = [{"prompt": "a b c " * 9, "temperature": 1.5, "top_k": 5, "repetition_penalty": 1.2, "max_tokens": 3}]
    else:
        others = [requests[0] | {"seed": 9, "num_inference_steps": 2}]
    limits = {"max_num_batched_tokens": 24} if "max_tokens" in requests[0] else {}
    with Omni(model_of(name, folder), platform="cpu", bit_exact=True, **limits) as omni:
        assert [omni.generate(request)[0].digest for request in requests] == stored(name)
        assert [result.digest for result in omni.generate([*others, *requests])[len(others) :]] == stored(name)


@pytest.mark.parametrize("name", [*TINY_MODELS, *(pytest.param(name, marks=slow) for name in REAL_MODELS)])
def test_portable_on_one_thread(name, folder, threads):
    threads(1)
    assert digests_of(name, folder, tuned=False) == stored(name)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "name", [name if name in ("llama", "bert", "flux") else pytest.param(name, marks=slow) for name in REQUESTS]
)
def test_on_sim_with_its_ascend_profile(name, folder):
    assert digests_of(name, folder, platform="sim", sim_profile="ascend") == stored(name)


@pytest.mark.parametrize("name", ["llama", pytest.param("smol", marks=slow)])
def test_on_two_stages(name, folder):
    with OpenEngine(model_of(name, folder), stages=2, platform="cpu", bit_exact=True) as opened:
        ids = opened.engine.add(REQUESTS[name])
        results = drain(opened.engine)
    assert [results[request_id].digest for request_id in ids] == stored(name)


@pytest.mark.skipif(host.machine() != "x86_64", reason="these instruction sets are x86's")
@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("instructions", "names", "tuned"),
    [
        ("scalar", ["llama", "bert", "flux"], False),
        pytest.param("scalar", list(REQUESTS), False, marks=slow),
        pytest.param("avx2", list(REQUESTS), True, marks=slow),
    ],
)
def test_with_other_instructions_where_the_ordinary_mode_has_other_bits(instructions, names, tuned, folder):
    script = """if True:
        import json, sys
        from support.exact_cases import digests_of
        folder, tuned, *names = sys.argv[1:]
        exact = {name: digests_of(name, folder, tuned=tuned) for name in names}
        print(json.dumps([exact, digests_of("bert", folder, bit_exact=False, tuned=False)]))
    """
    environment = os.environ | INSTRUCTION_SETS[instructions] | {"PYTHONPATH": str(Path(__file__).parents[1])}
    exact, ordinary = json.loads(python(script, folder, tuned, *names, env=environment).stdout)
    assert exact == {name: stored(name) for name in names}
    if torch.backends.cpu.get_cpu_capability().lower() != environment["ATEN_CPU_CAPABILITY"]:
        assert ordinary != digests_of("bert", folder, bit_exact=False, tuned=False)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("llama", {}), ("gemma2", {**WINDOWED, "attn_logit_softcapping": 1.0}), ("bloom", {})],
    ids=["fused", "capped", "plain"],
)
def test_chunks_cached_prompts_and_suspensions_change_no_bit(kind, changes, tmp_path):
    model = save_language_model(kind, tmp_path, **changes)
    requests = [{"prompt": "the same start, then " + letter, "seed": 1} for letter in "ab"]
    fields = {"max_tokens": 22, "ignore_eos": True, "logprobs": 1}
    with Omni(model, platform="cpu", bit_exact=True, enable_prefix_caching=False) as omni:
        expected = [omni.chat(request, **fields)[0].digest for request in requests]
    memory = 64 * 3 * LAYER_BYTES * (2 if kind == "bloom" else 1)
    with OpenEngine(
        model, platform="cpu", bit_exact=True, kv_cache_memory_bytes=memory, max_num_batched_tokens=9
    ) as opened:
        opened.engine.scheduler._caches[0]._size = 10_000  # so that both start, and only the runner finds it full
        ids = opened.engine.add(requests, **fields)
        results = drain(opened.engine)
    assert [results[request_id].digest for request_id in ids] == expected
    assert opened.num_suspended > 0


def test_a_replys_logprobs_are_those_of_one_pass_and_its_weights_keep_their_size():
    tally = Tally()
    with Omni(SMOL, platform="cpu", bit_exact=True, probes=[tally]) as omni:
        [result] = omni.chat("Why is the sky blue?", seed=0, max_tokens=5, logprobs=True)
        choice = omni.engine._transforms[0]._choice
    assert sum(map(stored_bytes, tally.model.parameters())) < 2.01 * tally.model.num_parameters()

    oracle = Stock(SMOL)
    ids = torch.tensor([oracle.prompt("Why is the sky blue?") + result.token_ids[:-1]])
    tally.model.set_attn_implementation("sdpa")
    with torch.no_grad(), exact_arithmetic(choice):
        logits = tally.model(ids).logits[0]
        in_one_pass = logits[-5:].log_softmax(-1)[range(5), result.token_ids]
    assert [entry.logprob for entry in result.logprobs] == in_one_pass.tolist()
    with torch.no_grad():
        expected = oracle.model.double()(ids).logits[0]
    assert (logits - expected).norm() < 1e-4 * expected.norm()


def test_a_denoisers_pass_is_close_to_float64_and_its_picture_to_the_ordinary_one():
    request = {"seed": 0, "num_inference_steps": 5, "sampler": "ddim"}
    passes = []
    spy = Spy(lambda unet: unet.register_forward_hook(lambda *call: passes.append(call[2:]), with_kwargs=True))
    pictures = []
    for settings in ({"bit_exact": True, "probes": [spy]}, {}):
        with Omni(CIFAR, platform="cpu", **settings) as omni:
            pictures.append(omni.generate(request)[0].images[0])
    assert grey_levels(*pictures) <= 1
    arguments, output = passes[0]
    with torch.no_grad():
        expected = stock(CIFAR).unet.double()(arguments["sample"].double(), arguments["timestep"]).sample
    assert (output.sample - expected).norm() < 1e-4 * expected.norm()


def test_a_lora_on_a_half_precision_checkpoint_has_the_same_bits_on_two_devices(tiny, tmp_path):
    pipeline = stock(tiny["flux"], dtype=torch.bfloat16)
    pipeline.save_pretrained(tmp_path / "model")
    adapters = {"x": save_lora(pipeline, tmp_path / "lora.safetensors", seed=1, components=["transformer"])}
    request = REQUESTS["flux"][0] | {"lora": "x", "num_inference_steps": 1}
    results = []
    for settings in ({"bit_exact": True}, {"bit_exact": True, "platform": "sim", "enable_cpu_offload": True}, {}):
        with Omni(tmp_path / "model", lora_modules=adapters, **{"platform": "cpu", **settings}) as omni:
            results += omni.generate(request)
    assert results[0].digest == results[1].digest
    assert results[2].digest is None
    assert grey_levels(results[0].images[0], results[2].images[0]) <= 1


def test_what_cannot_keep_the_promise_is_refused(llama):
    for settings in ({"dtype": "bfloat16"}, {"quantization": "int8"}, {"compile": True}, {"allow_vae_tiling": True}):
        with pytest.raises(SetupError, match=f"bit_exact.*{next(iter(settings))}"):
            Omni(llama, platform="cpu", bit_exact=True, **settings)
    with Omni(llama, platform="cpu", bit_exact=True) as omni, pytest.raises(InvalidRequestError, match="'device'"):
        omni.chat("Hi", generator_device="device")
