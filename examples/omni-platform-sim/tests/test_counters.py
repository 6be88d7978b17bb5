import pytest
import torch

from omni_core import get_platform
from omni_sim import backend
from omni_sim.counting import Copies

driver = backend.driver


@pytest.fixture
def ramp():
    """Four floats on the device, made before the counting starts."""
    tensor = torch.arange(4.0, device="sim")
    driver.reset_counters()
    return tensor


@pytest.mark.parametrize(
    ("use", "syncs"),
    [
        (lambda x: x[0].item(), {"_local_scalar_dense": 1}),
        (lambda x: bool(x.any()), {"_local_scalar_dense": 1}),
        (lambda x: x.tolist(), {"copy to host": 1}),
        (lambda x: x.cpu(), {"copy to host": 1}),
        (lambda x: x.nonzero(), {"nonzero": 1}),
        (lambda x: x[x > 1], {"nonzero": 1}),
        (lambda x: x[[0, 2]], {"copy to device": 1}),
        (lambda x: torch.equal(x, x), {"equal": 1}),
        (lambda x: torch.tensor([1.0], device="sim"), {"copy to device": 1}),
        (lambda x: driver.synchronize(), {"synchronize": 1}),
        (lambda x: (x * 2).half().softmax(0)[x.long()].clone(), {}),
        (lambda x: x.repeat_interleave(x.long(), output_size=6), {}),
        (lambda x: x.to("cpu", non_blocking=True).to("sim", non_blocking=True), {}),
    ],
)
def test_waits_are_counted_by_cause(ramp, use, syncs):
    use(ramp)
    assert driver.counters().syncs == syncs


def test_copies_are_counted_by_direction_and_kind(ramp):
    host = torch.arange(8.0)
    pinned = get_platform("sim").pin(host)
    host.to("sim")
    halved = pinned[:2].to("sim", torch.float16, non_blocking=True)
    ramp.to("sim:1")
    assert halved.to("cpu", torch.float32, non_blocking=True).tolist() == [0, 1]
    counters = driver.counters()
    assert counters.to_device == Copies(2, 32 + 4)
    assert counters.blocking == Copies(1, 32)
    assert counters.from_pinned == Copies(1, 4)
    assert counters.on_side_stream == Copies(0, 0)
    assert counters.between_devices == Copies(1, 16)
    assert counters.to_host == Copies(1, 8)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_copy_to_the_device_allocates_only_its_result(dtype):
    host = torch.ones(512, 512).t()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        copy = host.to("sim", dtype, non_blocking=True)
    assert sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) == copy.nbytes


def test_a_side_stream_takes_memory_at_the_start_and_copies_at_the_wait(ramp):
    sim = get_platform("sim")
    weight = torch.nn.Parameter(sim.pin(torch.ones(4)))
    pageable = torch.zeros(2)
    before = driver.memory_allocated(1)
    wait = sim.side_stream(1).start_copy([weight, pageable])
    assert driver.memory_allocated(1) == before + 24
    counters = driver.counters()
    assert counters.to_device == counters.on_side_stream == Copies(2, 24)
    assert counters.from_pinned == Copies(1, 16)
    assert not counters.syncs

    weight.data = torch.empty(0)
    pageable += 7  # too early
    assert [copy.tolist() for copy in wait()] == [[1, 1, 1, 1], [7, 7]]
    del wait
    assert driver.memory_allocated(1) == before
