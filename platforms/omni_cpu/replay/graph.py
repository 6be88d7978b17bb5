"""Captures work on the CPU, for `Kernels.capture_graph`."""

from collections.abc import Callable
from functools import partial

from omni_cpu.replay.fusion import fuse
from omni_cpu.replay.modes import LiftedModes
from omni_cpu.replay.program import Function, build_program
from omni_cpu.replay.recorded_call import RecordedCall
from omni_cpu.replay.recorder import Recorder


def capture(work: Callable[[], object], fuses_ops: bool) -> Callable[[], None]:
    """Run the work, and return a function that runs its ops again on the same memory.

    The recording is made beneath the thread's torch modes. So it holds the kernels into which those turn each op.
    """
    recorder = Recorder()
    modes = LiftedModes()
    with modes:
        with recorder.recording(), modes.restored():
            work()
        functions = build_program(recorder.calls, fuse if fuses_ops else _run_each, partial(_run_live, modes))

    def launch() -> None:
        with modes:
            for function in functions:
                function()

    return launch


def _run_each(calls: list[RecordedCall]) -> list[Function]:
    return [call.run for call in calls]


def _run_live(modes: LiftedModes, call: RecordedCall) -> None:
    with modes.restored():
        result = call.op.function(*call.args)  # type: ignore[attr-defined]
    call.outputs[0].copy_(result)
