"""Embeddings against sentence-transformers, on all-MiniLM-L6-v2; and how time and memory grow with the items."""

import argparse
import os
import random
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
from harness import Report, race, speedup

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = "the a river city old light people walk under market winter music small find between house open long rain"


def texts(count, longest=200):
    """From 4 words to `longest`, evenly on a log scale: queries, sentences and passages."""
    chance = random.Random(0)
    lengths = (round(4 * (longest / 4) ** chance.random()) for _ in range(count))
    return [" ".join(chance.choices(WORDS.split(), k=length)) for length in lengths]


def stock(dtype):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype}).encode


def ours(dtype):
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu", dtype=dtype)
    return lambda inputs: np.stack([result.embedding for result in omni.embed(inputs)])


def repeated(calls):
    """A short call is timed as the mean of many, to meet as much of the machine's noise as a long one."""
    embed = ours("float32")
    return lambda inputs: [len(embed(inputs)) for _ in range(calls)]


def command_peak_mib(count):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "texts.txt")
        file.write_text("\n".join(texts(count, 8)))
        command = [Path(sys.executable).with_name("omni"), "embed", MODEL, file, "--platform", "cpu"]
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=subprocess.DEVNULL).pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds, report = parser.parse_args().rounds, Report()
    for dtype, inputs in [("float32", texts(512)), ("float32", texts(128)), ("bfloat16", texts(512))]:
        contenders, times = race({build.__name__: (build, (dtype,), (inputs,)) for build in (stock, ours)}, rounds)
        ratio, spread = speedup(times["stock"], times["ours"])
        rates = " / ".join(f"{len(inputs) / statistics.median(times[name]):.0f}" for name in ("ours", "stock"))
        gap = np.abs(contenders["ours"].value - contenders["stock"].value).max()
        notes = f"{spread}; {rates} texts/s; vectors within {gap:.0e}"
        report.add(
            f"{dtype}, {len(inputs)} texts, against encode",
            ratio,
            at_least=2.5 if dtype == "float32" else None,
            notes=notes,
        )
    short = texts(1000, 8)  # short, so that the engine's own time shows
    _, times = race({count: (repeated, (10 // count,), (short * count,)) for count in (1, 10)}, rounds)
    ratio, spread = speedup(times[10], [seconds / 10 for seconds in times[1]])
    report.add("Time of 10,000 texts / 1,000", ratio, at_most=11, notes=spread)
    small, large = command_peak_mib(4_000), command_peak_mib(40_000)
    report.add("Memory of omni embed, 40,000 lines / 4,000", large / small, at_most=1.05, notes=f"{large:.0f} MiB")
    report.finish()


if __name__ == "__main__":
    main()
