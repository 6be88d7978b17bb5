"""A rank that dies, stalls or fails alone costs its replica a restart, and no request."""

import os
import re
from pathlib import Path

import psutil
import pytest

from omni_core import DeviceLostError, Engine, Omni, Probe, SetupError
from omni_core.ranks import group
from omni_core.sdk import current_ranks
from support.helpers import drain, wait_until
from support.pictures import ask, grey_levels
from support.saboteur import RAISES, Diary

FIELDS = {"max_tokens": 12, "ignore_eos": True, "seed": 3}
PROMPTS = [f"The number {number}" for number in range(6)]
TWO_RANKS = {"platform": "cpu", "distributed_executor_backend": "process", "tensor_parallel_size": 2}


class RankDiary(Diary):
    def attach(self, modules):
        self._note("device", current_ranks().index)

    def process_of(self, rank):
        [pid] = [pid for pid, [own] in self.read("device").items() if own == rank and psutil.pid_exists(pid)]
        return psutil.Process(pid)


class FailsAlone(Probe):
    """Raises on one rank, in the middle of the model: at start-up, or else for a prompt of RAISES."""

    def __init__(self, rank, at_start=False):
        self._rank = rank
        self._at_start = at_start

    def attach(self, modules):
        group._FAILED_SECONDS = 0.5
        if current_ranks().index == self._rank:
            if self._at_start:
                raise SetupError("planted")
            modules["model"].register_forward_pre_hook(self._raise)

    def _raise(self, module, args):
        if (args[0] == RAISES).sum() >= 3:
            raise ValueError("planted")


@pytest.mark.parametrize("harms", [("kill", "suspend"), pytest.param(("suspend", "kill"), marks=pytest.mark.slow)])
def test_harming_each_rank_in_turn_under_load(harms, llama, tmp_path):
    diary = RankDiary(tmp_path)
    with Engine(llama, probes=[diary], step_timeout=2, max_num_seqs=3, **TWO_RANKS) as engine:
        names = engine.add(PROMPTS, **FIELDS)
        results = drain(engine)
        expected = [results[name].token_ids for name in names]
        for rank, harm in enumerate(harms):
            names = engine.add(PROMPTS, **FIELDS)
            assert engine.step() == engine.step() == []
            getattr(diary.process_of(rank), harm)()
            results = drain(engine)
            assert [results[name].token_ids for name in names] == expected
            assert engine.status().replicas_lost == rank + 1
    assert len(diary.pids()) == 6
    assert not any(map(psutil.pid_exists, diary.pids()))


@pytest.mark.slow
def test_killing_a_rank_of_a_pipeline(tiny, tmp_path):
    diary = RankDiary(tmp_path)
    settings = {"platform": "cpu", "distributed_executor_backend": "process", "sequence_parallel_size": 2}
    with Engine(tiny["flux"], probes=[diary], **settings) as engine:
        pictures = []
        for is_harmed in (False, True):
            [name] = engine.add([ask("flux", 1, steps=6)])
            assert engine.step() == engine.step() == []
            if is_harmed:
                diary.process_of(1).kill()
            pictures += drain(engine)[name].images
        assert engine.status().replicas_lost == 1
    assert grey_levels(*pictures) == 0
    assert not any(map(psutil.pid_exists, diary.pids()))


@pytest.mark.parametrize(
    ("rank", "platform"),
    [(1, "sim"), *(pytest.param(*each, marks=pytest.mark.slow) for each in [(0, "sim"), (0, "cpu"), (1, "cpu")])],
)
def test_a_request_that_fails_on_one_rank_is_the_only_one_to_fail(rank, platform, llama, caplog):
    with Omni(llama, probes=[FailsAlone(rank)], max_num_seqs=2, **TWO_RANKS | {"platform": platform}) as omni:
        [expected] = omni.chat("a", **FIELDS)
        good, bad = omni.chat(["a", {"prompt": [RAISES] * 3}], on_error="return", **FIELDS)
    assert good.token_ids == expected.token_ids
    assert isinstance(bad.error, DeviceLostError)
    assert re.search(f"rank {rank} has failed.*: ValueError: planted", caplog.text)


def test_a_follower_that_cannot_start_says_why(llama):
    with pytest.raises(SetupError, match="planted"):
        Omni(llama, probes=[FailsAlone(1, at_start=True)], **TWO_RANKS)


@pytest.mark.xdist_group("executors")
def test_ranks_under_ray_stay_on_loopback_and_start_again(llama, tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[1]), prepend=os.pathsep)
    with Omni(llama) as omni:
        [expected] = omni.chat("a", **FIELDS)
    diary = RankDiary(tmp_path)
    settings = TWO_RANKS | {"platform": "sim", "distributed_executor_backend": "ray"}
    with Omni(llama, probes=[diary], max_num_seqs=2, **settings) as omni:
        assert omni.chat("a", **FIELDS)[0].token_ids == expected.token_ids
        sockets = [each for rank in (0, 1) for each in diary.process_of(rank).net_connections("inet")]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        diary.process_of(1).kill()
        assert omni.chat("a", **FIELDS)[0].token_ids == expected.token_ids
        assert omni.engine.status().replicas_lost == 1
    wait_until(lambda: not any(map(psutil.pid_exists, diary.pids())))
