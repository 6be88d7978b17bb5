"""What the core makes of a checkpoint before it is loaded: its variant, its dtype, its size, and the log of them."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from omni_core import Checkpoint, SetupError
from omni_core.sdk import choose_variant, measure_weights, open_without_mapping, resolve_settings, weight_files

SHARDS = ["model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors"]


@pytest.mark.parametrize(
    ("files", "wanted", "variant", "chosen"),
    [
        ("model.safetensors model.fp16.safetensors pytorch_model.bin", None, None, "model.safetensors"),
        ("model.safetensors model.fp16.safetensors", "fp16", "fp16", "model.fp16.safetensors"),
        ("model.fp16-00001-of-00001.safetensors config.json", None, "fp16", "model.fp16-00001-of-00001.safetensors"),
        ("model-00001-of-00001.bf16.safetensors", None, "bf16", "model-00001-of-00001.bf16.safetensors"),
        ("model.safetensors-00001-of-00001.safetensors", None, None, "model.safetensors-00001-of-00001.safetensors"),
        ("pytorch_model.bin training_args.bin", None, None, "pytorch_model.bin"),
        ("a/model.fp16.safetensors b/model.safetensors", None, "fp16", "a/model.fp16.safetensors b/model.safetensors"),
    ],
)
def test_which_files_are_loaded(files, wanted, variant, chosen):
    assert choose_variant("m", files.split(), wanted) == variant
    assert weight_files(files.split(), variant) == chosen.split()


def test_a_variant_that_is_absent_or_in_doubt_is_refused():
    files = ["model.fp16.safetensors", "model.bf16.safetensors"]
    with pytest.raises(SetupError, match="no variant 'fp8'; it has: bf16, fp16"):
        choose_variant("m", files, "fp8")
    with pytest.raises(SetupError, match="set variant to one of: bf16, fp16"):
        choose_variant("m", files, None)


@pytest.fixture
def shards(tmp_path):
    save_file({"a": torch.ones(10, 10).bfloat16(), "b": torch.ones(5)}, tmp_path / SHARDS[0])
    save_file({"c": torch.ones(20)}, tmp_path / SHARDS[1])
    return tmp_path


def test_weights_are_measured_without_a_download(hub, shards):
    hub.publish("some/model", shards)
    assert measure_weights(str(shards), SHARDS) == Checkpoint(None, "bfloat16", 125)
    assert measure_weights("some/model", SHARDS) == Checkpoint(None, "bfloat16", 125)
    assert measure_weights("some/model", ["pytorch_model.fp16.bin"], "fp16") == Checkpoint("fp16")
    assert hub.downloaded() == []


def test_a_file_is_read_without_being_mapped(tmp_path):
    weight = torch.arange(12.0).view(3, 4)
    save_file({"a": weight}, tmp_path / "model.safetensors")
    with open_without_mapping(tmp_path / "model.safetensors", "pt", backend="mmap") as file:
        part = file.get_slice("a")
        tensors = [file.get_tensor("a"), part[...], part[1:]]
        assert (file.keys(), part.get_shape()) == (["a"], [3, 4])
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
    torch.testing.assert_close(tensors, [weight, weight, weight[1:]])


def test_an_outage_does_not_make_the_dtype_unknown(hub, shards):
    hub.publish("some/model", shards)
    hub.fail_when = lambda request: request.file == SHARDS[0]
    with pytest.raises(SetupError, match=f"could not be reached for {SHARDS[0]}"):
        measure_weights("some/model", SHARDS)


@pytest.mark.parametrize(
    ("given", "dtype"),
    [("half", "float16"), ("float", "float32"), ("bf16", "bfloat16"), (torch.bfloat16, "bfloat16"), ("auto", "auto")],
)
def test_spellings_of_dtype(given, dtype):
    assert resolve_settings({"dtype": given}).dtype == dtype
