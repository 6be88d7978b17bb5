"""A checkpoint that its own library keeps quantised gives what the stock library gives on the same files."""

import os
import shutil
import sys
from pathlib import Path

import diffusers
import gguf
import pytest
import torch

from omni_core import Omni, SetupError
from support.helpers import python
from support.pictures import ask, grey_levels, stock, stock_picture
from support.texts import edit_json

LIBRARIES = [Path(sys.prefix, name) for name in ("bitsandbytes", "torchao")]  # `make test` puts them there
REPLY = {"max_tokens": 8, "temperature": 0}


def test_a_file_that_only_has_the_name_of_a_gguf(tmp_path):
    (tmp_path / "model.gguf").write_text("version https://git-lfs")
    with pytest.raises(SetupError, match="is not a GGUF file"):
        Omni(tmp_path / "model.gguf", platform="cpu")


def test_a_gguf_denoiser_stays_quantised(tiny, tmp_path, caplog):
    path = tmp_path / "flux-Q8_0.gguf"
    writer = gguf.GGUFWriter(path, "flux")
    for name, weight in stock(tiny["flux"]).transformer.state_dict().items():
        has_blocks = weight.dim() == 2 and weight.shape[1] % 32 == 0
        weight_type = gguf.GGMLQuantizationType["Q8_0" if has_blocks else "F32"]
        writer.add_tensor(name, gguf.quantize(weight.numpy(), weight_type), raw_dtype=weight_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()

    transformer = diffusers.FluxTransformer2DModel.from_single_file(
        str(path),
        config=str(tiny["flux"]),
        subfolder="transformer",
        quantization_config=diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32),
    )
    with Omni(path, platform="cpu", base_pipeline=str(tiny["flux"])) as omni:
        [result] = omni.generate(ask("flux", 1))
    assert (
        grey_levels(result.images[0], stock_picture(stock(tiny["flux"], transformer=transformer), ask("flux", 1))) <= 1
    )
    assert "expanded" not in caplog.text


WITH_LIBRARIES = """
import sys
from pathlib import Path

import pytest, torch, transformers
from torchao.quantization import Int8WeightOnlyConfig

from omni_core import Omni, SetupError
from support.pictures import ask, grey_levels, stock, stock_picture
from support.texts import Stock

llama, flux, out = map(Path, sys.argv[1:])
configs = {
    "nf4": transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4"),
    "int8": transformers.BitsAndBytesConfig(load_in_8bit=True),
    "torchao": transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2)),
}
texts = ["Hello", "Why is that?"]
for name, config in configs.items():
    made = Stock(llama, quantization_config=config, device_map="cpu")
    made.model.save_pretrained(out / name)
    made.tokenizer.save_pretrained(out / name)
    oracle = Stock(out / name, device_map="cpu")
    with Omni(out / name, platform="cpu") as omni:
        replies = [result.token_ids for result in omni.chat(texts, max_tokens=8, temperature=0)]
    assert replies == [oracle.tokens(text, 8) for text in texts], name
with pytest.raises(SetupError, match="bitsandbytes, which cannot run on sim"):
    Omni(out / "nf4", platform="sim")
with pytest.raises(SetupError, match="quantized already"):
    Omni(out / "nf4", platform="cpu", quantization="int8")

options = {"quantization_config": configs["int8"], "dtype": torch.float32, "device_map": "cpu"}
encoder = transformers.CLIPTextModel.from_pretrained(flux / "text_encoder", **options)
stock(flux, text_encoder=encoder).save_pretrained(out / "flux")
with Omni(out / "flux", platform="cpu") as omni:
    [result] = omni.generate(ask("flux", 1))
assert grey_levels(result.images[0], stock_picture(stock(flux, text_encoder=encoder), ask("flux", 1))) <= 1
"""


@pytest.mark.skipif(not all(map(Path.is_dir, LIBRARIES)), reason="`make test` installs bitsandbytes and torchao apart")
def test_bitsandbytes_and_torchao(llama, tiny, tmp_path):
    """They run in a process of their own, because the model libraries import them if they find them."""
    path = os.pathsep.join(map(str, [*LIBRARIES, Path(__file__).parents[1]]))
    done = python(
        WITH_LIBRARIES, llama, tiny["flux"], tmp_path, env=os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    )
    assert "expanded" not in done.stderr


def test_a_missing_library_is_named(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config={"load_in_4bit": True})
    with pytest.raises(SetupError, match="pip install bitsandbytes"):
        Omni(folder, platform="cpu")
