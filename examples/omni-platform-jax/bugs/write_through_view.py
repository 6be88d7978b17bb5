"""A write through a reshaped view is lost. This needs only torchax, and fails for as long as the bug stands."""

import torch
import torchax

torchax.enable_globally()
x = torch.ones(2, 2).to("jax")
x.view(-1).mul_(2)
assert x.tolist() == [[2, 2], [2, 2]], x.tolist()
