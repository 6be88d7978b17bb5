"""Adds the collectives that make one model of the ranks' shares."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

from omni_core import RunnerSpec
from omni_core.sdk import Cut, TrialError, all_gather, all_reduce, current_ranks, trial_failure
from omni_transformers.attention.packed_model import with_globals
from omni_transformers.tensor_parallel.plan import SplitPlan, cannot_split
from omni_transformers.trials import trial_tokens


def join_ranks(model: PreTrainedModel, plan: SplitPlan, spec: RunnerSpec) -> None:
    """Hook the collectives into a model that is on its device, and raise `SetupError` if it then does not run."""
    for name, cut in plan.weights.items():
        module_name, _, own_name = name.rpartition(".")
        cut.note(model.get_submodule(module_name), own_name)
    for name, split in plan.layers.items():
        layer = model.get_submodule(name)
        if split.gathered_input:
            layer.register_forward_pre_hook(partial(_gather_input, split.gathered_input))
        if split.splits_input:
            layer.register_forward_pre_hook(partial(_split_input, split.cut.start, split.cut.size))
        if split.gathers_output:
            layer.register_forward_hook(partial(_gather_output, split.cut.sizes))
        elif split.cut.axis == 1:
            layer.register_forward_hook(_add_outputs)
    for name, cut in plan.experts.items():
        experts = model.get_submodule(name)
        if spec.is_bit_exact:
            experts.forward = partial(_run_experts_exactly, experts, cut)
        else:
            experts.register_forward_pre_hook(partial(_route_to_own_experts, cut.start, cut.size), with_kwargs=True)
            experts.register_forward_hook(_add_outputs)

    current_ranks().exchange("the end of reading weights", None)  # a collective would not wait for long enough
    failure = trial_failure(partial(_try_joined, model, plan, spec), together=True)
    if failure:
        raise cannot_split(model, f"its code does not run on a share of its weights ({failure})")


def _gather_input(sizes: tuple[int, ...], layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (all_gather(args[0], -1, sizes),)


def _split_input(start: int, size: int, layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].narrow(-1, start, size).contiguous(),)


def _gather_output(sizes: tuple[int, ...], layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return all_gather(output, -1, sizes)


def _add_outputs(layer: nn.Module, args: object, output: Tensor) -> Tensor:
    return all_reduce(output)


def _own_numbers(chosen: Tensor, start: int, size: int) -> Tensor:
    """The numbers of experts among a rank's own. transformers skips those that get the number after the last."""
    return torch.where((chosen >= start) & (chosen < start + size), chosen - start, size)


def _route_to_own_experts(start: int, size: int, experts: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    x, chosen, weights = (*args, *kwargs.values())
    own = _own_numbers(chosen, start, size)
    return (x, own, weights.masked_fill(own == size, 0)), {}


def _run_experts_exactly(experts: nn.Module, cut: Cut, *args: Tensor, **kwargs: Tensor) -> Tensor:
    """Gather each chosen expert's output from the rank that has it, so that they are summed as on one device."""
    x, chosen, weights = (*args, *kwargs.values())

    def weighted_sum(outputs: Tensor, weights: Tensor) -> Tensor:
        of_ranks = all_gather(outputs[None], 0, [1] * len(cut.sizes))
        for rank, of_rank in enumerate(of_ranks):
            outputs = torch.where(chosen[..., None] >= sum(cut.sizes[:rank]), of_rank, outputs)
        return moe._weighted_sum(outputs, weights)

    forward = with_globals(moe.grouped_mm_experts_forward, {"_weighted_sum": weighted_sum})
    return forward(experts, x, _own_numbers(chosen, cut.start, cut.size), weights)


def _try_joined(model: PreTrainedModel, plan: SplitPlan, spec: RunnerSpec) -> None:
    """Raise unless the model runs, and calls each layer that has a collective. Code that took its weight would not."""
    silent = {model.get_submodule(name): name for name in (*plan.layers, *plan.experts)}
    called: set[Any] = set()
    hooks = [layer.register_forward_hook(lambda layer, *_: called.add(layer)) for layer in silent]
    ids = torch.tensor([trial_tokens(model.config.get_text_config(), 3, salt=1)])
    try:
        model(ids.to(spec.platform.device(spec.device_index)), use_cache=False)
    finally:
        for hook in hooks:
            hook.remove()
    for layer, name in silent.items():
        split = plan.layers.get(name)
        if layer not in called and (split is None or split.gathers_output or split.cut.axis == 1):
            raise TrialError(f"it does not call {name}")
