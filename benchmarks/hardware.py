"""Checks and measures omni-core on one device, and writes what it finds as one HTML file and one JSON file."""

import argparse
import signal
import sys
from pathlib import Path

from hardware_report.checks import CHECKS
from hardware_report.context import Options, is_accelerator
from hardware_report.report import make_report, select_checks

from omni_core import OmniError, get_platform

INTERRUPTED = 130


def positive_seconds(text):
    seconds = float(text)
    if not 0 < seconds <= 86_400:
        raise argparse.ArgumentTypeError(f"{text} is not a number of seconds between 0 and 86400")
    return seconds


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("platform", metavar="NAME[:INDEX]", help="the device, such as cuda, npu:1, cpu or sim")
    names = ", ".join(check.name for check in CHECKS)
    parser.add_argument("--only", nargs="+", metavar="CHECK", help=f"checks, or groups such as speed: {names}")
    parser.add_argument("--output", type=Path, default=Path("out"), help="the folder for the two files (default: out)")
    parser.add_argument("--size", choices=["full", "small"], help="of the models (default: full on an accelerator)")
    parser.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="for parity and speed (default: bfloat16 at the full size, float32 at the small one)",
    )
    parser.add_argument(
        "--time-limit", type=positive_seconds, metavar="SECONDS", help="for each check (default: its own)"
    )
    return parser


def choose_options(arguments):
    """Fill in the defaults that depend on the platform. This leaves the device alone, which may hang or crash."""
    platform = get_platform(arguments.platform.partition(":")[0])
    size = arguments.size or ("full" if is_accelerator(platform) else "small")
    dtype = arguments.dtype or ("bfloat16" if size == "full" else "float32")
    return Options(arguments.platform, size, dtype, arguments.time_limit)


def main():
    parser = make_parser()
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it ends the running check, as Ctrl-C does
    try:
        checks = select_checks(CHECKS, arguments.only)
        report = make_report(checks, choose_options(arguments), arguments.output)
    except (OmniError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    except KeyboardInterrupt:
        return INTERRUPTED
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
