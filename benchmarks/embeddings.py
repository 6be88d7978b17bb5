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
from harness import Contender, Report, matmul_peak, race, speedup

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SHORT = 40  # words in the longest of the short texts
WORDS = "the a river city old light people walk under market winter music small find between house open long rain"


def texts(count, longest=200):
    """Make texts of 4 to `longest` words, spread evenly on a log scale, like queries, sentences and passages."""
    generator = random.Random(0)
    made = []
    for _ in range(count):
        length = round(4 * (longest / 4) ** generator.random())
        made.append(" ".join(generator.choices(WORDS.split(), k=length)))
    return made


def stock(dtype):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(MODEL, device="cpu", model_kwargs={"dtype": dtype}).encode


def ours(dtype, quantization=None):
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu", dtype=dtype, quantization=quantization)
    return lambda inputs: np.stack([result.embedding for result in omni.embed(inputs)])


def repeated(num_calls):
    """Make the same call several times. A short call then meets as much of the machine's noise as a long one."""
    embed = ours("float32")
    return lambda inputs: [len(embed(inputs)) for _ in range(num_calls)]


def command_peak_mib(num_lines):
    """Return the peak memory of `omni embed` on a file of short lines."""
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "texts.txt")
        file.write_text("\n".join(texts(num_lines, longest=8)))
        command = [Path(sys.executable).with_name("omni"), "embed", MODEL, file, "--platform", "cpu"]
        process = subprocess.Popen(command, stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        return usage.ru_maxrss / 1024


def compare_with_stock(report, dtype, num_texts, rounds):
    inputs = texts(num_texts)
    entries = {build.__name__: (build, (dtype,), (inputs,)) for build in (stock, ours)}
    contenders, times = race(entries, rounds)
    ratio, spread = speedup(times["stock"], times["ours"])
    rates = {name: num_texts / statistics.median(seconds) for name, seconds in times.items()}
    difference = np.abs(contenders["ours"].value - contenders["stock"].value).max()
    notes = f"{spread}; {rates['ours']:.0f} / {rates['stock']:.0f} texts/s; vectors within {difference:.0e}"
    report.add(f"{dtype}, {num_texts} texts, against encode", ratio, notes=notes)


def count_operations(inputs):
    """The floating-point operations of the encoder's linear layers and attention, with no padding."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(MODEL)
    lengths = np.array([len(ids) for ids in transformers.AutoTokenizer.from_pretrained(MODEL)(inputs)["input_ids"]])
    width = config.hidden_size
    per_token = 2 * (4 * width**2 + 2 * width * config.intermediate_size)
    per_pair_of_tokens = 4 * width
    return config.num_hidden_layers * (per_token * lengths.sum() + per_pair_of_tokens * (lengths**2).sum())


def peak():
    return matmul_peak


def measure_share_of_peak(report, rounds):
    """The peak is measured again in each round, so that both meet the same load on the machine."""
    inputs = texts(1024, longest=SHORT)
    operations = count_operations(inputs)
    shares = []
    with Contender(ours, "float32") as embedder, Contender(peak) as multiplier:
        embedder.time(inputs)
        for _ in range(rounds):
            multiplier.time()
            seconds = embedder.time(inputs)
            shares.append(operations / seconds / 1e9 / multiplier.value)
    spread = f"{min(shares):.2f} to {max(shares):.2f}"
    notes = f"{spread}; {len(inputs) / seconds:.0f} texts/s; the peak is {multiplier.value:.0f} GFLOP/s"
    report.add("Short texts, share of the matmul peak", statistics.median(shares), at_least=0.7, notes=notes)


def measure_growth(report, rounds):
    """Check that ten times the texts take ten times as long, and that a longer file takes no more memory."""
    inputs = texts(1000, longest=8)  # short, so that the engine's own time shows
    entries = {"ten small calls": (repeated, (10,), (inputs,)), "one large call": (repeated, (1,), (inputs * 10,))}
    _, times = race(entries, rounds)
    small_call_times = [seconds / 10 for seconds in times["ten small calls"]]
    ratio, spread = speedup(times["one large call"], small_call_times)
    report.add("Time of 10,000 texts / 1,000", ratio, at_most=11, notes=spread)

    small = command_peak_mib(4_000)
    large = command_peak_mib(40_000)
    report.add("Memory of omni embed, 40,000 lines / 4,000", large / small, at_most=1.05, notes=f"{large:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    report = Report()
    compare_with_stock(report, "float32", 512, rounds)
    compare_with_stock(report, "float32", 128, rounds)
    compare_with_stock(report, "bfloat16", 512, rounds)
    measure_share_of_peak(report, rounds)
    measure_growth(report, rounds)
    report.finish()


if __name__ == "__main__":
    main()
