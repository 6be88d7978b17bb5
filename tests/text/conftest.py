"""Checkpoints in the forms in which models are published."""

import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

from omni_transformers.tiny import save_language_model
from support.paged import WINDOWED
from support.texts import edit_json


@pytest.fixture(scope="session")
def resave(llama):
    """Saves the tiny language model again, with its weights scaled so that two checkpoints give different replies."""

    def resave(folder, dtype=torch.float32, scale=1.0, **options):
        shutil.copytree(llama, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        model = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=dtype)
        model.model.embed_tokens.weight.data *= scale
        model.save_pretrained(folder, **options)
        return folder

    return resave


@pytest.fixture(scope="session")
def sentence_model(bert, tmp_path_factory):
    """An embedding model whose vectors depend on each of its files. Its Dense part has both formats of weights."""
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    folder = tmp_path_factory.mktemp("sentence_model")
    parts = [modules.Transformer(str(bert)), modules.Pooling(64, "cls"), modules.Dense(64, 24)]
    model = SentenceTransformer(modules=parts, prompts={"query": "q: "}, default_prompt_name="query", device="cpu")
    model.save(str(folder), create_model_card=False)
    edit_json(folder / "sentence_bert_config.json", do_lower_case=True)
    torch.save(load_file(folder / "2_Dense/model.safetensors"), folder / "2_Dense/pytorch_model.bin")
    return folder


@pytest.fixture(scope="session")
def windowed(tmp_path_factory):
    """A language model that has layers with a sliding window, and one without."""
    return save_language_model("gemma3_text", tmp_path_factory.mktemp("windowed"), **WINDOWED)
