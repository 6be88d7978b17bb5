"""Runs a tiny model on the untuned CPU, to give the outputs that a device's are compared with.

Importing a vendor's extension can change how torch and the model libraries compute, on the CPU too. So for a platform
that has one, the model runs in a child process from which the extension is hidden. Importing this loads no torch.
"""

import os
import pickle
import subprocess
import sys
import weakref
from collections.abc import Mapping, Sequence
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import NamedTuple

from omni_core.errors import SetupError, describe
from omni_core.omni import Omni
from omni_core.result import Output
from omni_core.startup.family_settings import usable_keywords
from omni_core.startup.registry import Registry

Requests = Sequence[Mapping[str, object]]

# `multiprocessing` is not used to start the child, because it would run the user's script again there.
_COMMAND = [sys.executable, "-P", "-c", "from omni_core.testing.reference import main; main()"]
_TIMEOUT_SECONDS = 600


class _Answer(NamedTuple):
    """What the child sends back. With neither outputs nor an error, it could not unpickle what it was sent."""

    outputs: list[Output] | None = None
    error: str | None = None


def generate(omni: Omni, requests: Requests) -> list[Output]:
    """The outputs of all the requests, in one list."""
    outputs = []
    for result in omni.generate(requests):
        outputs += result.outputs
    return outputs


def _generate_on_cpu(folder: str, plugins: list[object], requests: Requests) -> list[Output]:
    keywords = usable_keywords(folder, {"platform": "cpu", "tuned": False}, plugins)  # variables hold here too
    with Omni(folder, plugins=plugins, **keywords) as omni:
        return generate(omni, requests)


class CpuReference:
    """Gives the CPU's outputs. One child serves every model, from the first call until `close`."""

    def __init__(self, torch_extension: str | None, plugins: list[object]) -> None:
        self._torch_extension = torch_extension
        self._plugins = plugins
        self._child: _Child | None = None

    def generate(self, folder: str, requests: Requests) -> tuple[list[Output], str | None]:
        """The outputs of a model, and a remark if they had to be computed beside the extension."""
        if self._torch_extension is None:
            return _generate_on_cpu(folder, self._plugins, requests), None
        answer = self._ask_child(self._torch_extension, folder, requests)
        if answer.error:
            raise SetupError(answer.error)
        if answer.outputs is not None:
            return answer.outputs, None
        remark = f"the CPU ran beside {self._torch_extension}, as the plugins or requests cannot go to another process"
        return _generate_on_cpu(folder, self._plugins, requests), remark

    def close(self) -> None:
        if self._child:
            self._child.stop()
            self._child = None

    def _ask_child(self, torch_extension: str, folder: str, requests: Requests) -> _Answer:
        try:
            job = pickle.dumps((folder, self._plugins, requests))
        except Exception:
            return _Answer()
        if self._child is None:
            self._child = _Child(hidden_module=torch_extension)
        try:
            return self._child.ask(job)
        except BaseException:
            self.close()  # its answer may still come, and would be taken for the next model's
            raise


class _Child:
    """A process that runs `main`. It is stopped at the latest when this object is dropped."""

    def __init__(self, hidden_module: str) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [*_COMMAND, str(theirs.fileno()), hidden_module],
                env={**os.environ, "TORCH_DEVICE_BACKEND_AUTOLOAD": "0"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that Ctrl-C reaches only the parent
            )
        self.stop = weakref.finalize(self, _stop, self._process, self._connection)

    def ask(self, job: bytes) -> _Answer:
        try:
            self._connection.send((sys.path, job))
            if not self._connection.poll(_TIMEOUT_SECONDS):
                raise SetupError(f"its process gave no answer within {_TIMEOUT_SECONDS} s")
            return self._connection.recv()
        except (EOFError, OSError):
            raise SetupError(f"its process ended with exit status {self._process.wait()}") from None


def _stop(process: subprocess.Popen[bytes], connection: Connection) -> None:
    process.kill()
    process.wait()
    connection.close()


def main() -> None:
    """The child's entry point. It answers until the parent is gone."""
    descriptor, hidden_module = sys.argv[1:]
    sys.modules[hidden_module] = None  # type: ignore[assignment]  # this makes importing it raise ImportError
    with Connection(int(descriptor)) as connection, suppress(EOFError, BrokenPipeError):
        while True:
            sys.path[:], job = connection.recv()
            connection.send(_answer(job))


def _answer(job: bytes) -> _Answer:
    Registry()  # its hooks must run before torch is imported, which unpickling may do
    try:
        folder, plugins, requests = pickle.loads(job)
    except Exception:  # such as for a class that the parent's own script defines
        return _Answer()
    try:
        return _Answer(outputs=_generate_on_cpu(folder, plugins, requests))
    except Exception as error:
        return _Answer(error=describe(error))
