"""What the tests of parity share."""

from omni_core.sdk import switched
from omni_parity.cases import Case
from omni_parity.sweep import procedure
from omni_parity.target import Target

BUDGET = 2 * 10**8
_recordings = {}


def record(model, *requests, budget=BUDGET, **settings):
    with Target(str(model), **{"platform": "cpu", **settings}) as reference:
        return reference.record([(request, {}) for request in requests], budget)


def shared_recording(model, request):
    """A recording on the CPU, which is made only once. A test must not change it."""
    key = (str(model), repr(request))
    if key not in _recordings:
        _recordings[key] = record(model, request)
    return _recordings[key]


def check(recording, model=None, **settings):
    with Target(str(model or recording.model), **{"platform": "cpu", **settings}) as candidate:
        return candidate.check(recording)


def kinds_and_ops(report):
    return [(cause.kind, cause.op) for cause in report.causes]


def sweep_here(model, candidates, fields, budget, text=None):
    """A sweep whose targets all run in this process, which saves importing torch for each."""
    cases = [Case(text or {}, fields)]
    with switched(procedure, in_own_process=lambda name, work: work()):
        return procedure.run_sweep(str(model), "cpu/float32", candidates, {}, cases, budget, 1)
