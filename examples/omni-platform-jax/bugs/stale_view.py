"""A transposed tensor does not see later writes. This needs only torchax, and fails for as long as the bug stands."""

import torch
import torchax

torchax.enable_globally()
x = torch.ones(1, 2).to("jax")
view = x.t()
x.add_(1)
assert view.tolist() == [[2], [2]], view.tolist()
