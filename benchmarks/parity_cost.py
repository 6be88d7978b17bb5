"""What recording and checking cost beside a plain run of ddpm-cifar10-32 at 20 steps. Loading is not counted."""

import argparse
import tempfile
from pathlib import Path

from harness import Report, race, speedup

MODEL = "google/ddpm-cifar10-32"
BUDGET = 2 * 10**8
REQUEST = {"seed": 0, "num_inference_steps": 20}


def plain():
    from omni_core import Omni

    omni = Omni(MODEL, platform="cpu")
    return lambda: len(omni.generate(REQUEST))


def record(path):
    from omni_parity.capture.recording import save
    from omni_parity.target import Target

    target = Target(MODEL, platform="cpu")

    def record_to_file():
        save(target.record([(REQUEST, {})], BUDGET), path, BUDGET)
        return path.stat().st_size

    return record_to_file


def check(path):
    from torch.nn import functional as F

    from omni_parity.capture.recording import load
    from omni_parity.target import Target

    target = Target(MODEL, platform="cpu")
    original = F.group_norm
    # With a fault planted, the check does all of its work.
    F.group_norm = lambda x, groups, weight, bias, eps: original(x, groups, weight, bias, 1e-3)
    return lambda: [cause.op for cause in target.check(load(path)).causes]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    report = Report()
    with tempfile.TemporaryDirectory() as folder:
        path = (Path(folder, "recording"),)
        entries = {"plain": (plain, (), ()), "record": (record, path, ()), "check": (check, path, ())}
        contenders, times = race(entries, parser.parse_args().rounds)
    assert contenders["check"].value == ["group_norm"]
    report.add("The recording, MB", contenders["record"].value / 1e6, at_most=20)
    for name, limit in (("record", 3), ("check", 15)):
        ratio, spread = speedup(times[name], times["plain"])
        report.add(f"Time to {name}", ratio, at_most=limit, notes=spread)
        report.add(f"Memory to {name}", contenders[name].peak_mib / contenders["plain"].peak_mib, at_most=2)
    report.finish()


if __name__ == "__main__":
    main()
