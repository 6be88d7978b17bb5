"""Loads a language model whole, or only the layers of one pipeline stage, or one rank's share of either.

A stage is the stock model class, in which placeholders without weights stand for the parts of the other stages. So
the model's own `forward` still runs, and works out positions and masks as usual.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import TrialError, subclass_with, trial_failure
from omni_transformers.adapters.layers import Adapters
from omni_transformers.compiled import without_compiler
from omni_transformers.decoding.merged_linears import fuse_linears
from omni_transformers.model.loading import build_skeleton, deploy, load_config, load_model, stored_method
from omni_transformers.settings import TextSettings
from omni_transformers.tensor_parallel.joining import join_ranks
from omni_transformers.tensor_parallel.loading import finish_loading, plan_of, rank_class
from omni_transformers.tensor_parallel.plan import cannot_split
from omni_transformers.trials import make_packable, trial_tokens
from omni_transformers.vision.reader import language_model_class


@dataclass(frozen=True)
class ModelStage:
    """The part of a model that one worker computes. Without a pipeline, that is the whole model."""

    model: PreTrainedModel
    entry_layer: nn.Module | None = None  # takes the hidden states of the stage before, if there is one
    exit_layer: nn.Module | None = None  # makes the hidden states for the next stage, if there is one
    sample_input: Tensor | None = None  # hidden states of one token, in the form in which the entry layer takes them
    adapters: Adapters | None = None

    @property
    def is_last(self) -> bool:
        return self.exit_layer is None

    def run(self, forward: Callable[[], Tensor], incoming: Tensor | None) -> Tensor:
        """Call `forward`, which runs the model once, with the `incoming` hidden states of the stage before.

        The last stage returns what `forward` returns. Any other returns its own hidden states.
        """
        with _input_replaced(self.entry_layer, incoming):
            if self.exit_layer is None:
                return forward()
            return _output_of(self.exit_layer, forward)


def load_stage(spec: RunnerSpec, reads_pictures: bool = False) -> ModelStage:
    """Load the spec's stage of the model, apply the transforms, put it on its device, and add the adapters."""
    config = load_config(spec.model, spec.settings)
    model_class = language_model_class(config, reads_pictures)
    stage = _load_layers(model_class, config, spec)
    if not spec.settings.lora_modules:
        return stage
    with without_compiler(stage.model):
        adapters = Adapters(stage.model, partial(build_skeleton, model_class, config, spec.settings), spec)
    return replace(stage, adapters=adapters)


def _load_layers(model_class: type[PreTrainedModel], config: PreTrainedConfig, spec: RunnerSpec) -> ModelStage:
    index, count = spec.stage
    if count == 1 and spec.settings.section(TextSettings).pipeline_layers:
        raise SetupError("pipeline_layers needs pipeline_parallel_size; set both, or neither")
    model = _load_own_part(model_class, config, spec)
    if count == 1:
        return ModelStage(_deploy(model, spec))

    embedding = model.get_input_embeddings()
    if isinstance(embedding, _SkippedEmbedding):
        embedding.to(getattr(torch, spec.settings.dtype))
    num_layers = len(_layers(model))
    own = [number for number, layer in enumerate(_layers(model)) if not isinstance(layer, _Skipped)]

    model = _deploy(model, spec)
    layers = _layers(model)  # a transform may have replaced them
    if len(layers) != num_layers:
        raise _cannot_have_stages(model, "a transform has changed the number of its layers")
    failure = trial_failure(partial(make_packable, model, spec, is_decoder=True))
    if failure:  # checked first, because such a model may fail the next trial with a far less helpful error
        raise split_needs_packing(model, failure)
    first_layer = layers[own[0]]
    last_layer = layers[own[-1]]
    failure = trial_failure(partial(_try_split, model, first_layer, last_layer, spec), together=True)
    if failure:
        raise _cannot_have_stages(model, f"a stage of it cannot run by itself ({failure})")
    exit_layer = last_layer if index < count - 1 else None
    if index == 0:
        return ModelStage(model, exit_layer=exit_layer)
    ids = torch.ones((1, 1), dtype=torch.int64).to(spec.platform.device(spec.device_index))
    sample_input = _output_of(last_layer, partial(model, ids, use_cache=False))[0]
    return ModelStage(model, first_layer, exit_layer, sample_input)


