"""A language model on several ranks gives what it gives on one device."""

import pytest
from safetensors.torch import load_file, save_file

from omni_core import Omni, SetupError
from omni_transformers.tensor_parallel.joining import SPLIT_FEATURES
from omni_transformers.tiny import save_language_model
from support.exact_cases import REQUESTS, digests_of, model_of, stored
from support.gguf_file import save_gguf
from support.ranks import bytes_read, launches_of_a_step
from support.saboteur import WeightCensus
from sweeps.text_checks import GATHERED, MATCHES, check_split_model
from text.test_adapters import CONFIGS, save_adapter
from text.test_quantized_checkpoints import FORMATS, WIDE, save_both

pytestmark = [pytest.mark.xdist_group("tensor_parallel"), pytest.mark.filterwarnings("ignore::UserWarning")]
EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}  # the ranks get unequal numbers
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "intermediate_size": 127},
    "qwen3": {},
    "qwen3_moe": EXPERTS,
    "gemma3_text": {"sliding_window": 8, "tie_word_embeddings": True},
}
CHATS = [
    {"prompt": "A prompt that is longer than a page of the cache.", "temperature": 0, "max_tokens": 8, "logprobs": 1},
    {"prompt": "Hi", "seed": 1, "top_p": 0.9, "max_tokens": 6, "logprobs": 1},
]


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folders = {kind: save_language_model(kind, tmp_path_factory.mktemp(kind), **MODELS[kind]) for kind in MODELS}
    weights = load_file(folders["llama"] / "model.safetensors")
    for name in [name for name in weights if name.endswith(".bias")]:  # they start as zeros
        weights[name] = weights[name.replace(".bias", ".weight")][:, 0].clone()
    save_file(weights, folders["llama"] / "model.safetensors")
    return folders


def assert_like_one_device(pool, model, requests=CHATS, tolerance=1e-4, **settings):
    settings = {"platform": "cpu", "max_num_seqs": 4, **settings}
    results = pool.results(model, requests, tensor_parallel_size=pool.count, **settings)
    with Omni(model, **settings) as omni:
        expected = omni.chat(requests)
    for result, alone in zip(results, expected, strict=True):
        assert (result.token_ids, result.digest) == (alone.token_ids, alone.digest)
        logprobs = [[entry.logprob for entry in each.logprobs or ()] for each in (result, alone)]
        assert logprobs[0] == pytest.approx(logprobs[1], abs=tolerance)
    assert results[0].fast_paths[SPLIT_FEATURES] == "on"
    for name, state in results[0].fast_paths.items():
        assert state in ("on", expected[0].fast_paths.get(name)), name
    return results


@pytest.mark.parametrize("kind", MODELS)
def test_two_ranks(kind, platform, models, two):
    assert_like_one_device(two, models[kind], platform=platform)


def test_four_ranks_which_are_more_than_the_kv_heads(models, four):
    for model in models.values():
        assert_like_one_device(four, model)
    assert_like_one_device(four, models["qwen3_moe"], bit_exact=True)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gemma3_text", {"bit_exact": True}),
        ("llama", {"bit_exact": True, "platform": "sim"}),
        ("qwen3_moe", {"bit_exact": True, "platform": "sim"}),
        ("qwen3_moe", {"tuned": False, "platform": "sim"}),
        ("qwen3", {"quantization": "int4"}),
        ("qwen3_moe", {"quantization": "int8", "platform": "sim"}),
        ("llama", {"deterministic": True}),
        ("llama", {"speculative_method": "ngram"}),
    ],
    ids=str,
)
def test_with_other_settings(kind, settings, models, two):
    assert_like_one_device(two, models[kind], tolerance=0.05 if "quantization" in settings else 1e-4, **settings)


def test_a_draft_model_and_a_grammar(models, two):
    digits = {"prompt": "Hi", "temperature": 0, "max_tokens": 6, "structured_outputs": {"regex": "[0-9]{6}"}}
    results = assert_like_one_device(two, models["llama"], [CHATS[0], digits], speculative_model=str(models["llama"]))
    assert results[0].outputs[0].accepted_draft_tokens > 0
    assert results[1].text.isdigit()


