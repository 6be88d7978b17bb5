import json
from pathlib import Path

import pytest
import torch

from omni_core import DeviceLostError, DeviceOutOfMemoryError, get_platform

SAMPLES = json.loads((Path(__file__).parents[1] / "fixtures/device_errors.json").read_text())
CLASSES = {
    "torch.OutOfMemoryError": torch.OutOfMemoryError,
    "torch.AcceleratorError": torch.AcceleratorError,
    "MemoryError": MemoryError,
}
KINDS = {"out_of_memory": DeviceOutOfMemoryError, "device_lost": DeviceLostError, "other": type(None)}
MIB, GIB = 2**20, 2**30


@pytest.mark.parametrize("sample", [sample for sample in SAMPLES if sample["platform"] in ("cpu", "cuda", "npu")])
def test_every_sample_gets_its_kind(sample):
    exception = CLASSES.get(sample["exception_class"], RuntimeError)(sample["message"])
    error = get_platform(sample["platform"]).translate_error(exception)
    assert type(error) is KINDS[sample["kind"]]
    assert getattr(error, "requested_bytes", None) == sample["requested_bytes"]


def sample(index):
    return SAMPLES[index]["platform"], SAMPLES[index]["message"]


@pytest.mark.parametrize(
    ("name", "text", "sizes"),
    [
        (*sample(0), (22.78 * GIB, 12.73 * GIB, 31.47 * GIB)),
        (*sample(1), (38 * MIB, 0, 4 * GIB)),
        (*sample(2), (GIB, 991.56 * MIB, 15.9 * GIB)),
        (*sample(3), (320 * MIB, 2.94 * MIB, 23.69 * GIB)),
        (*sample(4), (None, None, None)),
        (*sample(13), (5.03 * GIB, 1.32 * GIB, 60.96 * GIB)),
        (*sample(14), (22 * MIB, 19.52 * MIB, 60.97 * GIB)),
        ("cuda", "CUDA out of memory. A total capacty of 8.00 GiB of which 0 bytes is free.", (None, 0, 8 * GIB)),
        ("npu", "NPU out of memory. NPUWorkspaceAllocator tried to allocate 2.00 GiB(NPU 0; 8.00 GiB total capacity; 1.00 MiB free)", (2 * GIB, MIB, 8 * GIB)),  # noqa: E501
        ("npu", "Malloc pin memory failed, host out of memory, Rried to allocate size: 4096", (4096, None, None)),
    ],
)  # fmt: skip
def test_sizes(name, text, sizes):
    error = get_platform(name).translate_error(RuntimeError(text))
    assert (error.requested_bytes, error.free_bytes, error.total_bytes) == pytest.approx(sizes, abs=1)


@pytest.mark.parametrize("name", ["cpu", "cuda", "npu"])
def test_every_platform_knows_a_real_failure_of_host_memory(name):
    with pytest.raises(RuntimeError) as failure:
        torch.empty(2**50, dtype=torch.uint8)
    assert get_platform(name).translate_error(failure.value).requested_bytes == 2**50


@pytest.mark.parametrize(("code", "kind"), [(507035, "device_lost"), (507008, "other"), (207018, "out_of_memory")])
def test_npu_codes(code, kind):
    error = get_platform("npu").translate_error(RuntimeError(f"NPU function error: call, error code is {code}"))
    assert type(error) is KINDS[kind]


def test_a_cuda_code_counts_whatever_its_text():
    exception = torch.AcceleratorError("CUDA error: out of memory")
    exception.error_code = 719
    assert isinstance(get_platform("cuda").translate_error(exception), DeviceLostError)
