"""The CUDA platform's TF32 switches, which a build of torch for the CPU has too."""

import pytest
import torch

from omni_core import Settings, get_platform
from omni_cuda.tf32 import tf32_switches

matmul = torch.backends.cuda.matmul
cudnn = torch.backends.cudnn


def switches():
    """What the kernels follow, and then the older flags. A flag that torch refuses to give is None."""
    values = [matmul.fp32_precision, cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision]
    for backend in (matmul, cudnn):
        try:
            values.append(backend.allow_tf32)
        except RuntimeError:
            values.append(None)
    return values


@pytest.fixture(autouse=True)
def _restored():
    state = tf32_switches.state
    yield
    torch.backends.fp32_precision = "none"
    tf32_switches.state = state


@pytest.mark.parametrize("allow_tf32", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "value"),
    [
        (torch.backends, "fp32_precision", "none"),
        (torch.backends, "fp32_precision", "tf32"),
        (torch.backends, "fp32_precision", "ieee"),
        (matmul, "fp32_precision", "tf32"),
        (cudnn.conv, "fp32_precision", "ieee"),
        (matmul, "allow_tf32", True),
        (cudnn, "allow_tf32", False),
    ],
)
def test_the_setting_holds_whatever_the_program_has_set(owner, name, value, allow_tf32):
    setattr(owner, name, value)
    before = switches()
    with get_platform("cuda").precision(Settings(allow_tf32=allow_tf32)):
        assert switches() == ["tf32" if allow_tf32 else "ieee"] * 3 + [allow_tf32] * 2
    assert switches() == before
