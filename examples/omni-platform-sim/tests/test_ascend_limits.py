import pytest
import torch
from torch.nn import functional as F

from omni_sim import ascend, backend

driver = backend.driver


@pytest.fixture(autouse=True)
def _profile():
    ascend.enable(True)
    driver.reset_counters()
    yield
    ascend.enable(False)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.ones(2, device="sim").double(),
        lambda: torch.ones(2, dtype=torch.float64).to("sim"),
        lambda: torch.arange(2, dtype=torch.float64, device="sim"),
        lambda: torch.ones(2, device="sim").sum(dtype=torch.float64),
        lambda: torch.ones(2, dtype=torch.complex128, device="sim"),
    ],
)
def test_there_is_no_float64(make):
    with pytest.raises(RuntimeError, match="SIM-E300"):
        make()
    ascend.enable(False)
    assert make().device.type == "sim"


def test_float64_may_stay_on_the_host():
    on_device = torch.ones(2, dtype=torch.float64).to("sim", torch.float32) * torch.tensor(2, dtype=torch.float64)
    assert on_device.to("cpu", torch.float64).tolist() == [2, 2]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arithmetic_flushes_subnormals_and_copies_keep_them(dtype):
    smallest = torch.finfo(dtype).tiny
    values = torch.tensor([smallest, 2 * smallest, torch.inf], dtype=dtype)
    assert (values.to("sim") / 2).tolist() == [0, smallest, torch.inf]
    assert values.to("sim").div_(2).tolist() == [0, smallest, torch.inf]
    assert (values / 2).to("sim").clone().tolist() == [smallest / 2, smallest, torch.inf]


@pytest.mark.parametrize(
    ("shape", "mask_dtype", "is_fused"),
    [
        ((1, 2, 64, 4), None, True),
        ((1, 2, 64, 4), torch.bool, True),
        ((1, 2, 64, 4), torch.float32, False),
        ((2, 64, 4), None, False),
    ],
)
def test_attention_that_is_not_fused_holds_its_scores(shape, mask_dtype, is_fused):
    x = torch.ones(shape, device="sim")
    mask = mask_dtype and torch.ones(64, 64, dtype=mask_dtype, device="sim")
    before = driver.memory_allocated()
    driver.reset_peak_memory_stats()
    output = F.scaled_dot_product_attention(x, x, x, mask)
    counters = driver.counters()
    assert (counters.fused_attention, counters.unfused_attention) == (is_fused, not is_fused)
    assert driver.max_memory_allocated() - before == output.nbytes + (0 if is_fused else 2 * 64 * 64 * 4)
    assert driver.memory_allocated() - before == output.nbytes


def test_a_float_mask_must_have_the_dtype_of_the_query():
    x = torch.ones(1, 1, 2, 4, dtype=torch.bfloat16, device="sim")
    with pytest.raises(RuntimeError, match="SIM-E301"):
        F.scaled_dot_product_attention(x, x, x, torch.zeros(2, 2, device="sim"))
