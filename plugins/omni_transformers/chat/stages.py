"""One stage's share of a language model: the stock class, built with the other stages' parts left out."""

from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from torch import nn

from omni_core import RunnerSpec, SetupError
from omni_transformers.loading import load_config, load_model
from omni_transformers.settings import TextSettings


class _Skipped(nn.Module):
    def forward(self, hidden_states: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return hidden_states


class _NoEmbedding(nn.Module):
    """Gives something of the right shape, which the stage's first layer then never sees."""

    weight: torch.Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self.register_buffer("weight", torch.empty(0), persistent=False)  # models ask it for their dtype and device

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return (ids[..., None] * torch.arange(1, self._size + 1, device=ids.device)).float().cos().to(self.weight.dtype)


class Stage:
    """Set `incoming` before a pass, and read `outgoing` after it."""

    def __init__(self, spec: RunnerSpec) -> None:
        index, count = spec.stage
        config = load_config(spec.model, spec.settings)
        with init_empty_weights():
            whole = transformers.AutoModelForCausalLM.from_config(
                config, trust_remote_code=spec.settings.trust_remote_code
            )
        sizes = _layer_counts(whole, spec)
        own, stock = range(sum(sizes[:index]), sum(sizes[: index + 1])), type(whole)
        is_first, is_last = index == 0, index == count - 1

        def __init__(model: Any, config: Any, *args: Any, **kwargs: Any) -> None:
            is_tied = getattr(config, "tie_word_embeddings", False)
            config.tie_word_embeddings = is_tied and is_last
            stock.__init__(model, config, *args, **kwargs)
            layers = _layers(model)
            for number in set(range(len(layers))) - set(own):
                layers[number] = _Skipped()
            if not is_first and not (is_last and is_tied):  # a tied head is stored under the embedding's name
                model.set_input_embeddings(_NoEmbedding(model.get_input_embeddings().embedding_dim))
            model._keys_to_ignore_on_load_unexpected = {".*"}  # the other stages' weights
            if not is_last:
                model.set_output_embeddings(_Skipped())

        kind = type(stock.__name__, (stock,), {"__init__": __init__, "__module__": stock.__module__})
        self.model = load_model(kind, spec)
        if isinstance(stand_in := self.model.get_input_embeddings(), _NoEmbedding):
            stand_in.to(getattr(torch, spec.settings.dtype))
        self.incoming: torch.Tensor | None = None
        self.outgoing: Any = None
        _layers(self.model)[own[0]].register_forward_pre_hook(self._take_input)
        _layers(self.model)[own[-1]].register_forward_hook(lambda _, __, output: setattr(self, "outgoing", output))

    def _take_input(self, layer: nn.Module, args: Any) -> Any:
        return None if self.incoming is None else (self.incoming.to(args[0].device), *args[1:])

    def check(self, device: torch.device) -> None:
        """That the hidden states are all that a stage needs from those before it."""
        outputs = []
        for token in (3, 5):
            self.model(torch.full((1, 2), token).to(device), use_cache=False)
            if not isinstance(self.outgoing, torch.Tensor):
                raise SetupError(
                    f"{type(self.model).__name__} cannot be split: its layers pass on more than one tensor"
                )
            outputs.append(self.outgoing)
            self.incoming = outputs[0]
        self.model(torch.full((1, 2), 7).to(device), use_cache=False)
        self.incoming = None
        if not torch.allclose(self.outgoing, outputs[1], rtol=1e-2, atol=1e-4):
            raise SetupError(f"{type(self.model).__name__} cannot be split: its layers read the tokens themselves")


def _layers(model: Any) -> nn.ModuleList:
    count = model.config.get_text_config().num_hidden_layers
    found = next((part for part in model.modules() if isinstance(part, nn.ModuleList) and len(part) == count), None)
    if found is None:
        raise SetupError(f"{type(model).__name__} cannot be split: it has no list of layers")
    return found


def _layer_counts(model: Any, spec: RunnerSpec) -> list[int]:
    """As the user says, or so that the stages do equal work, which gives the one with the head fewer layers."""
    layers, stages = _layers(model), spec.stage[1]
    if stages > len(layers):
        raise SetupError(f"pipeline_parallel_size is {stages}, and the model has {len(layers)} layers")
    if text := spec.settings.section(TextSettings).pipeline_layers:
        counts = [int(count) for count in text.split(",")]
        if len(counts) != stages or sum(counts) != len(layers):
            raise SetupError(f"pipeline_layers must be {stages} counts that add up to the model's {len(layers)} layers")
        return counts
    # One large product runs about twice as fast, for its size, as a layer's many small ops.
    head = model.get_output_embeddings().weight.numel() / sum(weight.numel() for weight in layers[-1].parameters())
    last = min(max(round((len(layers) + head / 2) / stages - head / 2), 1), len(layers) - stages + 1)
    rest, others = len(layers) - last, stages - 1
    return [*(rest // others + (stage < rest % others) for stage in range(others)), last]
