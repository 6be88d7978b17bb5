"""A job that must run alone waits in the engine's queue, like any other job."""

from collections import Counter

import pytest
import torch
from diffusers import FirstBlockCacheConfig

from omni_core import Engine, QueueFullError, Scheduler, hookimpl
from support.helpers import drain
from support.pictures import Spy, ask, assert_like_stock

LARGE = {"width": 32, "height": 32}


class CountingScheduler(Scheduler):
    """Has priorities, and counts the steps that each request's jobs take."""

    name = "counting"

    def __init__(self, limits):
        super().__init__(limits)
        self.steps = Counter()

    def rank(self, job):
        return job.priority

    def advance(self, job, position):
        self.steps[job.request_id] += 1
        super().advance(job, position)


class SchedulerPlugin:
    OMNI_INTERFACE = 2

    @hookimpl
    def omni_schedulers(self):
        return [CountingScheduler]


class Tight(Spy):
    """Makes a large job of Stable Diffusion run out of memory, unless `fits(self)`. It counts each job's starts."""

    def __init__(self, fits, edit=None):
        super().__init__(edit)
        self.fits = fits
        self.running = set()
        self.starts = Counter()

    def on_step_input(self, ticket, inputs):
        if ticket not in self.running:
            self.running.add(ticket)
            self.starts[ticket] += 1
        if inputs["sample"].shape[-1] > 8 and not self.fits(self):
            raise MemoryError
        return inputs

    def finish(self, ticket):
        self.running.discard(ticket)


def is_alone(probe):
    return len(probe.running) == 1


def is_offloaded(probe):
    return probe.modules["vae"].device == torch.device("cpu")


def add_step_cache(denoiser):
    denoiser.enable_cache(FirstBlockCacheConfig(threshold=0))


def open_engine(model, probe, platform="cpu", **settings):
    plugins = [SchedulerPlugin()]
    return Engine(model, platform=platform, probes=[probe], plugins=plugins, scheduler="counting", **settings)


@pytest.fixture(params=["an exclusive pipeline", "offload"])
def one_at_a_time(request, tiny):
    """An engine for Flux that can run only one job at a time."""
    if request.param == "offload":
        engine = open_engine(tiny["flux"], Spy(), "sim", enable_cpu_offload=True, max_waiting_queue_length=3)
    else:
        engine = open_engine(tiny["flux"], Spy(add_step_cache), max_waiting_queue_length=3)
    with engine:
        yield engine


def test_the_others_wait_by_priority_and_within_the_queue_limit(one_at_a_time, tiny):
    engine = one_at_a_time
    priorities = {"first": 0, "low": 9, "middle": 5, "late and urgent": 1}
    requests = {name: ask("flux", 1, request_id=name, priority=priority) for name, priority in priorities.items()}
    for name in ("first", "low", "middle"):
        engine.add(requests[name])
    engine.step()
    assert engine.status().running == 1
    assert engine.status().waiting == 2

    engine.add(requests["late and urgent"])
    engine.step()
    assert engine.status().waiting == 3
    with pytest.raises(QueueFullError):
        engine.add(ask("flux", 2))

    results = drain(engine)
    assert list(results) == ["first", "late and urgent", "middle", "low"]
    assert engine.scheduler.steps == dict.fromkeys(priorities, 3)  # so none took an empty step
    assert_like_stock(tiny["flux"], [ask("flux", 1)] * 4, results.values())


def test_a_requeued_job_can_be_aborted(one_at_a_time):
    engine = one_at_a_time
    names = engine.add([ask("flux", seed, 2) for seed in range(3)])
    engine.step()
    engine.abort(names[1])
    results = drain(engine)
    assert [results[name].finish_reason for name in names] == ["stop", "abort", "stop"]


def test_a_job_that_runs_out_of_memory_beside_others_waits_and_is_not_overtaken(tiny):
    requests = [ask("sd", 1), ask("sd", 2, **LARGE), ask("sd", 3)]
    with open_engine(tiny["sd"], Tight(fits=is_alone)) as engine:
        names = engine.add(requests)
        engine.step()
        assert engine.status().running == 1
        assert engine.status().waiting == 2
        results = drain(engine)
    assert list(results) == names
    assert engine.scheduler.steps == dict.fromkeys(names, 3)
    assert results[names[1]].outputs[0].measures == []
    assert_like_stock(tiny["sd"], requests, results.values())


def test_a_retried_batch_starts_no_job_twice_and_still_requeues(tiny):
    failures = []

    def fail_the_first_joined_pass(module, args):
        if len(args[0]) > 2 and not failures:
            failures.append(len(args[0]))
            raise MemoryError

    probe = Tight(is_alone, lambda denoiser: denoiser.conv_in.register_forward_pre_hook(fail_the_first_joined_pass))
    requests = [ask("sd", 1), ask("sd", 3), ask("sd", 2, **LARGE)]
    with open_engine(tiny["sd"], probe) as engine:
        names = engine.add(requests)
        results = drain(engine)
    assert failures == [4]
    assert list(probe.starts.values()) == [1, 1, 2]
    assert engine.scheduler.steps == dict.fromkeys(names, 3)
    assert_like_stock(tiny["sd"], requests, [results[name] for name in names])


def test_a_lone_job_restarts_in_place_and_the_weights_stay_offloaded_for_the_next(tiny, monkeypatch):
    probe = Tight(fits=is_offloaded)
    with open_engine(tiny["sd"], probe, "sim") as engine:
        placed = []  # a module is tuned each time that it is placed on the device to stay
        monkeypatch.setattr(type(engine.platform.kernels()), "tune", lambda self, module: placed.append(module))
        engine.add(ask("sd", 1, 2, n=3, **LARGE))
        engine.step()
        assert engine.status().running == 1
        [large] = drain(engine).values()
        assert [output.measures for output in large.outputs] == [["model offload"]] * 3
        assert list(probe.starts.values()) == [2, 1, 1]
        assert placed == []

        engine.add(ask("sd", 1, 1))
        [small] = drain(engine).values()
        assert small.outputs[0].measures == []
        assert placed == list(probe.modules.values())
