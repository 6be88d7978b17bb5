"""Checks of the host's generator, the device's, and the global ones."""

import torch

from omni_core.noise import NoiseSource
from omni_core.testing.subject import Subject, require, sample

_COUNT = 100_000
_CHANCE = 6 / _COUNT**0.5  # six standard errors: a sound generator fails once in a billion


def host_noise(subject: Subject) -> None:
    drawn = subject.platform.noise(7, "host", subject.index).randn([3, 21], device=subject.device)
    require(torch.equal(drawn.cpu(), sample(3, 21, seed=7)), "it is not torch's CPU stream", "do not override `noise`")
    _check_stream(subject, "host", "`noise`")


def device_noise(subject: Subject) -> str:
    _check_stream(subject, "device", "`device_noise`")
    return subject.platform.noise(0, "device", subject.index).name


def _check_stream(subject: Subject, stream: str, method: str) -> None:
    def source(seed: int) -> NoiseSource:
        return subject.platform.noise(seed, stream, subject.index)

    def draw(noise: NoiseSource) -> torch.Tensor:
        values = noise.normal((_COUNT,))
        seen = f"asked for {_COUNT} float32 values, it gave {tuple(values.shape)} of {values.dtype}"
        require((values.shape, values.dtype) == ((_COUNT,), torch.float32), seen, method)
        return values.cpu().double()

    alone = source(1)
    first, second = draw(alone), draw(alone)
    require(torch.equal(first, draw(source(1))), "one seed gave two results", f"seed the generator in {method}")

    before = subject.platform.get_rng_state(subject.index)
    ours, neighbour = source(1), source(2)
    beside = [draw(ours), draw(neighbour), draw(ours)]
    untouched = all(map(torch.equal, before, subject.platform.get_rng_state(subject.index)))
    apart = torch.equal(beside[0], first) and torch.equal(beside[2], second) and untouched
    require(apart, "two requests share a generator", f"make a new one in each call of {method}")

    pairs = {"seeds 1 and 2": (first, beside[1]), "two draws": (first, second), "neighbours": (first[1:], first[:-1])}
    for name, pair in pairs.items():
        correlation = torch.corrcoef(torch.stack(pair))[0, 1].item()
        require(abs(correlation) < _CHANCE, f"{name} correlate by {correlation:.3f}", f"the generator of {method}")

    gap = (torch.special.ndtr(first.sort().values) - torch.linspace(0, 1, _COUNT)).abs().max()  # Kolmogorov-Smirnov
    normal = gap < _CHANCE / 1.8 and abs(first.std() - 1) < _CHANCE and first.abs().max() > 3.5
    seen = f"mean {first.mean():.3f}, deviation {first.std():.3f}, largest {first.abs().max():.2f}"
    require(normal, f"the values are not standard normal ({seen})", f"the generator of {method}")


def global_generators(subject: Subject) -> None:
    """They are the backstop for draws that name no generator, such as dropout."""
    platform, index = subject.platform, subject.index

    def draw() -> list[list[float]]:
        return [torch.randn(8, device=device).tolist() for device in ("cpu", subject.device)]

    outside = platform.get_rng_state(index)
    try:
        platform.seed_rng(index, 1)
        state, first = platform.get_rng_state(index), draw()
        platform.set_rng_state(index, state)
        require(draw() == first, "a saved state does not repeat its draws", "`get_rng_state` and `set_rng_state`")
        platform.seed_rng(index, 1)
        require(draw() == first, "one seed gave two results", "seed the host and the device in `seed_rng`")
    finally:
        platform.set_rng_state(index, outside)
