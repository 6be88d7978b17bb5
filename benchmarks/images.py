"""Compares omni-core's speed, memory and pictures with stock diffusers' on google/ddpm-cifar10-32, both in float32."""

import argparse
import statistics

import numpy as np
from harness import Report, matmul_peak, race, speedup

MODEL = "google/ddpm-cifar10-32"
GFLOP_PER_STEP = 12.1  # of one picture, with direct convolutions


def stock(steps):
    """Load stock diffusers. Return a function that makes `count` pictures, in batches of `batch_size`."""
    import torch
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(MODEL)
    pipeline.set_progress_bar_config(disable=True)

    def run(count, batch_size):
        generators = [torch.Generator().manual_seed(seed) for seed in range(count)]
        batches = [generators[first : first + batch_size] for first in range(0, count, batch_size)]
        outputs = [pipeline(batch_size, batch, num_inference_steps=steps) for batch in batches]
        return np.stack([image for output in outputs for image in output.images])

    return run


def ours(steps):
    """Load omni-core. Return a function that makes `count` pictures, as that many requests at once."""
    from omni_core import ImageRequest, Omni

    omni = Omni(MODEL, platform="cpu", dtype="float32")

    def run(count):
        results = omni.generate([ImageRequest(seed=seed, num_inference_steps=steps) for seed in range(count)])
        return np.stack([result.images[0] for result in results])

    return run


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    steps = (options.steps,)
    sides, times = race(
        {
            "stock 1": (stock, steps, (1, 1)),
            "ours 1": (ours, steps, (1,)),
            "stock 8 in turn": (stock, steps, (8, 1)),
            "ours 8": (ours, steps, (8,)),
            "stock 8": (stock, steps, (8, 8)),
        },
        options.rounds,
    )
    report = Report()
    peak = matmul_peak()
    for baseline, label, target in [
        ("stock 1", "ours 1", 1.5),
        ("stock 8 in turn", "ours 8", 1.8),
        ("stock 8", "ours 8", 1.15),
    ]:
        ratio, spread = speedup(times[baseline], times[label])
        stock_ms = statistics.median(times[baseline]) / options.steps * 1e3
        our_ms = statistics.median(times[label]) / options.steps * 1e3
        report.add(
            f"Speed, {label} / {baseline}",
            ratio,
            at_least=target,
            notes=f"{spread}; {our_ms:.0f} / {stock_ms:.0f} ms a step",
        )
    for count in (1, 8):
        mine = sides[f"ours {count}"]
        theirs = sides[f"stock {count}"]
        notes = f"{mine.peak_mib:.0f} / {theirs.peak_mib:.0f} MiB"
        report.add(f"Peak memory, batch of {count}", mine.peak_mib / theirs.peak_mib, at_most=1.2, notes=notes)
        report.add(f"Grey levels off, batch of {count}", np.abs(mine.value.astype(int) - theirs.value).max(), at_most=1)
        rate = GFLOP_PER_STEP * count * options.steps / statistics.median(times[f"ours {count}"])
        report.add(f"Share of matmul peak, batch of {count}", rate / peak, notes=f"{rate:.0f} of {peak:.0f} GFLOP/s")
    report.finish()


if __name__ == "__main__":
    main()
