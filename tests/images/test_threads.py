"""Jobs reuse the threads of earlier jobs, and inherit nothing from them."""

import contextvars
import threading
from functools import partial

import pytest
import torch
from torch.overrides import TorchFunctionMode

from omni_core import GenerationError, Omni, Probe, get_platform
from omni_core.sdk import PausableThread, RequestThreads
from omni_diffusers.run.pausing import make_pausable
from support.helpers import wait_until
from support.pictures import ask, assert_like_stock


class Threads(Probe):
    """Notes the threads on which pipelines draw noise."""

    def __init__(self):
        self.seen = set()
        self.fails = False

    def on_draw(self, ticket, noise):
        self.seen.add(threading.current_thread())
        if self.fails:
            raise RuntimeError("a failure on the job's thread")
        return noise


def test_finished_failed_and_cancelled_jobs_leave_their_thread_to_the_next(tiny):
    request = ask("ddpm", 0, 2)
    with Omni(tiny["ddpm"], platform="cpu", probes=[threads := Threads()]) as omni:
        omni.generate(request)

        threads.fails = True
        with pytest.raises(GenerationError, match="a failure"):
            omni.generate(request)
        threads.fails = False

        [name] = omni.engine.add(request)
        omni.engine.step()
        omni.abort(name)

        assert_like_stock(tiny["ddpm"], [request], omni.generate(request))
    assert len(threads.seen) == 1


def test_closing_the_engine_ends_idle_and_paused_threads(tiny):
    with Omni(tiny["ddpm"], platform="cpu", probes=[threads := Threads()], deterministic=True) as omni:
        omni.generate(ask("ddpm", 0, 2, n=3))
        omni.engine.add(ask("ddpm", 0, 9))
        omni.engine.step()
        assert sum(thread.is_alive() for thread in threads.seen) == 3
    wait_until(lambda: not any(thread.is_alive() for thread in threads.seen))


def run_on(pool, work):
    """What `work` returns on a thread of the pool."""
    returned = []
    PausableThread(pool, on_pause=lambda: None).start(lambda: returned.append(work()))
    return returned[0]


class Doubling(TorchFunctionMode):
    def __torch_function__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {}) * 2


VARIABLE = contextvars.ContextVar("variable", default=0)
KEPT_OPEN = []
LEAKS = {
    "grad mode": partial(torch.set_grad_enabled, False),
    "inference mode": lambda: enter(torch.inference_mode()),
    "autocast": partial(torch.set_autocast_enabled, "cpu", True),
    "a function mode": lambda: enter(Doubling()),
    "a default device": lambda: enter(torch.device("meta")),
    "a context variable": partial(VARIABLE.set, 1),
}


def enter(context):
    KEPT_OPEN.append(context)
    context.__enter__()


def observe():
    product = torch.ones(1, 1, requires_grad=True) @ torch.ones(1, 1)
    return repr(product), VARIABLE.get()


@pytest.mark.parametrize("leak", LEAKS)
def test_a_job_inherits_no_state_from_the_one_before(leak):
    pool = RequestThreads(get_platform("cpu"))
    expected = run_on(pool, observe)
    run_on(pool, LEAKS[leak])
    assert run_on(pool, observe) == expected


def test_a_thread_pauses_only_for_the_job_that_it_is_running():
    pool = RequestThreads(get_platform("cpu"))
    denoiser = torch.nn.Identity()
    make_pausable(denoiser, ["input"], "cpu")
    job = PausableThread(pool, on_pause=lambda: None)
    job.start(lambda: denoiser(1))
    assert job.call.arguments == {"input": 1}
    job.cancel()

    done = threading.Event()
    pool.submit(lambda: denoiser(2), done.set)
    assert done.wait(10)
    assert not job.is_paused