@pytest.mark.parametrize("bit_exact", [False, True])
def test_adapters_in_one_batch(bit_exact, llama, two, tmp_path):
    adapters = {name: save_adapter(llama, tmp_path / name, **config) for name, config in CONFIGS.items()}
    requests = [CHATS[0], *(CHATS[0] | {"lora": name} for name in adapters)]
    results = assert_like_one_device(two, llama, requests, lora_modules=adapters, bit_exact=bit_exact)
    assert len({tuple(result.token_ids) for result in results}) == 4


@pytest.mark.parametrize("name", ["awq", "fp8", "gguf"])
def test_a_quantised_checkpoint(name, two, tmp_path):
    if name == "gguf":
        model = save_gguf(save_language_model("llama", tmp_path / "dense", **WIDE), tmp_path / "a.gguf", "Q4_0")
    else:
        sparse = save_language_model(
            "qwen3_moe", tmp_path / "sparse", **WIDE | EXPERTS | {"moe_intermediate_size": 128}
        )
        model, _ = save_both(sparse, tmp_path, FORMATS[name])
    assert_like_one_device(two, model, tolerance=5e-3)


def test_the_stored_digests(fixed_weights, two):
    results = two.results(model_of("llama", fixed_weights), REQUESTS["llama"], tensor_parallel_size=2, bit_exact=True)
    assert [result.digest for result in results] == stored("llama")


def test_the_stored_digests_on_two_ranks_by_two_stages(fixed_weights):
    layout = {"distributed_executor_backend": "process", "tensor_parallel_size": 2, "pipeline_parallel_size": 2}
    assert digests_of("llama", fixed_weights, **layout) == stored("llama")


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_rank_reads_and_holds_only_its_share(kind, two, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 1024, "head_dim": 64, **EXPERTS, "num_experts": 8}
    model = save_language_model(kind, tmp_path / "model", **sizes | {"moe_intermediate_size": 256})
    whole = sum(weight.numel() for weight in load_file(model / "model.safetensors").values())
    census = WeightCensus(tmp_path)
    two.results(model, CHATS[:1], tensor_parallel_size=2, platform="sim", probes=[census])
    assert [count < 0.53 * whole for [count] in census.read("weights").values()] == [True, True]
    assert 0.45 * 4 * whole < two.run(bytes_read, model, platform="sim", tensor_parallel_size=2) < 0.55 * 4 * whole


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
def test_a_decoding_step_is_one_graph_launch(kind, models, two):
    assert launches_of_a_step(models[kind])[0] == 1
    assert two.run(launches_of_a_step, models[kind], tensor_parallel_size=2) == launches_of_a_step(models[kind])


@pytest.mark.parametrize(
    ("model_type", "path"),
    {
        "deepseek_v3": "packed",  # latent attention, and shared experts
        "ergo": "packed",  # a norm with a row for each expert
        "gemma3n_text": GATHERED,  # a mean over all the features of its MLP
        "gpt_oss": "packed",  # no plan of its own, and a sink for each head
        "olmo2": "packed",  # a norm over all heads
        "param2moe": "packed",  # weights that are stored joined
        "qwen3_next": "packed",  # recurrent layers
    }.items(),
)
def test_a_sample_of_architectures(model_type, path, two, tmp_path):
    assert check_split_model(two, model_type, tmp_path) == (MATCHES, path)


@pytest.mark.parametrize(
    ("kind", "changes", "cause"),
    [
        (
            "llama",
            {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 72},
            "9 attention.* can be 3, 9$",
        ),
        ("gpt2", {"head_dim": None}, "no tensor parallel plan.*use pipeline_parallel_size"),
    ],
)
def test_a_model_that_cannot_be_split_says_what_would_work(kind, changes, cause, two, tmp_path):
    with pytest.raises(SetupError, match=cause):
        two.results(save_language_model(kind, tmp_path, **changes), CHATS, tensor_parallel_size=2)


def test_settings_that_cannot_work_are_refused(llama, bert, tiny):
    with pytest.raises(SetupError, match="tensor_parallel_size needs distributed_executor_backend 'process' or 'ray'"):
        Omni(llama, tensor_parallel_size=2)
    with pytest.raises(SetupError, match="4 workers need a device each, and sim has 2"):
        Omni(llama, platform="sim", tensor_parallel_size=4, distributed_executor_backend="process")
    for model, name in [(bert, "tensor"), (tiny["flux"], "tensor"), (llama, "sequence")]:
        with pytest.raises(SetupError, match=f"{name}_parallel_size"):
            Omni(model, distributed_executor_backend="process", **{f"{name}_parallel_size": 2})
