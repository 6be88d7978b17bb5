"""What recording and checking cost beside a plain run. Loading is not counted.

Recording is measured on ddpm-cifar10-32. Checking is also measured on Flux and Wan at a middle size, with random
weights, at two numbers of tokens.
"""

import argparse
import tempfile
from pathlib import Path

import pipelines
from harness import Report, race, speedup

DDPM = "google/ddpm-cifar10-32"
BUDGET = 2 * 10**8
REQUEST = {"seed": 0, "num_inference_steps": 20}
_TEXT = {"prompt": "a cat", "extra_params": {"max_sequence_length": 16}}
# Each model's sizes, by their number of tokens.
SIZES = {
    "flux": {64: {"width": 32, "height": 32}, 256: {"width": 64, "height": 64}},
    "wan": {64: {"width": 128, "height": 128, "num_frames": 1}, 256: {"width": 128, "height": 128, "num_frames": 13}},
}


def plain(model, request):
    from omni_core import Omni

    omni = Omni(model, platform="cpu")
    return lambda: len(omni.generate(request))


def record(model, request, path):
    from omni_parity.capture.stored.recording import save
    from omni_parity.target import Target

    target = Target(model, platform="cpu")

    def record_to_file():
        save(target.record([(request, {})], BUDGET), path, BUDGET)
        return path.stat().st_size

    return record_to_file


def check(model, path, op):
    """With a fault planted in an op, the check does all of its work."""
    from torch.nn import functional as F

    from omni_parity.capture.stored.recording import load
    from omni_parity.target import Target

    target = Target(model, platform="cpu")
    original = getattr(F, op)
    setattr(F, op, lambda *args, **kwargs: original(*args, **kwargs) * 1.01)
    return lambda: [(cause.op, cause.gap_closed > 0.9) for cause in target.check(load(path)).causes]


def measure(model, request, op, rounds):
    """The contenders and their times, for a plain run, a recording, and a check that finds and proves a fault."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "recording")
        entries = {
            "plain": (plain, (model, request), ()),
            "record": (record, (model, request, path), ()),
            "check": (check, (model, path, op), ()),
        }
        contenders, times = race(entries, rounds)
    assert contenders["check"].value == [(op, True)], contenders["check"].value
    return contenders, times


def measure_ddpm(report, rounds):
    contenders, times = measure(DDPM, REQUEST, "group_norm", rounds)
    report.add("ddpm: the recording, MB", contenders["record"].value / 1e6, at_most=20)
    for name, limit in (("record", 3), ("check", 15)):
        ratio, spread = speedup(times[name], times["plain"])
        report.add(f"ddpm: time to {name}", ratio, at_most=limit, notes=spread)
        report.add(f"ddpm: memory to {name}", contenders[name].peak_mib / contenders["plain"].peak_mib, at_most=2)


def measure_sizes(report, name, rounds):
    from omni_diffusers.tiny import save_tiny

    ratios = []
    with tempfile.TemporaryDirectory() as folder:
        model = str(save_tiny(getattr(pipelines, name), Path(folder)))
        for tokens, size in SIZES[name].items():
            _, times = measure(model, REQUEST | _TEXT | size, "scaled_dot_product_attention", rounds)
            ratio, spread = speedup(times["check"], times["plain"])
            ratios.append(ratio)
            notes = f"{spread}; a plain run takes {min(times['plain']):.1f} s"
            report.add(f"{name}, {tokens} tokens: time to check", ratio, at_most=8, notes=notes)
    report.add(f"{name}: that ratio at four times the tokens, over the first", ratios[1] / ratios[0], at_most=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--models", nargs="+", default=["ddpm", *SIZES], choices=["ddpm", *SIZES])
    options = parser.parse_args()
    report = Report()
    for name in options.models:
        if name == "ddpm":
            measure_ddpm(report, options.rounds)
        else:
            measure_sizes(report, name, options.rounds)
    report.finish()


if __name__ == "__main__":
    main()
