"""Compares omni-core's speed with stock diffusers' on Flux and Wan, at a middle size with random weights."""

import argparse
import statistics
import tempfile
from pathlib import Path

from harness import Report, race, speedup

SHARED = {"prompt": "a cat on a roof", "num_inference_steps": 4}
FIELDS = {"flux": {"width": 64, "height": 64}, "wan": {"width": 128, "height": 128, "num_frames": 9}}
TEXT_LENGTH = {"max_sequence_length": 64}


def flux():
    from omni_diffusers import tiny

    pipeline = tiny.flux()
    sizes = {"num_layers": 3, "num_single_layers": 6, "num_attention_heads": 12, "attention_head_dim": 64}
    config = {name: value for name, value in pipeline.transformer.config.items() if not name.startswith("_")}
    pipeline.transformer = type(pipeline.transformer).from_config(config, **sizes, axes_dims_rope=(16, 24, 24))
    return pipeline


def wan():
    from omni_diffusers import tiny

    return tiny.wan(num_layers=8, num_attention_heads=12, attention_head_dim=64, ffn_dim=3072)


def stock(folder, name):
    """Load stock diffusers. Return a function that makes `count` outputs, one after another."""
    import diffusers
    import torch

    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)
    pipeline.set_progress_bar_config(disable=True)

    def run(count):
        for seed in range(count):
            pipeline(**SHARED, **FIELDS[name], **TEXT_LENGTH, generator=torch.Generator().manual_seed(seed))

    return run


def ours(folder, name, tuned, quantization=None):
    """Load omni-core. Return a function that makes `count` outputs, as that many requests at once."""
    from omni_core import Omni

    omni = Omni(folder, platform="cpu", tuned=tuned, quantization=quantization)
    fields = {**SHARED, **FIELDS[name], "extra_params": TEXT_LENGTH}
    return lambda count: len(omni.generate([{"seed": seed} for seed in range(count)], **fields))


def main():
    from omni_diffusers.tiny import save_tiny

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    report = Report()
    for build in (flux, wan):
        with tempfile.TemporaryDirectory() as folder:
            model = (save_tiny(build, Path(folder)), build.__name__)
            entries = {
                "stock": (stock, model, (1,)),
                "one request": (ours, (*model, True), (1,)),
                "one request, tuned=False": (ours, (*model, False), (1,)),
                "4 at once, for each": (ours, (*model, True), (4,)),
            }
            _, times = race(entries, rounds)
        for label, count, target in [
            ("one request", 1, 0.97),
            ("one request, tuned=False", 1, None),
            ("4 at once, for each", 4, None),
        ]:
            ratio, spread = speedup(times["stock"], [seconds / count for seconds in times[label]])
            notes = f"{spread}; stock takes {statistics.median(times['stock']):.1f} s"
            report.add(f"{build.__name__}, {label}", ratio, at_least=target, notes=notes)
    report.finish()


if __name__ == "__main__":
    main()
