"""Parity's own instruments, and the transfers to the host, may be wrong on the device too."""

import json
import subprocess
import sys
import threading
from contextlib import contextmanager

import pytest
import torch

from omni_parity.capture.stored import weight_sketches
from omni_parity.report import reproducer
from omni_parity.report.text import as_text
from omni_parity.target import Target
from omni_sim import backend
from omni_sim.platform import SimPlatform
from parity.comparing import check, kinds_and_ops, shared_recording
from support.lazy_platform import run_on_lazy
from support.texts import MINILM

aten = torch.ops.aten
TEXT = {"input": "a cat"}


def test_sketches_move_to_the_host_if_the_device_gets_them_wrong(bert, monkeypatch):
    def wrong_column_sums(x, dims, *rest, **options):
        return aten.sum.dim_IntList(x, dims, *rest, **options) * (1.01 if x.shape[-1] == 17 else 1)

    monkeypatch.setitem(backend.kernels, aten.sum.dim_IntList, wrong_column_sums)
    report = check(shared_recording(bert, TEXT), platform="sim", sim_faults="layer_norm_eps")
    assert kinds_and_ops(report) == [("kernel", "layer_norm")], as_text(report)
    assert "parity's sketches failed their self-test on sim:0" in report.cases[0].notes[-1]


def test_weights_are_sketched_on_a_thread_that_has_set_the_device(bert, monkeypatch):
    ready_threads = set()
    sketching_threads = set()
    set_device = SimPlatform.set_device
    sketch = weight_sketches.sketch
    monkeypatch.setattr(
        SimPlatform, "set_device", lambda *args: ready_threads.add(threading.get_ident()) or set_device(*args)
    )
    monkeypatch.setattr(
        weight_sketches, "sketch", lambda *args: sketching_threads.add(threading.get_ident()) or sketch(*args)
    )
    Target(str(bert), platform="sim:1").omni.close()
    assert sketching_threads
    assert sketching_threads <= ready_threads


@contextmanager
def spoilt_transfers(is_spoilt):
    """Each copy to the host of a sim tensor for which `is_spoilt` holds gets another last value."""

    def to_copy(source, *, non_blocking=False, **options):
        target = backend._to_copy(source, **options)
        if target.is_cpu and not source.is_cpu and is_spoilt(source):
            target[(-1,) * target.dim()] += 1
        return target

    library = torch.library.Library("aten", "IMPL")
    library.impl(aten._to_copy.default, to_copy, "PrivateUse1", allow_override=True)
    try:
        yield
    finally:
        library._destroy()


@pytest.mark.filterwarnings("ignore:Warning only once")
@pytest.mark.parametrize(
    ("is_spoilt", "op"),
    [
        (lambda source: source.dim() == 2 and len(source) == 1 and source.is_floating_point(), "cpu"),
        (lambda source: source.dim() == 3 and source.is_floating_point(), "cpu"),
        (lambda source: source.dim() and source.is_floating_point(), "to"),
    ],
    ids=["of the output", "of what parity copies", "of everything"],
)
def test_a_wrong_transfer_is_not_taken_for_a_wrong_op(is_spoilt, op, bert):
    recording = shared_recording(bert, TEXT)
    with spoilt_transfers(is_spoilt):
        report = check(recording, platform="sim")
    assert kinds_and_ops(report) == [("kernel", op)], as_text(report)
    assert "transfer" in report.causes[0].evidence


def test_on_lazy_the_corrupt_embedding_is_placed_at_the_transfer():
    script = """
        import torch
        from omni_parity.target import Target
        from omni_transformers.embed.runner import EmbedRunner

        compute = EmbedRunner.compute  # the backend's bug is in reading what `stack` has made
        EmbedRunner.compute = lambda runner, spans: torch.stack(list(compute(runner, spans)))
        with Target(sys.argv[1], platform="cpu") as reference:
            recording = reference.record([("a cat", {})], 1e8)
        with Target(sys.argv[1], platform="lazy", plugins=[lazy_platform]) as candidate:
            print(candidate.check(recording).as_json())
    """
    report = json.loads(run_on_lazy(script, MINILM))
    assert report["verdict"] == "differs"
    assert [(cause["op"], cause["module"]) for cause in report["causes"]] == [("numpy", None)]
    assert "the transfer to the host delivers" in report["causes"][0]["evidence"]


def test_a_reproducer_that_cannot_run_says_so(bert, tmp_path, monkeypatch):
    broken_setup = {"setup": "import a_backend_that_is_not_there\n", "enter": ""}
    monkeypatch.setattr(reproducer.BackendSetup, "sources", lambda self: [broken_setup])
    with Target(str(bert), platform="sim", sim_faults="layer_norm_eps") as target:
        report = target.check(shared_recording(bert, TEXT), tmp_path)
    [cause] = report.causes
    assert cause.reproduces is None
    assert "could not run: ModuleNotFoundError: No module named 'a_backend_that_is_not_there'" in as_text(report)
    assert subprocess.run([sys.executable, cause.reproducer], capture_output=True).returncode == 2