def _load_own_part(model_class: type[PreTrainedModel], config: PreTrainedConfig, spec: RunnerSpec) -> PreTrainedModel:
    if spec.stage[1] == spec.layout.ranks == 1:
        return load_model(model_class, spec)
    whole = build_skeleton(model_class, config, spec.settings)
    own_class = _stage_class(type(whole), spec) if spec.stage[1] > 1 else type(whole)
    if spec.layout.ranks > 1:
        own_class = rank_class(own_class, spec, _keeps_rounding(whole, spec))
    skeleton = build_skeleton(own_class, whole.config, spec.settings)
    return load_model(own_class, spec, skeleton=skeleton, skipped_weights=_skipped_prefixes(skeleton))


def _keeps_rounding(model: PreTrainedModel, spec: RunnerSpec) -> bool:
    """Whether each output of a linear layer must come from one rank, as its inputs share a unit or a scale."""
    method = stored_method(spec)
    if method == "bitsandbytes":
        raise cannot_split(model, "bitsandbytes packs each weight as a whole")
    return method is not None or any(transform.name != "compile" for transform in spec.transforms)


def _deploy(model: PreTrainedModel, spec: RunnerSpec) -> PreTrainedModel:
    """Transform, place and tune the model, join it to the other ranks' shares, and merge its linear layers."""
    plan = plan_of(model)
    if plan:
        with spec.platform.host_context() if model.device.type == "cpu" else nullcontext():
            finish_loading(model, plan)
    model = deploy(model, spec)

    def run_model() -> Tensor:
        ids = torch.tensor([trial_tokens(model.config.get_text_config(), 3, salt=1)])
        return model(ids.to(spec.platform.device(spec.device_index)), use_cache=False).logits

    with without_compiler(model):
        if plan:
            join_ranks(model, plan, spec)
        fuse_linears(model, run_model, spec)
    return model


def split_needs_packing(model: PreTrainedModel, reason: str) -> SetupError:
    """Return the error for a model that cannot run as a pipeline, because its sequences cannot be packed."""
    return _cannot_have_stages(model, f"a stage computes many requests in one pass, and this model cannot, as {reason}")


def _cannot_have_stages(model: PreTrainedModel, reason: str) -> SetupError:
    """Return the error for a model that cannot run as a pipeline."""
    return SetupError(
        f"{type(model).__name__} cannot be split into pipeline stages: {reason}; leave pipeline_parallel_size at 1, "
        "and use data_parallel_size to run it on several devices"
    )


