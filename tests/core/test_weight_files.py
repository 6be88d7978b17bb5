"""`find_weights` names the files that the stock libraries really open, and every use of weights follows it."""

import json
import shutil

import diffusers
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core import Omni, SetupError
from omni_core.model_files.integrity import find_damage
from omni_core.sdk import find_weights, loaded_weight_files
from support.pictures import ask, assert_like_stock
from support.texts import edit_json

DIFFUSION = "diffusion_pytorch_model"
LAYOUTS = {  # the files of a folder, and the variant that is asked for
    "transformers": [
        ("model.safetensors model.safetensors.index.json pytorch_model.bin model.fp16.safetensors", None),
        ("model.safetensors.index.json pytorch_model.bin consolidated.safetensors", None),
        ("pytorch_model.bin pytorch_model.bin.index.json", None),
        ("pytorch_model.bin.index.json model.fp16.safetensors", None),
        ("model.safetensors model.fp16.safetensors model.safetensors.index.fp16.json", "fp16"),
        ("model.safetensors model.safetensors.index.fp16.json", "fp16"),
        ("model.safetensors pytorch_model.fp16.bin", "fp16"),
        (f"model.safetensors {DIFFUSION}.safetensors model.gguf", None),
        ("model.safetensors own.safetensors", None),
        ("model.fp16.safetensors own.safetensors.index.json", "fp16"),
    ],
    "diffusers": [
        (f"{DIFFUSION}.safetensors {DIFFUSION}.safetensors.index.json {DIFFUSION}.bin", None),
        (f"{DIFFUSION}.safetensors {DIFFUSION}.bin {DIFFUSION}.fp16.safetensors model.safetensors", None),
        (f"{DIFFUSION}.bin {DIFFUSION}.bin.index.json", None),
        (f"{DIFFUSION}.safetensors {DIFFUSION}.fp16.safetensors", "fp16"),
        (f"{DIFFUSION}.fp16.safetensors {DIFFUSION}.safetensors.index.fp16.json", "fp16"),
        (f"{DIFFUSION}.fp16.safetensors {DIFFUSION}.safetensors.fp16.index.json", "fp16"),
        (f"{DIFFUSION}.safetensors {DIFFUSION}.fp16.bin", "fp16"),
    ],
}


def fill(folder, entries, weights):
    """Write the weights into each entry, or into two shards of an index. Each file holds a number of its own."""
    files = []

    def write(name, keys):
        files.append(name)
        values = {key: torch.full_like(weights[key], len(files)) for key in keys}
        if name.endswith(".safetensors"):
            save_file(values, folder / name, {"format": "pt"})
        else:
            torch.save(values, folder / name)

    for entry in entries:
        if entry.startswith("own."):
            edit_json(folder / "config.json", transformers_weights=entry)
        if not entry.endswith(".json"):
            write(entry, weights)
            continue
        shard_of = {}
        for keys in (list(weights)[::2], list(weights)[1::2]):
            write(f"part{len(files)}.{'bin' if '.bin' in entry else 'safetensors'}", keys)
            shard_of |= dict.fromkeys(keys, files[-1])
        (folder / entry).write_text(json.dumps({"metadata": {}, "weight_map": shard_of}))
    return files


@pytest.mark.parametrize(
    ("library", "entries", "variant"), [(library, *layout) for library in LAYOUTS for layout in LAYOUTS[library]]
)
def test_they_are_the_files_that_stock_loads(library, entries, variant, tiny, tmp_path, monkeypatch):
    is_of_diffusers = library == "diffusers"
    source = tiny["sd"] / ("vae" if is_of_diffusers else "text_encoder")
    (tmp_path / "part").mkdir()
    shutil.copy(source / "config.json", tmp_path / "part")
    files = fill(tmp_path / "part", entries.split(), load_file(next(source.glob("*.safetensors"))))
    found = find_weights(str(tmp_path), "part", variant)

    monkeypatch.chdir(tmp_path)  # diffusers finds an index of the old form only if the folder's path has no dot
    if is_of_diffusers:  # it reads an index of pickles only if it is told that there are no safetensors
        options = {} if ".safetensors" in entries else {"use_safetensors": False}
        module = diffusers.AutoencoderKL.from_pretrained("part", variant=variant, **options)
    else:
        module = transformers.CLIPTextModel.from_pretrained("part", variant=variant)
    loaded = {files[int(weight.detach().max()) - 1] for weight in module.parameters()}
    assert found.names == [f"part/{name}" for name in sorted(loaded)]


def test_an_adapter_beside_the_weights_is_downloaded_and_counted(llama, hub, tmp_path):
    import peft

    folder = shutil.copytree(llama, tmp_path / "model")
    options = peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), options)
    adapted.save_pretrained(folder)
    assert "lora_A" in str(transformers.AutoModelForCausalLM.from_pretrained(folder))
    hub.publish("some/model", folder)
    with Omni("some/model", platform="cpu", enforce_eager=True) as omni:
        found = loaded_weight_files(omni.engine.model, omni.engine.settings, {})
    assert [path.name for path in found["adapter"]] == ["adapter_model.safetensors"]

    (folder / "adapter_model.safetensors").rename(folder / "adapter_model.bin")
    with pytest.raises(SetupError, match=r"pickle adapter_model\.bin"):
        Omni(folder, platform="cpu")


def test_one_set_of_files_is_measured_downloaded_loaded_checked_and_fingerprinted(altered, tiny, hub):
    folder = altered("sd", "text_encoder/config.json", transformers_weights="own.safetensors")
    shutil.copy(folder / "text_encoder/model.safetensors", folder / "text_encoder/own.safetensors")
    (folder / f"unet/{DIFFUSION}.safetensors").rename(folder / "unet/shard.safetensors")
    index = {
        "metadata": {},
        "weight_map": dict.fromkeys(load_file(folder / "unet/shard.safetensors"), "shard.safetensors"),
    }
    (folder / f"unet/{DIFFUSION}.safetensors.index.json").write_text(json.dumps(index))
    for unused in ("text_encoder/model.safetensors", f"unet/{DIFFUSION}.safetensors"):
        (folder / unused).write_text("damaged")
    used = ["text_encoder/own.safetensors", "unet/shard.safetensors", f"vae/{DIFFUSION}.safetensors"]

    hub.publish("some/model", folder)
    with Omni("some/model", platform="cpu") as omni:
        assert_like_stock(tiny["sd"], [ask("sd", 1)], omni.generate(ask("sd", 1)))
        configs = dict.fromkeys(["text_encoder", "unet", "vae"])
        fingerprinted = loaded_weight_files(omni.engine.model, omni.engine.settings, configs)
    assert sorted({request.file for request in hub.requests if request.kind == "range"}) == used
    assert [name for name in hub.downloaded() if name.endswith(".safetensors")] == used
    assert [f"{component}/{path.name}" for component, [path] in fingerprinted.items()] == used

    assert find_damage(str(folder)) is None
    (folder / used[1]).write_text("damaged")
    assert f"{used[1]} is cut short" in find_damage(str(folder))
