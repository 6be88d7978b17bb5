"""What a vision model's processor has made of a prompt's pictures."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


@dataclass(frozen=True, eq=False)
class PictureInputs:
    """The model's arguments other than the tokens. They are pickled."""

    arguments: dict[str, Any]  # such as `pixel_values`, on the host
    key: bytes  # a hash of the pictures, since their tokens are only placeholders
    end: int  # the position after the last of those tokens

    @property
    def nbytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self.arguments) if isinstance(leaf, Tensor))

    def on_device(self, device: torch.device, dtype: torch.dtype) -> dict[str, Any]:
        def move(tensor: Tensor) -> Tensor:
            return tensor.to(device, dtype if tensor.is_floating_point() else tensor.dtype)

        return tree_map_only(Tensor, move, self.arguments)
