"""Seeds, of which host noise uses only the low 32 bits, as torch's generator for the CPU does."""

import secrets

_HOST_SEEDS = 2**32


def fresh_seed() -> int:
    """A random seed that host noise uses whole."""
    return secrets.randbelow(_HOST_SEEDS)


def host_seed_warning(request: object) -> str | None:
    """What an output of host noise must say if its seed is too large, and so stands for another."""
    seed = getattr(request, "seed", None)
    is_greedy = getattr(request, "temperature", None) == 0
    if not isinstance(seed, int) or seed < _HOST_SEEDS or is_greedy:
        return None
    return (
        f"seed {seed} gives the same host noise as seed {seed % _HOST_SEEDS}, since torch keeps only 32 bits of it; "
        "generator_device 'portable' uses the whole seed"
    )
