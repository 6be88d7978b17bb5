"""Runs one check in a process of its own, so that a crash or a hang costs only that check."""

import faulthandler
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import tempfile
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

from hardware_report.context import Check, Context, Options, SkipError
from hardware_report.results import CheckResult, Status
from omni_core.sdk import describe, load_plugins

_LOG_CHARACTERS = 6000  # of a failed check's output, counted from the end
_KILL_SECONDS = 10  # a process that is stuck in a driver may never end
_RESULT_FILE = "result.json"


def run_check(check: Check, options: Options) -> CheckResult:
    """Run a check, and return its result, however it ends."""
    started = time.monotonic()
    with tempfile.TemporaryDirectory(prefix="omni-report-") as folder:
        context = Context(options, Path(folder))
        context.log_file.touch()
        problem = _run_process(check, context)
        if problem:
            result = CheckResult(name=check.name, about=check.about, status="failed", summary=problem)
        else:
            result = CheckResult.model_validate_json((context.folder / _RESULT_FILE).read_bytes())
        result.rows = context.rows()
        if result.status == "failed":
            log = context.log_file.read_text(encoding="utf-8", errors="replace")
            result.log = log[-_LOG_CHARACTERS:]
    result.seconds = round(time.monotonic() - started, 1)
    return result


def _run_process(check: Check, context: Context) -> str | None:
    """Run the check's process. Return what went wrong with it, or None if it ended well and left a result."""
    time_limit = context.options.time_limit or check.time_limit
    process = multiprocessing.get_context("spawn").Process(target=_child_main, args=(check, context, time_limit))
    process.start()
    try:
        has_ended = multiprocessing.connection.wait([process.sentinel], time_limit)
    finally:
        # Whatever the check has started would otherwise keep the device's memory from the next one.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(process.pid, signal.SIGKILL)
        process.kill()  # in case it has not made its group yet
        process.join(_KILL_SECONDS)

    if not has_ended:
        return f"it was stopped after {time_limit:g} s; --time-limit allows more"
    if process.exitcode < 0:
        return f"its process crashed: {signal.strsignal(-process.exitcode)}"
    if process.exitcode > 0 or not (context.folder / _RESULT_FILE).exists():
        return f"its process exited early, with status {process.exitcode}"
    return None


def _child_main(check: Check, context: Context, time_limit: float) -> None:
    os.setsid()  # it now leads a process group, which can be ended as a whole
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with context.log_file.open("ab") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    sys.stdout.reconfigure(line_buffering=True)
    # After a crash or a hang, the log then says where each thread was.
    faulthandler.enable()
    faulthandler.dump_traceback_later(0.95 * time_limit)
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    os.environ["TMPDIR"] = tempfile.tempdir = str(context.folder)  # so that a killed check leaves no files

    status, summary = _call(check, context)
    result = CheckResult(name=check.name, about=check.about, status=status, summary=summary)
    (context.folder / _RESULT_FILE).write_text(result.model_dump_json(), encoding="utf-8")


def _call(check: Check, context: Context) -> tuple[Status, str]:
    """Call the check's function, and return its status and summary."""
    try:
        load_plugins()  # some of their hooks must run before torch is imported
        status, summary = "passed", check.run(context)
    except SkipError as reason:
        status, summary = "skipped", str(reason)
    except Exception as error:
        traceback.print_exc()
        return "failed", describe(error)
    failures = [f"{row.name}: {row.text}" for row in context.rows() if row.passed is False]
    if len(failures) > 1:
        return "failed", f"{failures[0]} (and {len(failures) - 1} more)"
    if failures:
        return "failed", failures[0]
    return status, summary


def _end_with_parent() -> None:
    """End this process group once the report's process has gone, even if that was killed outright."""
    multiprocessing.parent_process().join()
    os.killpg(os.getpid(), signal.SIGKILL)
