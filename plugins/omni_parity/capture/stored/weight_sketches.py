"""Sketches a model's weights, whatever form they are stored in."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from omni_core.sdk import Cut, QuantizedWeight, current_ranks
from omni_parity.capture.compiled import named_modules
from omni_parity.ops.backend import has_values, is_plain_host, on_host, plain_torch, unwatched
from omni_parity.ops.op_call import dtype_name
from omni_parity.ops.sketch import sketch

UNREAD = "on the meta device"
RoundedSketches = dict[str, list[list[float]]]  # by the weight's name


class Weights(NamedTuple):
    sketches: dict[str, list[float]]  # of each float parameter and buffer, and of each that can be dequantised
    forms: dict[str, str]  # how the weights are stored, for each module in which they are not plain floats


def sketch_weights(roots: Mapping[str, nn.Module]) -> Weights:
    weights = Weights({}, {})
    seen: set[tuple[str, int]] = set()  # a weight that is tied within a component counts once, under its first name
    with unwatched():
        for module_name, module in named_modules(roots):
            for name, weight, is_temporary in _own_weights(module):
                identity = (module_name.partition(".")[0], id(weight))
                if identity in seen:
                    continue
                if not is_temporary:
                    seen.add(identity)
                form = _unusual_form(weight)
                if form:
                    weights.forms.setdefault(module_name, form)
                values = _as_floats(weight) if form else weight
                cut = Cut.noted(module, name)
                if cut and values is not None:
                    values = _joined(values, cut)
                if values is not None and values.is_floating_point():
                    weights.sketches[f"{module_name}.{name}"] = sketch([values]).tolist()
    return weights


def _joined(share: Tensor, cut: Cut) -> Tensor:
    """The whole of a weight that is split across ranks. It does not pass through a collective, which may be faulty."""
    own = on_host(share)
    with plain_torch():
        answers = current_ranks().exchange("a weight's parts", (cut.part, own.detach().clone()))
        return torch.cat(list(dict(answers).values()), cut.axis)


def sketch_rounded_weights(roots: Mapping[str, nn.Module], dtypes: Sequence[torch.dtype]) -> RoundedSketches:
    """Sketch each plain weight that a checkpoint would hold, as it would be after a cast to each other dtype."""
    sketches: RoundedSketches = {}
    for module_name, module in named_modules(roots):
        for name, weight, _ in _own_weights(module):
            if _unusual_form(weight) or not weight.is_floating_point() or name in module._non_persistent_buffers_set:
                continue
            others = [dtype for dtype in dtypes if dtype != weight.dtype]
            values = on_host(weight) if others else weight  # a device may lack a dtype, or round in its own way
            with plain_torch():
                sketches[f"{module_name}.{name}"] = [sketch([values.to(dtype)]).tolist() for dtype in others]
    return sketches


def _own_weights(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Each weight of a module itself, with its name, and whether it was made just now."""
    for name, weight in [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]:
        yield name, weight, False
    if callable(getattr(type(module), "weight", None)):  # torch.ao packs its weights, and has methods that unpack them
        for name in ("weight", "bias"):
            unpacked = getattr(module, name, lambda: None)()
            if unpacked is not None:
                yield name, unpacked, True


def _unusual_form(weight: Tensor) -> str | None:
    if not has_values(weight):
        return UNREAD
    if weight.dtype.itemsize == 1 and weight.dtype != torch.bool and weight.dim() > 1:
        return f"quantised as {dtype_name(weight.dtype)}"
    if isinstance(weight, QuantizedWeight):  # each platform packs the same codes in a subclass of its own
        return f"quantised as {QuantizedWeight.__name__}"
    is_wrapper = hasattr(weight, "__tensor_flatten__") and not is_plain_host(weight)  # as torchao's tensors are
    if is_wrapper:
        return f"quantised as {type(weight).__name__}"
    return None


def _as_floats(weight: Tensor) -> Tensor | None:
    """The values that a weight of an unusual form stands for, or None if only its own library could tell."""
    is_bare_codes = weight.dtype.itemsize == 1 and not weight.is_quantized
    if is_bare_codes or not has_values(weight):
        return None
    try:
        values = on_host(weight if isinstance(weight, QuantizedWeight) else weight.dequantize())
    except (RuntimeError, TypeError, AssertionError):
        return None
    return values if is_plain_host(values) else None
