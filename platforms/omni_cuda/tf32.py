"""torch's TF32 switches as one attribute, which `switched` can set and restore. Importing this loads no torch.

torch has two sets of them: the `allow_tf32` flags, and the newer `fp32_precision` settings. The kernels follow the
newer set, libraries still read the older one, and reading a flag raises if the two disagree. So both are always set.
"""

from typing import Any, NamedTuple


class Tf32State(NamedTuple):
    """The two flags, and then the three `fp32_precision` settings."""

    matmul_flag: bool
    cudnn_flag: bool
    matmul: str
    conv: str
    rnn: str


TF32_ON = Tf32State(True, True, "tf32", "tf32", "tf32")
TF32_OFF = Tf32State(False, False, "ieee", "ieee", "ieee")


class _Tf32Switches:
    @property
    def state(self) -> Tf32State:
        matmul, cudnn = _backends()
        return Tf32State(
            matmul_flag=_read_flag(matmul, matmul.fp32_precision),
            cudnn_flag=_read_flag(cudnn, cudnn.conv.fp32_precision),
            matmul=matmul.fp32_precision,
            conv=cudnn.conv.fp32_precision,
            rnn=cudnn.rnn.fp32_precision,
        )

    @state.setter
    def state(self, state: Tf32State) -> None:
        matmul, cudnn = _backends()
        # The flags come first, because setting one overwrites the newer settings.
        matmul.allow_tf32 = state.matmul_flag
        cudnn.allow_tf32 = state.cudnn_flag
        matmul.fp32_precision = state.matmul
        cudnn.conv.fp32_precision = state.conv
        cudnn.rnn.fp32_precision = state.rnn


def _backends() -> tuple[Any, Any]:
    import torch

    return torch.backends.cuda.matmul, torch.backends.cudnn


def _read_flag(backend: Any, precision: str) -> bool:
    """A backend's `allow_tf32`. If torch refuses to give it, it is the opposite of what the newer setting says."""
    try:
        return backend.allow_tf32
    except RuntimeError:
        return precision != "tf32"


tf32_switches = _Tf32Switches()
