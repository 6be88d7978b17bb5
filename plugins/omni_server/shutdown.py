"""How far the server has come in stopping."""

import asyncio
from dataclasses import dataclass, field


@dataclass
class Shutdown:
    """A stop has two phases. The work under way may finish at first, and what is left is then cancelled."""

    has_begun: bool = False
    out_of_time: asyncio.Event = field(default_factory=asyncio.Event)  # set when the second phase begins
