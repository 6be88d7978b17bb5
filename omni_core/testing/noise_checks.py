"""Checks the host's noise, the device's own, the portable stream, and torch's global generators."""

import torch
from torch import Tensor

from omni_core.noise import NoiseSource
from omni_core.sdk.portable_noise import PortableNoise
from omni_core.testing.subject import CheckFailure, Subject

_COUNT = 100_000  # values in each draw
# Limits that a sound generator passes all but once in a billion times.
_SIX_STANDARD_ERRORS = 6 / _COUNT**0.5
_KOLMOGOROV_SMIRNOV_LIMIT = _SIX_STANDARD_ERRORS / 1.8
_LEAST_EXTREME = 3.5  # some value must be further from zero than this, or the tails are cut off


def check_host_noise(subject: Subject) -> None:
    """The host's stream reaches the device as torch's CPU generator gives it."""
    source = subject.platform.noise(7, "host", subject.index)
    drawn = source.randn([3, 21], device=subject.device)
    if not torch.equal(drawn.cpu(), subject.sample(3, 21, seed=7)):
        raise CheckFailure("it is not torch's CPU stream", fix="do not override `noise`")
    _StreamChecks(subject, "host", method="`noise`").run()


def check_device_noise(subject: Subject) -> str:
    """The device's own stream is fit to be a request's noise. The detail is the stream's name."""
    _StreamChecks(subject, "device", method="`device_noise`").run()
    return subject.platform.noise(0, "device", subject.index).name


def check_portable_noise(subject: Subject) -> None:
    """The device computes the portable stream's integers exactly as the host does."""
    with subject.on_host():
        expected = PortableNoise(7, torch.device("cpu")).other(torch.rand, (_COUNT,))
    drawn = subject.platform.noise(7, "portable", subject.index).other(torch.rand, (_COUNT,))
    if not torch.equal(drawn.cpu(), expected):
        raise CheckFailure("its values are not the host's", fix="multiplication, `^`, `&` and `>>` in int64")
    _StreamChecks(subject, "portable", method="`log`, `sqrt` and `cos`").run()


class _StreamChecks:
    """The checks that any value of `generator_device` must pass. `method` is the one to name in a failure."""

    def __init__(self, subject: Subject, generator_device: str, method: str) -> None:
        self._subject = subject
        self._platform = subject.platform
        self._index = subject.index
        self._generator_device = generator_device
        self._method = method

    def run(self) -> None:
        source = self._open(seed=1)
        first = self._draw(source)
        second = self._draw(source)
        if not torch.equal(self._draw(self._open(seed=1)), first):
            raise CheckFailure("one seed gave two results", fix=f"seed the generator in {self._method}")
        self._check_isolated(first, second)

        of_other_seed = self._draw(self._open(seed=2))
        with self._subject.on_host():
            self._check_uncorrelated("seeds 1 and 2", first, of_other_seed)
            self._check_uncorrelated("two draws", first, second)
            self._check_uncorrelated("neighbours", first[1:], first[:-1])
            self._check_normal(first)

    def _open(self, seed: int) -> NoiseSource:
        return self._platform.noise(seed, self._generator_device, self._index)

    def _draw(self, source: NoiseSource) -> Tensor:
        values = source.normal((_COUNT,))
        if values.shape != (_COUNT,) or values.dtype != torch.float32:
            seen = f"asked for {_COUNT} float32 values, it gave {tuple(values.shape)} of {values.dtype}"
            raise CheckFailure(seen, fix=self._method)
        return values.cpu().double()

    def _check_isolated(self, first: Tensor, second: Tensor) -> None:
        """Seed 1 gives the same two draws while another request draws too, and the global generators do not move."""
        states_before = self._platform.get_rng_state(self._index)
        source = self._open(seed=1)
        other_request = self._open(seed=2)
        first_again = self._draw(source)
        self._draw(other_request)
        second_again = self._draw(source)
        states_after = self._platform.get_rng_state(self._index)

        draws_repeat = torch.equal(first_again, first) and torch.equal(second_again, second)
        states_are_kept = all(map(torch.equal, states_before, states_after))
        if not (draws_repeat and states_are_kept):
            raise CheckFailure("two requests share a generator", fix=f"make a new one in each call of {self._method}")

    def _check_uncorrelated(self, what: str, first: Tensor, second: Tensor) -> None:
        correlation = torch.corrcoef(torch.stack([first, second]))[0, 1].item()
        if not abs(correlation) < _SIX_STANDARD_ERRORS:  # written so that NaN fails too
            raise CheckFailure(f"{what} correlate by {correlation:.3f}", fix=f"the generator of {self._method}")

    def _check_normal(self, values: Tensor) -> None:
        quantiles = torch.special.ndtr(values.sort().values)
        distance = (quantiles - torch.linspace(0, 1, _COUNT)).abs().max()  # the Kolmogorov-Smirnov statistic
        deviation = values.std()
        largest = values.abs().max()
        has_shape = distance < _KOLMOGOROV_SMIRNOV_LIMIT
        has_spread = abs(deviation - 1) < _SIX_STANDARD_ERRORS
        has_tails = largest > _LEAST_EXTREME
        if not (has_shape and has_spread and has_tails):
            figures = f"mean {values.mean():.3f}, deviation {deviation:.3f}, largest {largest:.2f}"
            raise CheckFailure(f"the values are not standard normal ({figures})", f"the generator of {self._method}")


def check_global_generators(subject: Subject) -> None:
    """torch's global generators can be seeded, saved and restored.

    The runtime relies on that for the draws that it cannot send to a request's noise source, such as those of dropout.
    """
    platform = subject.platform
    index = subject.index
    original_state = platform.get_rng_state(index)
    try:
        platform.seed_rng(index, 1)
        seeded_state = platform.get_rng_state(index)
        expected = _global_draws(subject.device)

        platform.set_rng_state(index, seeded_state)
        if _global_draws(subject.device) != expected:
            raise CheckFailure("a saved state does not repeat its draws", fix="`get_rng_state` and `set_rng_state`")

        platform.seed_rng(index, 1)
        if _global_draws(subject.device) != expected:
            raise CheckFailure("one seed gave two results", fix="seed the host and the device in `seed_rng`")
    finally:
        platform.set_rng_state(index, original_state)


def _global_draws(device: torch.device) -> list[float]:
    """A few values from the host's global generator, and then a few from the device's."""
    return torch.randn(8, device="cpu").tolist() + torch.randn(8, device=device).tolist()
