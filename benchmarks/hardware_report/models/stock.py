"""Runs the report's encoder and pipelines with transformers and diffusers alone, as their own manuals would."""

from contextlib import contextmanager

import diffusers
import numpy as np
import torch
import transformers

from omni_core.sdk import switched

_EMBEDDING_BATCH = 32  # the default of sentence-transformers


@contextmanager
def load_stock(name, folder, dtype, device):
    """Load a model, and give a function from a list of requests to an array for each."""
    load = _load_encoder if name == "embedding" else _load_pipeline
    with torch.inference_mode():
        yield load(folder, getattr(torch, dtype), device)


def _load_encoder(folder, dtype, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModel.from_pretrained(folder, dtype=dtype).to(device)

    def embed(texts):
        inputs = tokenizer(texts, padding=True, return_tensors="pt").to(device)
        mask = inputs.attention_mask.unsqueeze(-1)
        states = model(**inputs).last_hidden_state.float()
        return (states * mask).sum(dim=1) / mask.sum(dim=1)

    def run(requests):
        texts = [request["input"] for request in requests]
        order = np.argsort([len(text) for text in texts])
        batches = [order[start : start + _EMBEDDING_BATCH] for start in range(0, len(order), _EMBEDDING_BATCH)]
        vectors = torch.cat([embed([texts[number] for number in batch]) for batch in batches]).cpu().numpy()
        return list(vectors[np.argsort(order)])

    return run


def _load_pipeline(folder, dtype, device):
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder, torch_dtype=dtype).to(device)
    pipeline.set_progress_bar_config(disable=True)

    def run(requests):
        shared = {name: value for name, value in requests[0].items() if name not in ("prompt", "seed")}
        extra_params = shared.pop("extra_params", {})
        with _noise_in_float32():
            [outputs] = pipeline(
                prompt=[request["prompt"] for request in requests],
                generator=[torch.Generator().manual_seed(request["seed"]) for request in requests],
                output_type="pil",
                **shared,
                **extra_params,
            ).values()
        return [np.asarray(output) for output in outputs]

    return run


def _noise_in_float32():
    """Make `torch.randn` draw in float32 and cast, as omni-core does.

    In some versions of torch, a seed gives other values in half precision, and so another picture.
    """
    randn = torch.randn

    def draw_and_cast(*args, dtype=None, **kwargs):
        return randn(*args, dtype=torch.float32, **kwargs).to(dtype or torch.get_default_dtype())

    return switched(torch, randn=draw_and_cast)
