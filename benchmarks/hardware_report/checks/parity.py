"""Records a request on the CPU and checks it on the device, with the command `omni parity`."""

import json
import multiprocessing
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from hardware_report.context import OMNI_COMMAND, Context
from hardware_report.models.workloads import parity_request
from omni_core.cli import main as omni_main
from omni_core.sdk import switched

_PASSING_VERDICTS = ("identical", "rounding")


def check_parity(name: str, context: Context) -> str:
    """This process is the reference. It never opens the device, or diffusers might call a vendor's ops on the CPU."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other_process:
        other_process.submit(_require_device, context).result()
    from hardware_report.models.building import save_model

    options = context.options
    model = context.folder / "model"
    context.add("Model", save_model(name, model, options.size, options.dtype, for_parity=True))
    request = json.dumps(parity_request(name, options.size))
    context.add("Request", request)
    request_file = context.folder / "request.jsonl"
    request_file.write_text(request + "\n")

    recording = context.folder / "reference.parity"
    started = time.monotonic()
    _omni_here("parity", "record", model, "--on", "cpu/float32", "--no-tuned", "--file", request_file, "-o", recording)
    seconds = time.monotonic() - started
    context.add("Reference", f"the CPU with torch's own kernels, recorded in {seconds:.0f} s", seconds=seconds)

    report_file = context.folder / "parity.json"
    arguments = ["parity", "check", recording, "--on", f"{options.platform}/{options.dtype}", "--json", report_file]
    done = subprocess.run([*OMNI_COMMAND, *arguments], cwd=context.folder, stdout=subprocess.PIPE, text=True)
    if not report_file.exists():
        raise RuntimeError(f"`omni parity check` ended with status {done.returncode}; the log says why")
    return _add_findings(context, json.loads(report_file.read_text()), done.stdout.strip())


def _require_device(context: Context) -> None:
    context.require_dtype(*context.open_device())


def _omni_here(*arguments: object) -> None:
    """Run the `omni` command in this process, which has imported the model libraries already."""
    with switched(sys, argv=["omni", *map(str, arguments)]):
        try:
            omni_main()
        except SystemExit as ending:
            if ending.code:
                raise RuntimeError(f"the reference ended with status {ending.code}; the log says why") from None


def _add_findings(context: Context, report: dict, text: str) -> str:
    """Add the verdict with its causes, and then the command's whole text. Return the verdict."""
    [case] = report["cases"]
    parts = [f"{report['verdict']}, with a largest relative error of {case['gap']:.1e}"]
    for cause in report["causes"]:
        place = cause["op"] or cause["module"]
        parts.append(f"{cause['kind']} in {place}" if place else cause["kind"])
    verdict = "; ".join(parts)
    context.add("Verdict", verdict, passed=report["verdict"] in _PASSING_VERDICTS, gap=case["gap"])
    context.add("In full", text)
    return verdict