@contextmanager
def _input_replaced(layer: nn.Module | None, hidden_states: Tensor | None) -> Iterator[None]:
    """Give the layer these hidden states in place of its own input. If either is None, this does nothing."""
    if layer is None or hidden_states is None:
        yield
        return

    def replace(module: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        return (hidden_states, *args[1:])

    with layer.register_forward_pre_hook(replace, prepend=True):  # so that other hooks see the true input
        yield


def _output_of(layer: nn.Module, forward: Callable[[], object]) -> Tensor:
    """Call `forward`, and return what the layer gave during that call."""
    outputs = []
    with layer.register_forward_hook(lambda module, args, output: outputs.append(output)):
        forward()
    return outputs[-1]


def _try_split(model: PreTrainedModel, first_layer: nn.Module, last_layer: nn.Module, spec: RunnerSpec) -> None:
    """Raise `TrialError` unless one tensor of hidden states is all that the stage needs from those before it."""

    def run(token: int, incoming: Tensor | None) -> Tensor:
        ids = torch.full((1, 2), token).to(spec.platform.device(spec.device_index))
        with _input_replaced(first_layer, incoming):
            output = _output_of(last_layer, partial(model, ids, use_cache=False))
        if not isinstance(output, Tensor):
            raise TrialError("its layers pass on more than one tensor")
        return output

    incoming = run(3, None)
    # With the same hidden states coming in, other tokens must make no difference.
    if not torch.allclose(run(7, incoming), run(5, incoming), rtol=1e-2, atol=1e-4):
        raise TrialError("its layers read the tokens themselves")


class _Skipped(nn.Module):
    """Stands for a layer or the head of another stage, and passes its input on."""

    def forward(self, hidden_states: Tensor, *args: object, **kwargs: object) -> Tensor:
        return hidden_states


class _SkippedEmbedding(nn.Module):
    """Stands for the first stage's embedding. Its values vary with the token, which the start-up trials need."""

    weight: Tensor

    def __init__(self, size: int) -> None:
        super().__init__()
        self._size = size
        self.register_buffer("weight", torch.empty(0), persistent=False)  # models ask it for their dtype and device

    def forward(self, ids: Tensor) -> Tensor:
        frequencies = torch.arange(1, self._size + 1, device=ids.device)
        return (ids[..., None] * frequencies).float().cos().to(self.weight.dtype)


def _skipped_prefixes(stage: PreTrainedModel) -> tuple[str, ...]:
    """Return how the names of the other stages' weights begin."""
    placeholders = (_Skipped, _SkippedEmbedding)
    return tuple(f"{name}." for name, module in stage.named_modules() if isinstance(module, placeholders))


def _stage_class(stock_class: type[PreTrainedModel], spec: RunnerSpec) -> type[PreTrainedModel]:
    """Return a subclass of the stock model that drops the other stages' parts, so their weights are never read."""
    index, count = spec.stage
    is_first = index == 0
    is_last = index == count - 1

    def __init__(model: PreTrainedModel, config: PreTrainedConfig, *args: object, **kwargs: object) -> None:
        has_tied_head = is_last and getattr(config, "tie_word_embeddings", False)
        config.tie_word_embeddings = has_tied_head
        stock_class.__init__(model, config, *args, **kwargs)

        counts = _layer_counts(model, spec)
        start = sum(counts[:index])
        layers = _layers(model)
        for number in range(len(layers)):
            if not start <= number < start + counts[index]:
                layers[number] = _Skipped()
        if not is_first and not has_tied_head:  # a tied head is stored under the embedding's name
            model.set_input_embeddings(_SkippedEmbedding(model.get_input_embeddings().embedding_dim))
        if not is_last:
            model.set_output_embeddings(_Skipped())
        model._keys_to_ignore_on_load_unexpected = {".*"}  # the other stages' weights

    return subclass_with(stock_class, __init__=__init__)


def _layers(model: PreTrainedModel) -> nn.ModuleList:
    """Find the model's list of decoder layers, by its length."""
    num_layers = model.config.get_text_config().num_hidden_layers
    for module in model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == num_layers:
            return module
    raise _cannot_have_stages(model, "it has no list of layers")


def _layer_counts(model: PreTrainedModel, spec: RunnerSpec) -> list[int]:
    """Return the number of layers in each stage: those of `pipeline_layers`, or else those that even out the work."""
    num_layers = len(_layers(model))
    num_stages = spec.stage[1]
    if num_stages > num_layers:
        raise SetupError(f"pipeline_parallel_size is {num_stages}, and the model has {num_layers} layers; lower it")
    setting = spec.settings.section(TextSettings).pipeline_layers
    if not setting:
        return _balanced_counts(model, num_stages)
    counts = [int(count) for count in setting.split(",")]
    if len(counts) != num_stages or sum(counts) != num_layers:
        raise SetupError(f"pipeline_layers must be {num_stages} counts that add up to the model's {num_layers} layers")
    return counts


def _balanced_counts(model: PreTrainedModel, num_stages: int) -> list[int]:
    """Share out the layers so that the stages do equal work. The last also computes the head, so it gets fewer."""
    layers = _layers(model)
    layer_size = sum(weight.numel() for weight in layers[-1].parameters())
    # The head's work, in layers. One large product runs about twice as fast, for its size, as a layer's many small ops.
    head_work = model.get_output_embeddings().weight.numel() / layer_size / 2
    num_earlier_stages = num_stages - 1
    last_count = round((len(layers) + head_work) / num_stages - head_work)
    last_count = min(max(last_count, 1), len(layers) - num_earlier_stages)

    share, remainder = divmod(len(layers) - last_count, num_earlier_stages)
    counts = [share] * num_earlier_stages
    for index in range(remainder):
        counts[index] += 1
    return [*counts, last_count]
