"""Measures the peak of host memory while a model of 2 GB loads onto the simulated device.

That device's memory is host memory, so a load that holds nothing else peaks at 1.0 times the size of the weights.
"""

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import psutil
from harness import Contender, Report, peak_memory_mib


class Model(NamedTuple):
    """A model to load. Its functions run in other processes, so that this one stays small."""

    save: Callable[[Path], None]  # writes a checkpoint of about 2 GB in bfloat16 to a folder
    import_libraries: Callable[[], None]  # what it imports is not counted
    settings: dict[str, object]


def save_language_model(folder):
    """Llama 3.2 1B, with 12 of its 16 layers."""
    from omni_transformers import tiny

    sizes = {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 12}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8, "head_dim": 64}
    tiny.save_language_model(
        "llama", folder, **sizes, **heads, tie_word_embeddings=True, initializer_range=0.02, dtype="bfloat16"
    )


def import_for_language_model():
    import transformers.models.llama.modeling_llama  # noqa: F401


def save_pipeline(folder):
    """Flux at its real width: two of its transformer's 57 blocks, and one of T5-XXL's 24 layers."""
    import diffusers
    import torch
    import transformers

    from omni_diffusers import tiny

    pipeline = tiny.flux().to(torch.bfloat16)
    torch.set_default_dtype(torch.bfloat16)
    t5_sizes = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": 1, "feed_forward_proj": "gated-gelu"}
    pipeline.text_encoder_2 = transformers.T5EncoderModel(transformers.T5Config(**t5_sizes))
    pipeline.transformer = diffusers.FluxTransformer2DModel(
        in_channels=16, num_layers=2, num_single_layers=0, pooled_projection_dim=32, guidance_embeds=True
    )
    pipeline.save_pretrained(folder)


def import_for_pipeline():
    import diffusers.pipelines.flux.pipeline_flux  # noqa: F401

    import omni_diffusers.prepare.preparer
    import omni_diffusers.run.runner  # noqa: F401


MODELS = {
    "language model": Model(save_language_model, import_for_language_model, {"max_num_seqs": 1}),
    "pipeline": Model(save_pipeline, import_for_pipeline, {}),
}


def saver(model):
    return model.save


def loader(model):
    """Return a function that loads the model, and says how many bytes that took at its peak."""
    import omni_sim.backend  # noqa: F401
    from omni_core import Omni

    model.import_libraries()
    baseline = psutil.Process().memory_info().rss

    def run(folder, dtype):
        Omni(folder, platform="sim", dtype=dtype, **model.settings).close()
        return peak_memory_mib() * 2**20 - baseline

    return run


def measure(name, model, folder, report):
    with Contender(saver, model) as contender:
        contender.time(folder)
    size = sum(path.stat().st_size for path in folder.rglob("*.safetensors"))
    for dtype, how in [("auto", "as stored"), ("float16", "cast to float16")]:
        with Contender(loader, model) as contender:
            contender.time(folder, dtype)
        notes = f"{size / 1e9:.2f} GB of weights"
        report.add(f"{name}, {how}: peak of host memory / weights", contender.value / size, at_most=1.3, notes=notes)


def main():
    report = Report()
    for name, model in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            measure(name, model, Path(folder), report)
    report.finish()


if __name__ == "__main__":
    main()
