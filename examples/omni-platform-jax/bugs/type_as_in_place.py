"""`type_as` changes the dtype of its own input. This needs only torchax, and fails for as long as the bug stands."""

import torch
import torchax

torchax.enable_globally()
x = torch.ones(2).to("jax")
x.type_as(torch.tensor([1], dtype=torch.int32).to("jax"))
assert x.dtype == torch.float32, x.dtype
