"""A GPU's noise, computed on the host, beside `torch.randn`."""

import resource

from harness import Report, race, speedup

COUNT = 10_000_000


def drawer(stream):
    from omni_core import get_platform

    source = get_platform("cpu").noise(0, stream)
    source.randn([1000])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss

    def run(count):
        source.randn([count])
        return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 2**10 - count * 4 / 2**20

    return run


def main():
    entries = {
        "torch": ("host", COUNT),
        "ours": ("cuda-h100", COUNT),
        "ours, 10 times as many": ("cuda-h100", 10 * COUNT),
    }
    sides, times = race({label: (drawer, (stream,), (count,)) for label, (stream, count) in entries.items()}, rounds=7)
    report, (ratio, spread) = Report(), speedup(times["ours"], times["torch"])
    report.add("Time for 10 million values, cuda-h100 / torch.randn", ratio, at_most=10, notes=spread)
    for label in list(entries)[1:]:
        report.add(f"MiB beyond the result, {label}", sides[label].value, at_most=16)
    report.finish()


if __name__ == "__main__":
    main()
