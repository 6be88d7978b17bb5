"""Seeds for requests that have none."""

import secrets


def fresh_seed() -> int:
    """A random seed below 2^32, because host noise uses only that many bits of a seed."""
    return secrets.randbelow(2**32)
