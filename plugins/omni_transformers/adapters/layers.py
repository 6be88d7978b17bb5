"""Adds all the adapters to a model at once, and switches them for each token.

A layer's adapters are laid side by side, as one of their total rank. Between its two products, each token's values are
multiplied by its request's scales, which are zero for the adapters that it does not use. So a batch of any mixture
launches the same kernels, and fits one graph.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from itertools import cycle, islice

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core import Lora, RunnerSpec, SetupError
from omni_core.sdk import Cut, Transfers, TrialError, trial_failure
from omni_transformers.adapters.reading import Update, read_adapter

_RANK_STEP = 32  # the kernels are fastest if the total rank is a multiple of this
_MAX_IN_REQUEST = 16  # as the `lora` field allows


class _Gates:
    """What the layers multiply their adapters' values by in the pass that is under way: [tokens, total rank]."""

    of_tokens: Tensor | None = None  # None turns all adapters off
    of_logits: Tensor | None = None  # for the head, which gets only some of the tokens


class _LayerAdapters(nn.Module):
    """A child of the layer that it adapts, whose output it changes through a hook."""

    def __init__(self, update: Update, gates: _Gates, is_head: bool, cut: Cut | None) -> None:
        """With the `cut` of the layer's weight, it keeps only what belongs to this rank's outputs or inputs."""
        super().__init__()
        self.down = _linear(update.down, cut if cut and cut.axis == 1 else None)
        self.up = _linear(update.up, cut if cut and cut.axis == 0 else None)
        self._gates = gates
        self._is_head = is_head

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        gates = self._gates.of_logits if self._is_head else self._gates.of_tokens
        if gates is None:
            return output
        return output + self.up(self.down(x.to(gates.dtype)) * gates).to(output.dtype)


def _add_adapters(layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> Tensor:
    return layer.adapters(args[0], output)  # type: ignore[operator]


def _linear(weight: Tensor, cut: Cut | None) -> nn.Linear:
    if cut:
        weight = cut.of(weight).clone(memory_format=torch.contiguous_format)
    layer = nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if cut:
        cut.note(layer, "weight")
    return layer


class Adapters:
    """The adapters of `lora_modules`, in one model or one stage of it.

    A token names its adapters in `num_columns` integers. Each has an adapter's number above the bits of its scale.
    """

    def __init__(self, model: nn.Module, make_skeleton: Callable[[], nn.Module], spec: RunnerSpec) -> None:
        """`make_skeleton` builds the whole model on the meta device."""
        sources = spec.settings.lora_modules or {}
        with spec.platform.host_context():
            adapters = [read_adapter(name, source, make_skeleton, spec.settings) for name, source in sources.items()]
        ranks = [max(len(update.down) for update in updates.values()) for updates in adapters]
        ranks.append(-sum(ranks) % _RANK_STEP)  # this padding belongs to a further adapter, which nobody names
        self.num_columns = min(len(adapters), _MAX_IN_REQUEST)
        self._numbers = {name: number for number, name in enumerate(sources)}
        self._dtype = getattr(torch, spec.settings.dtype)
        self._upload = Transfers(spec).upload
        self._owners = self._upload(np.repeat(np.arange(len(ranks)), ranks))  # the adapter of each unit of rank
        self._gates = _Gates()

        layers = dict(model.named_modules())
        head = model.get_output_embeddings()  # type: ignore[operator]
        for name in sorted({name for updates in adapters for name in updates}):
            layer = layers.get(name)
            if layer is None and spec.stage[1] == 1:
                raise SetupError(f"a LoRA adapts {name}, which a transform has removed")
            if layer is not None and next(layer.parameters(), None) is not None:  # otherwise another stage has it
                with spec.platform.host_context():
                    update = _side_by_side([updates.get(name) for updates in adapters], ranks, self._dtype)
                    layer_adapters = _LayerAdapters(update, self._gates, layer is head, Cut.noted(layer, "weight"))
                layer.adapters = layer_adapters.to(self._owners.device)
                layer.register_forward_hook(_add_adapters, prepend=True)
                if spec.settings.tuned:
                    spec.platform.kernels().tune(layer.adapters)
        self._try_on(model)

    def columns_of(self, loras: Sequence[Sequence[Lora]]) -> np.ndarray:
        """The table of int64, [columns, sequences], for the adapters of some sequences."""
        words = np.zeros((len(loras), self.num_columns, 2), np.int32)
        for own_words, own_loras in zip(words, loras, strict=True):
            for word, lora in zip(own_words, own_loras, strict=False):
                word[:] = np.float32(lora.scale).view(np.int32), self._numbers[lora.name]
        return words.view("<i8")[..., 0].T

    def samples(self, count: int) -> list[Lora]:
        """Some adapters, for the rows of a trial."""
        return [Lora(name=name) for name in islice(cycle(self._numbers), count)]

    @contextmanager
    def switched(self, columns: Sequence[Tensor], logits_to_keep: Tensor | int = 0) -> Iterator[None]:
        """Give each token of a pass the adapters that its columns name. One token's columns serve for all."""
        words = torch.stack(list(columns), dim=1).view(torch.int32)
        scales, numbers = words[:, 0::2, None].view(torch.float32), words[:, 1::2, None]
        # An adapter is named once at most, so the extremes pick its scale, and no sum is needed.
        chosen = torch.where(numbers == self._owners, scales, 0.0)
        gates = torch.where(chosen.amax(1) > 0, chosen.amax(1), chosen.amin(1)).to(self._dtype)
        self._gates.of_tokens = self._gates.of_logits = gates
        if isinstance(logits_to_keep, Tensor):
            self._gates.of_logits = gates.index_select(0, logits_to_keep)
        try:
            yield
        finally:
            self._gates.of_tokens = self._gates.of_logits = None

    def of_sequence(self, loras: Sequence[Lora]) -> AbstractContextManager[None]:
        """Give every token of a pass these adapters."""
        return self.switched(self._upload(self.columns_of([loras]).copy()).unbind())

    def _try_on(self, model: nn.Module) -> None:
        """Refuse an adapter for a layer that gets only some tokens of a row, or gets them in another order."""
        ids = self._upload(np.arange(3, 10)[None])

        def run() -> None:
            with self.switched(self._upload(self.columns_of([[]] * ids.numel()).copy()).unbind()):
                output = model(ids, use_cache=False).logits
            if not torch.equal(output, model(ids, use_cache=False).logits):
                raise TrialError("they change the output even when they are off")

        failure = trial_failure(run, together=True)
        if failure:
            raise SetupError(f"the LoRA adapters cannot be switched for each token of this model: {failure}")


def _side_by_side(updates: list[Update | None], ranks: list[int], dtype: torch.dtype) -> Update:
    """One update that has each adapter's in its own units of rank. An adapter that leaves the layer alone has zeros."""
    first = next(update for update in updates if update)
    absent = Update(first.down[:0], first.up[:, :0])
    parts = [(update or absent, rank) for update, rank in zip([*updates, None], ranks, strict=True)]
    down = torch.cat([F.pad(each.down, (0, 0, 0, rank - len(each.down))) for each, rank in parts])
    up = torch.cat([F.pad(each.up, (0, rank - len(each.down))) for each, rank in parts], dim=1)
    return Update(down.to(dtype), up.to(dtype))
