"""What one run did, as arrays that any process can read."""

from dataclasses import dataclass, field

import numpy as np

Arrays = dict[str, np.ndarray]  # by their place among a call's arguments or results


@dataclass
class Trace:
    draws: list[np.ndarray] = field(default_factory=list)
    inputs: list[Arrays] = field(default_factory=list)  # of each denoiser call
    outputs: list[Arrays] = field(default_factory=list)
    picture: np.ndarray = field(default_factory=lambda: np.empty(0))
    seed: int | None = None
    dtype: str = ""
    stream: str | None = None
    warnings: list[str] = field(default_factory=list)
