"""A slice cannot be indexed with a tensor. This needs only torchax, and fails for as long as the bug stands."""

import torch
import torchax

torchax.enable_globally()
x = torch.arange(4.0).to("jax")
rows = torch.tensor([1, 0]).to("jax")
assert x[2:][rows].tolist() == [3, 2]
