import copy

import pytest
import torch

from omni_core import DeviceLostError, DeviceOutOfMemoryError, get_platform
from omni_sim import backend

driver = backend.driver


@pytest.fixture(autouse=True)
def _fresh_devices():
    yield
    driver.configure(4 * 2**30, None)
    driver.lose_device(1, lost=False)


def ones(device):
    return torch.ones(3, device=device)


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: ones("sim") + ones("cpu"),
        lambda: ones("sim:0") + ones("sim:1"),
        lambda: torch.cat([ones("cpu"), ones("sim")]),
        lambda: torch.nn.Linear(3, 3)(ones("sim")),
        lambda: torch.nn.Embedding(3, 3).to("sim")(ones("cpu").long()),
        lambda: ones("cpu")[ones("sim").long()],
        lambda: torch.randn(3, device="sim", generator=torch.Generator()),
        lambda: ones("sim:2"),
    ],
)
def test_a_placement_mistake_raises(mistake):
    with pytest.raises(RuntimeError, match="SIM-E"):
        mistake()


def test_what_an_accelerator_allows():
    ramp = torch.arange(3.0, device="sim:1")
    assert (ramp * torch.tensor(2.0))[torch.tensor([2, 1])].tolist() == [4, 2]
    twin = copy.deepcopy(ramp)
    ramp[1:].zero_()
    assert (ramp.tolist(), twin.tolist(), twin.device) == ([0, 0, 0], [0, 1, 2], torch.device("sim:1"))


def test_the_cap_counts_live_bytes():
    before = driver.memory_allocated(1)
    driver.configure(before + 1000, None)
    view = torch.zeros(200, device="sim:1")[:50]
    assert driver.memory_allocated(1) == before + 800
    for too_much in (lambda: torch.empty(100, device="sim:1"), lambda: torch.cat([view, view])):
        with pytest.raises(RuntimeError) as caught:
            too_much()
        error = get_platform("sim").translate_error(caught.value)
        assert (type(error), error.requested_bytes, error.free_bytes) == (DeviceOutOfMemoryError, 400, 200)
    view = caught = None
    assert driver.memory_allocated(1) == before


def test_the_kill_switch_loses_one_device(tmp_path):
    sim, switch = get_platform("sim"), tmp_path / "switch"
    driver.configure(4 * 2**30, switch)
    sim.synchronize(1)
    switch.touch()
    with pytest.raises(RuntimeError) as caught:
        sim.synchronize(1)
    assert isinstance(sim.translate_error(caught.value), DeviceLostError)
    with pytest.raises(DeviceLostError):
        sim.check_health(1)
    sim.synchronize(0)
    sim.check_health(0)


def test_an_op_that_takes_only_tensors_accepts_a_number_as_on_the_cpu():
    values = torch.tensor([5, -6, 7])
    for compute in (lambda x: x & 3, lambda x: x ^ 2**40, lambda x: x | 1, lambda x: x % 4):
        assert torch.equal(compute(values.to("sim")).cpu(), compute(values))
