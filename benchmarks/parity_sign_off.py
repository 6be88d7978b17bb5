"""What signing off a set of prompts costs, beside running them on both sides. The times include loading.

The plain way gives all the prompts to each side in one call, so it has the engine's batches and its prefix cache.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from itertools import islice, product
from pathlib import Path

import psutil
from harness import Report

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
OMNI = Path(sys.executable).with_name("omni")
FLAGS = ["--temperature", "0", "--max-tokens", "32"]
_TASKS = [
    "Explain",
    "Write a short poem about",
    "Give three facts about",
    "Describe for a child",
    "Ask a question about",
]
_TOPICS = ["tides", "bread", "volcanoes", "chess", "vaccines", "bicycles", "glaciers", "bees", "inflation", "rainbows"]
_STYLES = ["", " Be brief.", " Use plain words.", " Begin with an example.", " Be formal.", " Be funny."]


def write_prompts(path, count):
    prompts = [f"{task} {topic}.{style}" for style, task, topic in islice(product(_STYLES, _TASKS, _TOPICS), count)]
    lines = (json.dumps([{"role": "user", "content": text}]) + "\n" for text in prompts)
    path.write_text("".join(lines))
    return path


def run(*arguments):
    """The seconds that a command takes, and the most MiB that it and its children have had resident."""
    started = time.perf_counter()
    peak = 0
    with psutil.Popen([OMNI, *map(str, arguments)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = max(peak, sum(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            except psutil.NoSuchProcess:
                continue
            time.sleep(0.2)
    assert process.returncode == 0, arguments
    return time.perf_counter() - started, peak / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidates", nargs="+", default=["cpu/bfloat16", "sim/bfloat16"])
    parser.add_argument("--larger", type=int, default=300, help="The size of the set whose memory is compared.")
    options = parser.parse_args()
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        prompts = write_prompts(Path(folder, "prompts.jsonl"), 100)

        def run_plainly(target):
            platform, dtype = target.split("/")
            where = ["--platform", platform, "--dtype", dtype]
            return run("chat", MODEL, *where, *FLAGS, "--file", prompts, "-o", Path(folder, "replies.jsonl"))[0]

        def sign_off(candidate, file):
            sides = ["--reference", "cpu/float32", "--candidate", candidate]
            return run("parity", "run", MODEL, *sides, *FLAGS, "--file", file, "--html", Path(folder, "report.html"))

        reference_seconds = run_plainly("cpu/float32")
        peaks = []
        for candidate in options.candidates:
            plain = reference_seconds + run_plainly(candidate)
            seconds, peak = sign_off(candidate, prompts)
            peaks.append(peak)
            notes = f"{seconds:.0f} s against {plain:.0f} s"
            report.add(f"100 prompts on {candidate}: time to sign off", seconds / plain, at_most=4, notes=notes)
        _, peak = sign_off(options.candidates[0], write_prompts(Path(folder, "more.jsonl"), options.larger))
        notes = f"{peak:.0f} MiB against {peaks[0]:.0f} MiB"
        report.add(f"Memory for {options.larger} prompts, over that for 100", peak / peaks[0], at_most=1.1, notes=notes)
    report.finish()


if __name__ == "__main__":
    main()
