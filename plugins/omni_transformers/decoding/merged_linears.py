"""Turns linear layers that read the same input, such as attention's three projections, into one product.

No code knows any model: a pass through the model shows which layers get the same tensor. Each layer keeps its name,
and its weight becomes a view of the merged one. So the state dict stays as it is, and no memory is added.
"""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from omni_core import RunnerSpec
from omni_core.sdk import Probes, QuantizedWeight, switched, try_fast_path
from omni_transformers.trials import perturbed_results, require_agreement

LinearKernel = Callable[[Tensor, Tensor, Tensor | None], Tensor]


class _Group:
    """The layers of one product, and its outputs between the calls of the first layer and the last."""

    def __init__(self, layers: list[nn.Linear], kernel: LinearKernel) -> None:
        self.kernel = kernel
        self.sizes = tuple(layer.out_features for layer in layers)
        self.weight = _join([layer.weight for layer in layers])
        self.bias = None if layers[0].bias is None else _join([layer.bias for layer in layers])
        self.pending: tuple[Tensor, tuple[Tensor, ...]] | None = None  # the input, and each layer's output


class FusedLinear(nn.Linear):
    """A linear layer that calls the platform's kernel. In a group, the first computes the outputs of them all."""

    kernel: LinearKernel
    group: _Group | None
    is_first: bool
    is_last: bool
    index_in_group: int

    def forward(self, x: Tensor) -> Tensor:
        group = self.group
        if group is not None and self.is_first:
            group.pending = (x, group.kernel(x, group.weight, group.bias).split(group.sizes, dim=-1))
        if group is None or group.pending is None or group.pending[0] is not x:
            return self.kernel(x, self.weight, self.bias)
        output = group.pending[1][self.index_in_group]
        if self.is_last:
            group.pending = None
        return output


def fuse_linears(model: nn.Module, run_model: Callable[[], Tensor], spec: RunnerSpec) -> None:
    """Merge the model's plain linear layers where it can, and give them the platform's kernel, if there is one.

    `run_model` takes a few tokens through the model. If that then gives another result, the layers are put back.
    """
    # A probe that works on the model's own code may replace a weight, which the merged one would not follow.
    is_wanted = spec.settings.tuned and not Probes(spec.probes).need_every_pass()
    kernel = spec.platform.kernels().linear_kernel() if is_wanted else None
    if kernel is None:
        return
    layers = [module for module in model.modules() if _is_plain_linear(module)]

    def fuse_and_compare() -> None:
        expected, groups = _find_groups(model, layers, run_model)
        for layer in layers:
            layer.__class__ = FusedLinear
            vars(layer).update(kernel=F.linear if _format_of(layer) else kernel, group=None)
        for members in groups:
            group = _Group(members, vars(members[0])["kernel"])
            for index, layer in enumerate(members):
                is_last = index == len(members) - 1
                vars(layer).update(group=group, index_in_group=index, is_first=index == 0, is_last=is_last)
        dtype = QuantizedWeight.precision_of(model, getattr(torch, spec.settings.dtype))
        require_agreement(run_model(), expected, dtype, spec.settings, perturbed_results(model, run_unmerged, dtype))

    def run_unmerged() -> Tensor:
        with ExitStack() as switches:
            for layer in layers:
                switches.enter_context(switched(layer, __class__=nn.Linear))
            return run_model()

    if layers and not try_fast_path("merged linear layers", fuse_and_compare, together=True):
        for layer in layers:
            layer.__class__ = nn.Linear


def _is_plain_linear(module: nn.Module) -> bool:
    """Whether it is torch's own layer, with a weight in which each output has a row."""
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    weight = module.weight
    return weight.untuned() is weight if isinstance(weight, QuantizedWeight) else type(weight) is nn.Parameter


def _format_of(layer: nn.Module) -> object:
    """What sets a quantised weight apart, or None for a float one. A quantised weight brings its own kernel."""
    weight = layer.weight
    if not isinstance(weight, QuantizedWeight):
        return None
    return type(weight), weight.format, weight.scales.dtype, weight.group_size


def _find_groups(
    model: nn.Module, layers: list[nn.Module], run_model: Callable[[], Tensor]
) -> tuple[Tensor, list[list[nn.Linear]]]:
    """Run the model. Return its output, and each list of sibling layers that were called in turn on one tensor."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    num_owners = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    groups: dict[object, list[nn.Linear]] = {}
    inputs = []  # they are kept, so that no other tensor takes the `id` of one
    num_calls: Counter[nn.Module] = Counter()

    def note_call(layer: nn.Linear, args: tuple[Tensor, ...]) -> None:
        num_calls[layer] += 1
        if args and num_owners[id(layer.weight)] == 1:
            inputs.append(args[0])
            form = (layer.bias is None, layer.weight.dtype, _format_of(layer))
            groups.setdefault((parents[layer], id(args[0]), args[0]._version, form), []).append(layer)

    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(note_call))
        output = run_model()
    called_once = [[layer for layer in members if num_calls[layer] == 1] for members in groups.values()]
    return output, [members for members in called_once if len(members) > 1]


def _join(parameters: list[Tensor]) -> nn.Parameter:
    """Put parameters end to end in one, and make each a view of its part."""
    first = parameters[0]
    if isinstance(first, QuantizedWeight):
        codes, scales = (_join_inner(parameters, name) for name in ("codes", "scales"))
        whole: Tensor = type(first)(codes, scales, first.format, (len(codes), first.shape[1]), first.dtype)
    else:
        whole = _join_inner(parameters, "data")
    return nn.Parameter(whole, requires_grad=False)  # as a parameter, its shape is fixed for the compiler


def _join_inner(parameters: list[Tensor], attribute: str) -> Tensor:
    whole = torch.cat([getattr(parameter, attribute) for parameter in parameters])
    for parameter, part in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        setattr(parameter, attribute, part)
    return whole
