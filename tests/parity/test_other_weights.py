"""Neither a cast nor a lossy change lets a base model pass for its fine-tune. A copy in another form is the same."""

import copy
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM

import omni_parity
from omni_parity.capture.stored.weight_hashes import hash_stored_weights
from omni_parity.compare.setup.stored_weights import compare_stored
from omni_parity.report.text import as_text
from parity.comparing import check, record, shared_recording
from support.gguf_file import save_gguf
from support.pictures import stock
from support.pipelines import save_lora

REPLY = {"prompt": "Hi", "seed": 0, "max_tokens": 2}
QUERY = "model.layers.1.self_attn.q_proj.weight"


def fine_tuned(weight):
    return weight * (1 + 0.002 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0)))


def rewritten(model, folder, change):
    """A copy of a model whose dict of weights has been through `change`."""
    shutil.copytree(model, folder)
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    return folder


def other_weights(report):
    return [row.name for row in report.cases[0].setup if row.is_other_weight]


@pytest.mark.parametrize("settings", [{"dtype": "bfloat16"}, {"quantization": "int8"}], ids=str)
def test_a_fine_tune_is_named(settings, llama, tmp_path):
    tuned = rewritten(llama, tmp_path / "tuned", lambda weights: weights | {QUERY: fine_tuned(weights[QUERY])})
    report = check(shared_recording(llama, REPLY), tuned, **settings)
    assert (report.verdict, other_weights(report)) == ("differs", [f"weight.model.{QUERY}"])
    assert QUERY in report.causes[0].evidence


def test_a_weight_that_no_case_uses_counts_too(bert, tmp_path):
    def change_last_position(weights):
        weights["embeddings.position_embeddings.weight"][-1, 0] += 1e-6
        return weights

    report = check(shared_recording(bert, {"input": "a cat"}), rewritten(bert, tmp_path / "b", change_last_position))
    assert (report.verdict, report.cases[0].gap) == ("differs", 0)


def test_the_same_weights_in_other_shards_and_in_bfloat16_pass(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(llama, dtype=torch.bfloat16).save_pretrained(folder, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    report = check(shared_recording(llama, REPLY), folder, dtype="bfloat16")
    assert report.verdict == "rounding", as_text(report)
    assert not any("as they are stored" in line for line in report.not_checked)


def test_weights_that_cannot_be_paired_do_not_pass(llama, tmp_path):
    save_gguf(rewritten(llama, tmp_path / "t", lambda w: w | {QUERY: fine_tuned(w[QUERY])}), tmp_path / "t.gguf", "F32")
    report = check(shared_recording(llama, REPLY), tmp_path / "t.gguf", dtype="bfloat16")
    assert (report.verdict, "may be other weights" in report.cases[0].notes[0]) == ("inconclusive", True)


def test_stored_weights_are_paired_by_name_and_then_by_value(tmp_path):
    a, b, c = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0))

    def stored(name, tensors):
        torch.save(tensors, tmp_path / name)
        return hash_stored_weights({"model": [tmp_path / name]})

    reference = stored("1.bin", {"bert.a": a, "bert.b": b, "norm.gamma": c, "head": a + b, "ids": torch.arange(3)})
    same = compare_stored(reference, stored("2.bin", {"a": a.half(), "b": b, "norm.weight": c, "tied": b}))
    assert (same.changed, same.unpaired) == ([], (["model.head"], []))
    swapped = compare_stored(reference, stored("3.bin", {"a": b, "b": a, "norm.weight": c + 1}))
    assert (swapped.changed, swapped.unpaired[1]) == (["model.bert.a", "model.bert.b"], ["model.norm.weight"])


def test_another_version_of_an_adapter_is_named(tiny, tmp_path):
    path = save_lora(stock(tiny["flux"]), tmp_path / "lora.safetensors", seed=1, components=["transformer"])
    request = {"prompt": "a", "seed": 0, "num_inference_steps": 1, "width": 16, "height": 16, "lora": "x"}
    recording = record(tiny["flux"], request, lora_modules={"x": path})
    assert str(tmp_path) not in recording.setup.model_dump_json()
    weights = load_file(path)
    name = min(weights)
    save_file(weights | {name: fine_tuned(weights[name])}, path)
    report = check(recording, lora_modules={"x": path}, dtype="bfloat16")
    assert (report.verdict, other_weights(report)) == ("differs", [f"weight.adapter x.{name}"])


@pytest.mark.parametrize(
    ("recorded_dtype", "dtype", "verdicts"),
    [
        (torch.float32, torch.bfloat16, ["rounding", "differs", "differs"]),
        (torch.float16, torch.float32, ["rounding", "differs", "differs"]),
        (torch.bfloat16, torch.bfloat16, ["identical", "differs", "differs"]),
        (torch.bfloat16, torch.float16, ["inconclusive"] * 3),
    ],
)
def test_in_a_script(recorded_dtype, dtype, verdicts, tmp_path):
    torch.manual_seed(0)
    base = nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).requires_grad_(False)
    tuned = copy.deepcopy(base)
    tuned[2].weight.copy_(fine_tuned(tuned[2].weight))
    x = torch.randn(4, 64)
    reference = copy.deepcopy(base).to(recorded_dtype)
    with omni_parity.record(tmp_path / "r", reference):
        reference(x.to(recorded_dtype))
    for candidate, verdict in zip((base, tuned, nn.Sequential(tuned)), verdicts, strict=True):
        with omni_parity.check(tmp_path / "r", candidate.to(dtype)) as report:
            candidate(x.to(dtype))
        assert report["verdict"] == verdict, report
        assert verdict != "differs" or "weight.model.2.weight is off by" in report["causes"][0]["evidence"]
