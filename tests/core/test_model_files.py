"""A model whose files are not all there gets a message that names the cause."""

import json
import shutil

import pytest

from omni_core import Engine, SetupError

POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def lose_a_shard(path):
    path.unlink()
    shards = {"weight_map": {"a": "part-1.safetensors"}, "metadata": {}}
    path.with_name(f"{path.name}.index.json").write_text(json.dumps(shards))


@pytest.mark.parametrize("kind", ["chat", "embedding", "pipeline"])
@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda path: path.unlink(), "has a config and no weights"),
        (lambda path: path.write_text(POINTER), "is a Git LFS pointer.*git lfs pull"),
        (cut_in_half, "is cut short.*download"),
        (lambda path: path.write_bytes(b""), "is cut short.*download"),
        (lambda path: path.rename(f"{path}.incomplete"), "is a partial download"),
        (lose_a_shard, "part-1.safetensors is missing"),
    ],
)
def test_a_folder_that_is_not_whole(kind, damage, cause, llama, bert, tiny, tmp_path):
    source = {"chat": llama, "embedding": bert, "pipeline": tiny["ddpm"]}[kind]
    folder = shutil.copytree(source, tmp_path / "model")
    damage(next(folder.rglob("*.safetensors")))
    with pytest.raises(SetupError, match=cause):
        Engine(folder, platform="cpu")


@pytest.mark.parametrize(
    ("files", "given", "cause"),
    [
        (["model.onnx"], "model.onnx", "no runner serves.*single file"),
        (["adapter_config.json", "adapter_model.safetensors"], "", "adapter that names no base model.*lora_modules"),
        (["pytorch_lora_weights.safetensors"], "", "no runner serves.*adapter.*lora_modules"),
        (["model.safetensors"], "", "no runner serves.*weights and no config"),
    ],
)
def test_a_form_that_no_runner_serves(files, given, cause, tmp_path, hub):
    for name in files:
        (tmp_path / name).write_text("{}")
    hub.publish("some/model", tmp_path)
    for model in [tmp_path / given] if given else [tmp_path, "some/model"]:
        with pytest.raises(SetupError, match=cause):
            Engine(model, platform="cpu")
