"""What two denoiser calls must have in common to share a graph."""

from collections.abc import Hashable

from torch import Tensor, nn

from omni_diffusers.batching.arguments import flatten
from omni_diffusers.batching.denoiser_call import DenoiserCall

_SWITCH_TYPES = (bool, int, float, str)


class CallKeys:
    """Makes the keys of one denoiser's calls. A graph fixes all that Python decides, so all of that is in the key."""

    def __init__(self, denoiser: nn.Module) -> None:
        layers = list(denoiser.modules())
        processors = [vars(layer)["processor"] for layer in layers if "processor" in vars(layer)]
        self._tables = [getattr(part, "__dict__", {}) for part in (*layers, *processors)]
        # Some pipelines flip a layer's switch between two steps.
        self._switches = [
            (table, name) for table in self._tables for name, value in table.items() if type(value) in _SWITCH_TYPES
        ]

    def key_of(self, call: DenoiserCall, adapters: Hashable) -> Hashable:
        """The key of a call whose arguments are plain. `adapters` stands for the LoRA adapters that are on."""
        forms = tuple((path, _form_of(leaf)) for path, leaf in flatten(call.arguments).items())
        switches = repr([table.get(name) for table, name in self._switches])
        return call.module, call.autocast, adapters, forms, switches

    def state(self) -> list[object]:
        """The layers' plain attributes. If a pass changes this, it does something that no graph would do."""
        values = [value for table in self._tables for value in table.values()]
        # Two such pairs are compared by their first items, and the second keeps the id from being used again.
        tensors = [(id(value), value) for value in values if isinstance(value, Tensor)]
        return [*tensors, *(repr(value) for value in values if type(value) in _SWITCH_TYPES)]


def _form_of(leaf: object) -> Hashable:
    if isinstance(leaf, Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return repr(leaf)
