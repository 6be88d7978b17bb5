"""Says what kind of wrong a wrong result is, by trying to make the same one on the host."""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch

from omni_parity.ops.op_call import Call


def higher(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.float() if tensor.element_size() < 4 else tensor.double()


def errors(got: torch.Tensor, truth: torch.Tensor) -> np.ndarray:
    """The RMS error and the largest, relative to the same of the truth. What is masked in both does not count."""
    if got.is_complex():
        got, truth = torch.view_as_real(got), torch.view_as_real(truth)
    lowest = torch.finfo(got.dtype).min / 2
    got = got.to(wide := torch.promote_types(truth.dtype, torch.float32))
    truth = truth.to(wide)
    if not (truth.abs().max() < -lowest):
        moot = truth.isnan() | (truth.isinf() & (got == truth)) | ((got <= lowest) & (truth <= lowest))
        got, truth = got.masked_fill(moot, 0), truth.masked_fill(moot, 0)
    gap = (got - truth).abs()
    if not (peak := float(gap.max())) < np.inf:
        return np.array([np.inf, np.inf])
    scale = max(float(truth.abs().max()), peak, 1e-30)  # also keeps the squares in range
    return np.array([float((gap / scale).norm() / (truth / scale).norm().clamp_min(1e-6)), peak / scale])


def _fraction_bits(bits: int, rounds: bool, tensor: torch.Tensor) -> torch.Tensor:
    dropped = 23 - bits
    words = tensor.float().contiguous().view(torch.int32) + (1 << dropped - 1 if rounds else 0)
    return (words >> dropped << dropped).view(torch.float32).to(tensor.dtype)


def truncates(got: torch.Tensor, right: torch.Tensor, truth: torch.Tensor) -> bool:
    """Its error is only twice that of rounding, so no bound on the size would tell."""
    if got.dtype not in (torch.bfloat16, torch.float16):
        return False
    cut = _fraction_bits(7 if got.dtype == torch.bfloat16 else 10, False, truth).to(got.dtype)
    telling = cut != right
    return int(telling.sum()) >= 64 and float((got == cut)[telling].float().mean()) > 0.95 and _share(got == cut) > 0.95


def _share(flags: torch.Tensor) -> float:
    return float(flags.float().mean())


_CASTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "rounded to 10 fraction bits, as TF32 and float16 do": partial(_fraction_bits, 10, True),
    "cut to 10 fraction bits, as TF32 does": partial(_fraction_bits, 10, False),
    "cast to bfloat16": lambda tensor: tensor.bfloat16().to(tensor.dtype),
    "cast to float16": lambda tensor: tensor.half().to(tensor.dtype),
}


def diagnose(host: Call, index: int, got: torch.Tensor, truth: torch.Tensor) -> tuple[str, str]:
    """The kind of cause, and a clause for its evidence."""
    if got.is_complex():
        return "kernel", ""
    if (overflowed := got.isinf() & truth.isfinite()).any():
        return "precision", f": it overflows, from {float(truth[overflowed].abs().min()):.3g} on"
    if got.isnan().any():
        return "kernel", ": it makes NaN from numbers"
    error, peak = errors(got, truth)[0], float(got.abs().max())

    def explains(attempt: torch.Tensor) -> bool:
        return bool(errors(got, attempt)[0] < error / 3)

    if peak and explains(truth.clamp(-peak, peak)):
        return "precision", f": it saturates at {peak:.3g}"
    for how, cast in _CASTS.items():
        if explains(cast(truth)):
            return "precision", f": its result is {how}"
        narrowed = host.on_host(lambda tensor, cast=cast: cast(higher(tensor))).results()[index]  # type: ignore[misc]
        if explains(narrowed) or (narrowed.is_floating_point() and explains(cast(narrowed))):
            return "precision", f": its inputs are {how}"
    return "kernel", ""
