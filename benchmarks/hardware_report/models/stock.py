"""Runs the report's requests with transformers and diffusers alone, as their own manuals would."""

from contextlib import contextmanager

import diffusers
import numpy as np
import torch
import transformers

_EMBEDDING_BATCH = 32  # the default of sentence-transformers


@contextmanager
def load_stock(name, folder, dtype, device):
    """Load a model, and give a function from a list of requests to an array for each."""
    load = {"chat": _load_chat, "embedding": _load_encoder}.get(name, _load_pipeline)
    with torch.inference_mode():
        yield load(folder, getattr(torch, dtype), device)


def _load_chat(folder, dtype, device):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, padding_side="left")
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).to(device)

    def run(requests):
        inputs = tokenizer([request["prompt"] for request in requests], padding=True, return_tensors="pt").to(device)
        lengths = [request["max_tokens"] for request in requests]
        sequences = model.generate(**inputs, max_new_tokens=max(lengths), do_sample=False)
        replies = sequences[:, inputs.input_ids.shape[1] :].cpu().numpy()
        return [reply[:length] for reply, length in zip(replies, lengths, strict=True)]

    return run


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
        [outputs] = pipeline(
            prompt=[request["prompt"] for request in requests],
            generator=[torch.Generator().manual_seed(request["seed"]) for request in requests],
            output_type="pil",
            **shared,
            **extra_params,
        ).values()
        return [np.asarray(output) for output in outputs]

    return run
