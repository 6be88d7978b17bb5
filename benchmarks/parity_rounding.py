"""Asks parity where bfloat16's rounding comes from, in a Flux of the real width with random weights.

It must name modules that remove half of the error in float32, or say that the error is spread evenly.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from hardware_report.models.building import save_model
from harness import Report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--candidate", default="cpu/bfloat16")
    parser.add_argument("--side", default="128", help="Of the picture, in pixels.")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        model, file = Path(folder, "flux"), Path(folder, "report.json")
        print(save_model("flux", model, "full", "bfloat16", for_parity=True), flush=True)
        sides = ["--reference", "cpu/float32", "--candidate", options.candidate]
        request = [
            "--prompt",
            "a red fox",
            "--seed",
            "0",
            "--steps",
            "4",
            "--width",
            options.side,
            "--height",
            options.side,
        ]
        omni = Path(sys.executable).with_name("omni")
        subprocess.run([omni, "parity", "run", model, *sides, *request, "--budget", "psnr=45", "--json", file])
        source = json.loads(file.read_bytes())["rounding"]
    report = Report()
    removed = 1 - source["error_after"] / source["error_before"]
    least = None if source["is_spread_evenly"] else 0.5
    report.add("Share of the error that float32 removes", removed, at_least=least, notes=", ".join(source["modules"]))
    report.finish()


if __name__ == "__main__":
    main()
