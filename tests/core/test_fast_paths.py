"""The one trial of fast paths, and the record that results show."""

import pytest

import omni_core as oc
from omni_core.kernels import fast_paths
from omni_core.sdk import TrialError, record_fast_path, try_fast_path


def fail_with(error):
    def trial():
        raise error

    return trial


@pytest.fixture
def record(monkeypatch):
    monkeypatch.setattr(fast_paths, "_failures_of_process", {})
    record = {}
    with fast_paths.recording_fast_paths(record, oc.get_platform("cpu").translate_error):
        yield record


def test_each_outcome_is_recorded_and_a_failure_is_logged_once(record, caplog):
    assert try_fast_path("right", lambda: None)
    for _ in range(2):
        assert not try_fast_path("wrong", fail_with(TrialError("it is off by 3")))
    assert not try_fast_path("missing", fail_with(OSError("no compiler")))
    assert record == {"right": "on", "wrong": "off: it is off by 3", "missing": "off: OSError: no compiler"}
    assert caplog.text.count("'wrong' is off") == 1


def test_a_path_that_is_off_for_any_layer_is_recorded_as_off(record):
    for why_off in (None, "its heads are too wide", None):
        record_fast_path("attention", why_off)
    assert record == {"attention": "off: its heads are too wide"}


def test_a_lack_of_memory_does_not_turn_a_path_off(record):
    with pytest.raises(MemoryError):
        try_fast_path("kernel", fail_with(MemoryError()), once=True)
    assert try_fast_path("kernel", lambda: None, once=True)
    assert try_fast_path("kernel", fail_with(TrialError("it ran again")), once=True)


def test_each_engine_has_a_record_of_its_own(bert):
    records = []
    for tuned in (True, False, True):
        with oc.Omni(bert, platform="cpu", tuned=tuned) as omni:
            records.append(omni.embed("a cat")[0].fast_paths)
    first, untuned, again = records
    assert again == first
    assert untuned == {"packed batches": "on"}
    assert any("Linear" in name for name in first)
