import gc
import threading
import weakref

import pytest
import torch

from omni_core import DeviceOutOfMemoryError, GenerationError
from support.pictures import Spy, ask, assert_like_stock, on_both_platforms


class Poison(Spy):
    """Fills one ticket's sample with a value at its second step."""

    def __init__(self, ticket, value, edit=None):
        super().__init__(edit)
        self.ticket = ticket
        self.value = value
        self.steps = 0

    def on_step_input(self, ticket, inputs):
        if ticket != self.ticket:
            return inputs
        self.steps += 1
        if self.steps == 2:
            return {**inputs, "sample": torch.full_like(inputs["sample"], self.value)}
        return inputs

    def finish(self, ticket):
        if ticket == self.ticket:  # it is poisoned again if it starts over
            self.steps = 0


def live_tensors():
    gc.collect()
    return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())


def request_threads():
    return [thread for thread in threading.enumerate() if thread.name == "omni-request"]


def allocate_too_much_for_sevens(denoiser):
    def hook(module, args, output):
        if (args[0] == 7).flatten(1).all(1).any():
            output.new_empty(2**48)

    denoiser.conv_in.register_forward_hook(hook)


@pytest.mark.parametrize(("platform", "where"), [("sim", "in the joined call"), ("cpu", "in its own thread")])
def test_a_real_allocation_failure_fails_one_of_eight(load, tiny, where):
    joined = where == "in the joined call"
    omni = load(tiny["sd"], spy := Poison(8 + 3 if joined else None, 7, allocate_too_much_for_sevens))
    requests = [ask("sd", seed, 4) for seed in range(8)]
    omni.generate(requests)
    assert spy.rows[-1] == 16
    before = live_tensors()
    if not joined:
        requests[3] = ask("sd", 3, width=2**24, height=2**24)
    results = omni.generate(requests, on_error="return")
    failed = results.pop(3)
    del requests[3]
    assert failed.finish_reason == "error"
    assert isinstance(failed.error, DeviceOutOfMemoryError)
    assert failed.error.requested_bytes == 2**50
    [after] = omni.generate(requests[0])
    assert live_tensors() == before
    assert request_threads() == []
    assert_like_stock(tiny["sd"], [*requests, requests[0]], [*results, after])


@on_both_platforms
def test_a_cancelled_request_is_freed_without_the_collector(load, tiny):
    class Watch(Spy):
        def on_step_input(self, ticket, inputs):
            seen.append(weakref.ref(inputs["sample"]))
            return inputs

    seen = []
    omni = load(tiny["sd"], Watch())
    gc.disable()
    try:
        [name] = omni.engine.add(ask("sd", 0, 9))
        omni.engine.step()
        omni.abort(name)
        omni.generate(ask("sd", 1, 1))
        assert [reference() for reference in seen] == [None] * 3
    finally:
        gc.enable()
    assert request_threads() == []


def test_nan_fails_its_own_request_with_a_dtype_hint(load, tiny):
    requests = [ask("sd", seed) for seed in range(3)]
    results = load(tiny["sd"], Poison(1, float("nan"))).generate(requests, on_error="return")
    assert isinstance(results[1].error, GenerationError)
    assert "step 2 holds NaN" in str(results[1].error)
    assert_like_stock(tiny["sd"], requests[::2], results[::2])


@on_both_platforms
def test_an_overflow_in_decoding_is_no_black_picture(load, tiny):
    omni = load(tiny["sd"], spy := Spy(), dtype="float16")
    spy.modules["vae"].decoder.conv_in.register_forward_hook(lambda module, args, output: output * 1e9)
    with pytest.raises(GenerationError, match=r"decoded picture holds NaN.*bfloat16"):
        omni.generate(ask("sd", 0, 1))


def test_a_vae_that_is_left_upcast_is_put_back(load, tiny):
    def upcast_and_fail(module, args):
        vae.to(torch.float32)
        raise RuntimeError("failed while decoding")

    omni = load(tiny["sd"], spy := Spy(), dtype="bfloat16")
    vae = spy.modules["vae"]
    [expected] = omni.generate(ask("sd", 0, 1))
    with vae.decoder.register_forward_pre_hook(upcast_and_fail), pytest.raises(GenerationError, match="while decoding"):
        omni.generate(ask("sd", 0, 1))
    assert omni.generate(ask("sd", 0, 1))[0].images == expected.images
