import io
import subprocess
import sys
import time
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import pytest

from omni_core.cli import main
from omni_core.sdk import switched

OMNI = str(Path(sys.executable).with_name("omni"))


def drain(engine):
    """The results by id, each checked to come only once."""
    results = []
    while engine.has_unfinished():
        results += engine.step()
    by_id = {result.request_id: result for result in results}
    assert len(by_id) == len(results)
    return by_id


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def omni(*arguments, **options):
    return subprocess.run([OMNI, *map(str, arguments)], capture_output=True, text=True, **options)


def python(code, *arguments, **options):
    done = subprocess.run([sys.executable, "-c", code, *map(str, arguments)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done


def omni_in_process(*arguments):
    """Run a command as `omni` does, but in this process, which saves importing torch again."""
    with (
        switched(sys, argv=["omni", *map(str, arguments)]),
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        pytest.raises(SystemExit) as stop,
    ):
        main()
    return subprocess.CompletedProcess(arguments, stop.value.code or 0, stdout.getvalue(), stderr.getvalue())


def stepped_down(name, reason=""):
    """How the log says that a fast path is off."""
    return f"the fast path {name!r} is off, so slower code runs: {reason}"
