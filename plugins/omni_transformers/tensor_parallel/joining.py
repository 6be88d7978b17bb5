"""Adds the collectives that make one model of the ranks' shares.

Between a block's first and last layers, a rank computes only its own features, such as its heads. That is wrong if the
model's code mixes them there, as Gemma 3n's does. So it is tried against a slower way, in which each layer's output is
gathered and the model's code sees whole tensors. If the two differ, the slower way is used.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.integrations import moe

from omni_core import RunnerSpec
from omni_core.sdk import (
    Cut,
    QuantizedWeight,
    TrialError,
    all_gather,
    all_reduce,
    current_ranks,
    replace_parameter,
    share_sizes,
    trial_failure,
    try_fast_path,
)
from omni_transformers.attention.packed_model import with_globals
from omni_transformers.tensor_parallel.loading import owner_of
from omni_transformers.tensor_parallel.plan import SplitPlan, cannot_split
from omni_transformers.trials import perturbed_results, require_same_work, trial_tokens

SPLIT_FEATURES = "split heads and features"  # the name of the fast path
_TRIAL_TOKENS = 5


def join_ranks(model: PreTrainedModel, plan: SplitPlan, spec: RunnerSpec) -> None:
    """Hook the collectives into a model that is on its device, and raise `SetupError` if it then does not run."""
    for name, cut in plan.weights.items():
        cut.note(*owner_of(model, name))
    for name, cut in plan.experts.items():
        experts = model.get_submodule(name)
        if spec.is_bit_exact:
            experts.forward = partial(_run_experts_exactly, experts, cut)
        else:
            experts.register_forward_pre_hook(partial(_route_to_own_experts, cut.start, cut.size), with_kwargs=True)
            experts.register_forward_hook(_add_outputs)
    current_ranks().exchange("the end of reading weights", None)  # a collective would not wait for long enough

    ids = torch.tensor([trial_tokens(model.config.get_text_config(), _TRIAL_TOKENS, salt=1)])
    ids = ids.to(spec.platform.device(spec.device_index))

    def run(keeps_parts: bool) -> Tensor:
        with _joined_layers(model, plan, keeps_parts), _requiring_calls(model, plan):
            return model(ids, use_cache=False).logits

    def compare() -> None:
        dtype = QuantizedWeight.precision_of(model, getattr(torch, spec.settings.dtype))
        perturbed = perturbed_results(model, partial(run, keeps_parts=False), dtype)
        require_same_work(run(keeps_parts=True), run(keeps_parts=False), dtype, spec, perturbed)

    failure = trial_failure(partial(run, keeps_parts=False), together=True)
    if failure:
        raise cannot_split(model, f"its code does not run on a share of its weights ({failure})")
    _joined_layers(model, plan, try_fast_path(SPLIT_FEATURES, compare, together=True))  # they stay for good


def _joined_layers(model: PreTrainedModel, plan: SplitPlan, keeps_parts: bool) -> ExitStack:
    """Add the collectives of the linear layers. Closing the result takes them away again."""
    changes = ExitStack()
    num_ranks = current_ranks().count
    for name, (cut, role) in plan.layers.items():
        layer: Any = model.get_submodule(name)
        gets_part = keeps_parts and role == "last"
        if cut.axis == 1 and not gets_part:
            changes.enter_context(layer.register_forward_pre_hook(partial(_split_input, cut.start, cut.size)))
        if cut.axis == 0 and gets_part:
            sizes = tuple(share_sizes(plan.whole_shapes[f"{name}.weight"][1], num_ranks))
            changes.enter_context(layer.register_forward_pre_hook(partial(_gather_input, sizes)))
        if cut.axis == 1:
            changes.enter_context(layer.register_forward_hook(_add_outputs))
        elif not (keeps_parts and role == "first"):
            hook = partial(_gather_output, cut.sizes, num_ranks // len(cut.sizes))
            changes.enter_context(layer.register_forward_hook(hook))

    for name, counts in plan.head_counts.items() if keeps_parts else ():
        attributes = vars(model.get_submodule(name))
        changes.callback(attributes.update, {each: attributes[each] for each in counts})
        attributes.update(counts)
    for name, cut in plan.vectors.items() if not keeps_parts else ():
        owner, share = owner_of(model, name), model.get_parameter(name)
        changes.callback(replace_parameter, [owner], share)
        replace_parameter([owner], all_gather(share, 0, cut.sizes))
    return changes


@contextmanager
def _requiring_calls(model: PreTrainedModel, plan: SplitPlan) -> Iterator[None]:
    """Raise unless the block calls each module that adds up its outputs. Code that took its weight would skip that."""
    names = [*plan.experts, *(name for name, split in plan.layers.items() if split.cut.axis == 1)]
    silent = dict.fromkeys(names)

    def note_call(name: str, *hook_arguments: object) -> None:
        silent.pop(name, None)

    with ExitStack() as hooks:
        for name in names:
            hooks.enter_context(model.get_submodule(name).register_forward_hook(partial(note_call, name)))
        yield
    if silent:
        raise TrialError(f"it does not call {next(iter(silent))}")


def _gather_input(sizes: tuple[int, ...], layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (all_gather(args[0], -1, sizes),)


def _split_input(start: int, size: int, layer: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
    return (args[0].narrow(-1, start, size).contiguous(),)


def _gather_output(sizes: tuple[int, ...], repeats: int, layer: nn.Module, args: object, output: Tensor) -> Tensor:
    """`repeats` is the number of neighbouring ranks that have the same part."""
    if repeats == 1:
        return all_gather(output, -1, sizes)
    gathered = all_gather(output, -1, sizes * repeats)  # such parts are of one size
    return gathered.unflatten(-1, (len(sizes), repeats, -1))[..., 0, :].flatten(-2)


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
