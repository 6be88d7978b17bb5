"""Builds a stock model with one rank's share of its weights, and reads just that share from the checkpoint."""

import re
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedConfig, PreTrainedModel, core_model_loading, modeling_utils
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from omni_core import RunnerSpec
from omni_core.sdk import Cut, WeightOwner, replace_parameter, subclass_with, switched
from omni_transformers.tensor_parallel.plan import SplitPlan, plan_split

_stock_load = modeling_utils.convert_and_load_state_dict_in_model
_stock_set = core_model_loading.set_param_for_module
_EXPERT_NUMBER = re.compile(r"experts\.(\d+)\.")


def rank_class(stock_class: type[PreTrainedModel], spec: RunnerSpec, keeps_rounding: bool) -> type[PreTrainedModel]:
    """Return a subclass whose weights have the shapes of one rank's share. A model keeps its plan as `split_plan`."""

    def __init__(model: PreTrainedModel, config: PreTrainedConfig, *args: object, **kwargs: object) -> None:
        stock_class.__init__(model, config, *args, **kwargs)
        model.split_plan = plan = plan_split(model, spec.rank, spec.layout.ranks, keeps_rounding)
        for name, cut in _untied_cuts(model, plan).items():
            _set_shape(model, name, cut.of(model.get_parameter(name)).shape)
        for name, cut in plan.experts.items():
            vars(model.get_submodule(name)).update(num_experts=cut.size, _is_expert_parallel=True)

    return subclass_with(stock_class, __init__=__init__)


def plan_of(model: nn.Module) -> SplitPlan | None:
    """The plan of a model that is split across ranks."""
    return getattr(model, "split_plan", None)


def reading_own_share(spec: RunnerSpec) -> AbstractContextManager[None]:
    """A context in which `from_pretrained` can load a `rank_class`."""
    if spec.layout.ranks == 1:
        return nullcontext()
    return switched(modeling_utils, convert_and_load_state_dict_in_model=load_tensors)


def load_tensors(model: PreTrainedModel, state_dict: Mapping[str, Any], **arguments: Any) -> Any:
    """Put a checkpoint's unread tensors into a model, as transformers does. A rank takes only its share of each."""
    plan = plan_of(model)
    if plan is None:
        return _stock_load(model=model, state_dict=state_dict, **arguments)
    cuts = _untied_cuts(model, plan)
    tensors = _own_tensors(model, plan, cuts, state_dict, arguments["load_config"].weight_mapping or [])
    for name in cuts:
        if name.rpartition(".")[0] not in plan.experts:  # a conversion may take its sizes from the model
            _set_shape(model, name, plan.whole_shapes[name])
    with switched(core_model_loading, set_param_for_module=partial(_cut_and_set, cuts)):
        return _stock_load(model=model, state_dict=tensors, **arguments)


def finish_loading(model: PreTrainedModel, plan: SplitPlan) -> None:
    """Give a tied head its view of the embedding, and leave each bias that will be added up to the first rank."""
    for name, cut in plan.weights.items():
        weight = model.get_parameter(name)
        if weight.shape[cut.axis] != cut.size:
            replace_parameter([owner_of(model, name)], cut.of(weight.detach()))
    for name, split in plan.layers.items():
        layer: Any = model.get_submodule(name)
        layer.out_features, layer.in_features = layer.weight.shape
        if split.cut.axis == 1 and layer.bias is not None and plan.rank > 0:
            replace_parameter([WeightOwner(layer, "bias")], torch.zeros_like(layer.bias))


def _untied_cuts(model: PreTrainedModel, plan: SplitPlan) -> dict[str, Cut]:
    """The weights that are cut as they load. The embedding needs all of one that it shares with the head."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    return {name: cut for name, cut in plan.weights.items() if name not in tied}


def _set_shape(model: nn.Module, name: str, shape: Sequence[int]) -> None:
    replace_parameter([owner_of(model, name)], model.get_parameter(name).new_empty(shape))


def owner_of(model: nn.Module, name: str) -> WeightOwner:
    module_name, _, own_name = name.rpartition(".")
    return WeightOwner(model.get_submodule(module_name), own_name)


class _UnreadShare:
    """Stands for a part of a tensor of a file, which transformers reads with `[...]`."""

    def __init__(self, stored: Any, cut: Cut) -> None:
        self._stored = stored
        self._index = (*[slice(None)] * cut.axis, slice(cut.start, cut.start + cut.size))

    def __getitem__(self, index: object) -> Tensor:
        return self._stored[self._index].contiguous()


def _own_tensors(
    model: PreTrainedModel, plan: SplitPlan, cuts: Mapping[str, Cut], tensors: Mapping[str, Any], conversions: list[Any]
) -> dict[str, Any]:
    """Leave out what other ranks hold. A tensor that transformers must first convert is read whole, and cut later."""
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    weights = model.state_dict()
    own = {}
    for key, stored in tensors.items():
        name, converter = rename_source_key(key, renamings, converters, model.base_model_prefix, weights)
        cut = cuts.get(name)
        expert = _EXPERT_NUMBER.search(key) if name.rpartition(".")[0] in plan.experts else None
        if cut and expert and not cut.start <= int(expert[1]) < cut.start + cut.size:
            continue
        is_sliceable = not converter and hasattr(stored, "get_shape")
        # A tensor of the wrong shape is left as it is, for transformers to refuse.
        if cut and is_sliceable and tuple(stored.get_shape()) == plan.whole_shapes[name]:
            stored = _UnreadShare(stored, cut)
        own[key] = stored
    return own


def _cut_and_set(cuts: Mapping[str, Cut], model: PreTrainedModel, name: str, value: Tensor, *others: Any) -> None:
    cut = cuts.get(name)
    if cut:
        share = list(model.get_parameter(name).shape)
        share[cut.axis] = cut.size
        _set_shape(model, name, share)
        if value.shape[cut.axis] == sum(cut.sizes):
            value = cut.of(value).clone()  # which lets go of the rest
    _stock_set(model, name, value, *others)
