"""A call of a denoiser, held as data so that it can be made later, on another thread, or as part of a batch."""

from dataclasses import dataclass

import torch

from omni_diffusers.payload import Arguments


@dataclass(eq=False)
class DenoiserCall:
    """A call that a pipeline has asked for, and that has not been made yet."""

    module: torch.nn.Module
    arguments: Arguments  # all by name, also those that the pipeline gave by position
    device_type: str
    autocast: torch.dtype | None  # autocast belongs to a thread, so it must travel with the call

    def forward(self, arguments: Arguments | None = None) -> object:
        """Make the call, with its own arguments or with others, and return the denoiser's output."""
        if arguments is None:
            arguments = self.arguments
        # A UNet empties its list of an adapter's residuals, and a call may be made more than once.
        arguments = {name: list(value) if type(value) is list and value else value for name, value in arguments.items()}
        if self.autocast is None:
            return self.module(**arguments)
        with torch.autocast(self.device_type, self.autocast):
            return self.module(**arguments)
