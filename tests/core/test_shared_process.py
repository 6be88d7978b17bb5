"""An engine shares its process with other engines, forks, containers and plugins that fail."""

import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import psutil
import pytest
import torch

import omni_core as oc
from omni_core.executors import cores as host, precision
from omni_core.sdk import switched
from support.helpers import python, wait_until
from support.toy import ToyPlugin

FORK = """
import os, signal, sys
sys.path.insert(0, sys.argv[1])
import omni_core as oc
from support.toy import ToyPlugin

with ToyPlugin().open(oc.Omni) as omni:
    if os.fork() == 0:
        signal.alarm(60)
        for use in (lambda: omni.generate({}), omni.engine.step, lambda: omni.abort("a")):
            try:
                use()
            except oc.EngineDeadError as error:
                print("fork" in str(error), flush=True)
        sys.exit()
    print(os.wait()[1], omni.generate({})[0].finish_reason)
"""


def test_an_engine_that_is_used_after_a_fork_says_so(pytestconfig):
    assert python(FORK, pytestconfig.rootpath / "tests").stdout.split() == ["True", "True", "True", "0", "stop"]


def test_a_switch_stays_set_until_its_last_user_leaves():
    flags = SimpleNamespace(allow_tf32=True)
    first, second = (switched(flags, allow_tf32=False) for _ in range(2))
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert flags.allow_tf32 is False
    with switched(flags, allow_tf32="inner"):
        assert flags.allow_tf32 == "inner"
    assert flags.allow_tf32 is False
    second.__exit__(None, None, None)
    assert flags.allow_tf32 is True


class Gate(threading.Event):
    """Notes whether torch is deterministic at the end of a toy's step."""

    entered = False

    def wait(self, timeout):
        self.entered = True
        is_set = super().wait(timeout)
        self.was_deterministic = torch.are_deterministic_algorithms_enabled()
        return is_set


@pytest.mark.parametrize("second_setting", [True, False])
def test_two_engines_each_compute_with_their_own_switches(second_setting):
    first, second = ToyPlugin(), ToyPlugin()
    first.gate, second.gate = Gate(), Gate()
    with (
        first.open(oc.Omni, deterministic=True) as one,
        second.open(oc.Omni, deterministic=second_setting) as other,
        ThreadPoolExecutor() as threads,
    ):
        calls = [threads.submit(one.generate, {"steps": 1, "gated": True})]
        wait_until(lambda: first.gate.entered)
        calls.append(threads.submit(other.generate, {"steps": 1, "gated": True}))
        wait_until(lambda: len(precision._turns._queue) == 2)
        if second_setting:
            wait_until(lambda: second.gate.entered)  # equal settings run side by side
        else:
            assert not second.gate.entered
        for plugin, call in zip((first, second), calls, strict=True):
            plugin.gate.set()
            call.result()
    assert first.gate.was_deterministic is True
    assert second.gate.was_deterministic is second_setting
    assert not torch.are_deterministic_algorithms_enabled()


def test_a_probe_that_cannot_be_made_stops_the_start():
    class Broken:
        OMNI_INTERFACE = 2

        @oc.hookimpl
        def omni_probes(self, settings):
            raise ImportError("no int8 here")

    with pytest.raises(oc.SetupError, match="Broken failed in omni_probes: ImportError: no int8 here"):
        ToyPlugin().open(oc.Engine, Broken())


def test_a_plugin_that_is_passed_and_does_not_load_stops_the_start():
    with pytest.raises(oc.SetupError, match="OMNI_INTERFACE = None"):
        ToyPlugin().open(oc.Engine, object())


def test_a_scheduler_that_cannot_be_made_leaves_no_worker():
    class Broken(oc.Scheduler):
        name, OMNI_INTERFACE = "broken", 1

        def __init__(self, limits):
            raise ValueError("no")

    plugin = SimpleNamespace(OMNI_INTERFACE=2, omni_schedulers=oc.hookimpl(lambda: [Broken]))
    before = set(threading.enumerate())
    with pytest.raises(ValueError, match="no"):
        ToyPlugin().open(oc.Engine, plugin, scheduler="broken")
    assert set(threading.enumerate()) <= before


@pytest.mark.parametrize(
    ("files", "affinity", "expected"),
    [
        ({}, 128, 64),
        ({"cpu.max": "max 100000"}, 6, 6),
        ({"cpu.max": "250000 100000"}, 128, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 128, 4),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 128, 64),
    ],
)
def test_workers_share_the_cores_that_the_process_may_use(files, affinity, expected, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(host, "_CGROUP", tmp_path)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda process: set(range(affinity)))
    assert host.usable_cores() == expected
