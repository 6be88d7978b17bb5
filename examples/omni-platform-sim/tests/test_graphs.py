"""Each of CUDA's rules for graphs holds on the simulated device, and `capture_torch_graph` keeps them."""

import gc
import threading
import time

import pytest
import torch

from omni_core import get_platform
from omni_core.sdk import capture_torch_graph
from omni_sim import backend

sim = backend.driver
BREACHES = {
    "item": lambda x: x.sum().item(),
    "nonzero": lambda x: x.nonzero(),
    "mask": lambda x: x[x > 0],
    "pageable copy": lambda x: torch.ones(2).to("sim"),
    "new tensor": lambda x: torch.tensor([1.0], device="sim"),
    "copy to the host": lambda x: x.cpu(),
}


def captured(work, pool=None):
    graph = sim.SimGraph()
    with sim.graph(graph, pool=pool):
        work()
    return graph


def doubling_work(output):
    """Work that is the only owner of its input."""
    values = torch.ones(2, device="sim")
    return lambda: output.copy_(values * 2)


def test_a_graph_keeps_addresses_and_no_python_and_its_capture_changes_nothing():
    state = {"input": torch.ones(2, device="sim")}
    fixed_input, output = state["input"], torch.zeros(2, device="sim")
    graph = captured(lambda: output.add_(state["input"] * 2 + 1))
    assert output.tolist() == [0, 0]
    state["input"] = torch.zeros(2, device="sim")
    fixed_input.fill_(5)
    graph.replay()
    assert output.tolist() == [11, 11]


def test_a_graph_whose_buffers_were_freed_loses_the_device():
    output = torch.zeros(2, device="sim")
    launch = get_platform("sim").kernels().capture_graph(0, doubling_work(output))
    output.zero_()
    launch()
    assert output.tolist() == [2, 2]

    bare_launch = captured(doubling_work(output)).replay
    try:
        with pytest.raises(RuntimeError, match="SIM-E900 a graph has used memory that was freed"):
            bare_launch()
        with pytest.raises(RuntimeError, match="SIM-E900"):
            output.sum()
    finally:
        sim.lose_device(0, lost=False)


def test_graphs_of_one_pool_share_its_memory_until_the_last_is_gone():
    gc.collect()
    values = torch.ones(1000, device="sim")
    before = sim.memory_allocated(0)
    pool = sim.graph_pool_handle()
    graphs = [captured(lambda: values.copy_(values + 1), pool) for _ in range(3)]
    assert sim.memory_allocated(0) == before + values.nbytes
    graphs.clear()
    assert sim.memory_allocated(0) == before
    with pytest.raises(RuntimeError, match="SIM-E401"):
        captured(lambda: None, pool)
    for _ in range(2):  # each launch is dropped at once, and its pool with it
        get_platform("sim").kernels().capture_graph(0, lambda: values.copy_(values + 1))


def test_a_scalar_of_the_host_is_kept_by_value():
    scalar, values = torch.tensor(2.0), torch.ones(2, device="sim")
    graph = captured(lambda: values.mul_(scalar))
    scalar.fill_(7)
    graph.replay()
    assert values.tolist() == [2, 2]


@pytest.mark.parametrize("name", BREACHES)
def test_a_wait_fails_the_capture_and_the_generator_until_one_succeeds(name):
    values = torch.ones(2, device="sim")
    with pytest.raises(RuntimeError, match="SIM-E400"):
        captured(lambda: BREACHES[name](values))
    with pytest.raises(RuntimeError, match="SIM-E402"):
        torch.randn(2, device="sim")
    captured(lambda: None)
    torch.randn(2, device="sim")

    sim.reset_counters()
    with pytest.raises(NotImplementedError, match="it waits for the device"):
        get_platform("sim").kernels().capture_graph(0, lambda: BREACHES[name](values))
    assert sim.counters().graph_captures == 0
    assert sim.get_sync_debug_mode() == "default"


def test_a_capture_that_fails_all_the_same_leaves_the_generator_working():
    with pytest.raises(RuntimeError, match="SIM-E400"):
        capture_torch_graph(sim, sim.SimGraph(), lambda: torch.ones(2).to("sim", non_blocking=True))
    assert torch.randn(2, device="sim").isfinite().all()


def test_another_thread_may_wait_while_work_is_tried():
    values = torch.ones(2, device="sim")
    sums = []

    def work():
        thread = threading.Thread(target=lambda: sums.append(values.sum().item()))
        thread.start()
        thread.join()

    capture_torch_graph(sim, sim.SimGraph(), work)
    assert sums == [2, 2]


def test_a_launch_returns_at_once_and_its_results_come_at_the_wait(monkeypatch):
    platform = get_platform("sim")
    values = torch.zeros(1, device="sim")
    graph = captured(lambda: values.add_(1))
    monkeypatch.setattr(sim, "step_seconds", 0.02)
    started = time.monotonic()
    results = [torch.zeros(1), torch.zeros(1)]
    waits = []
    for result in results:
        graph.replay()
        result.copy_(values, non_blocking=True)
        waits.append(platform.record_event(0))
    assert [result.item() for result in results] == [0, 0]
    waits[0]()
    assert [result.item() for result in results] == [1, 0]
    waits[1]()
    assert [result.item() for result in results] == [1, 2]
    assert time.monotonic() - started >= 0.04
