"""Measures the time and memory of computing a GPU's noise on the host, against `torch.randn`."""

from harness import Report, peak_memory_mib, race, speedup

COUNT = 10_000_000


def drawer(generator_device):
    """Return a function that draws values, and says how many MiB that took beyond the values themselves."""
    from omni_core import get_platform

    source = get_platform("cpu").noise(0, generator_device)
    source.randn([1000])  # so that what the first draw imports is not counted
    mib_before = peak_memory_mib()

    def run(count):
        source.randn([count])
        result_mib = count * 4 / 2**20
        return peak_memory_mib() - mib_before - result_mib

    return run


def main():
    entries = {
        "torch": (drawer, ("host",), (COUNT,)),
        "ours": (drawer, ("cuda-h100",), (COUNT,)),
        "ours, 10 times as many": (drawer, ("cuda-h100",), (10 * COUNT,)),
    }
    contenders, times = race(entries, rounds=7)
    report = Report()
    slowdown, spread = speedup(times["ours"], times["torch"])
    report.add("Time for 10 million values, cuda-h100 / torch.randn", slowdown, at_most=10, notes=spread)
    for label in ("ours", "ours, 10 times as many"):
        report.add(f"MiB beyond the result, {label}", contenders[label].value, at_most=16)
    report.finish()


if __name__ == "__main__":
    main()
