"""Finds the linear layers that a lossy change harms most, by giving each the inputs that it had on the reference."""

import re
import statistics
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial

from torch import Tensor, nn

from omni_parity.capture.compiled import named_modules
from omni_parity.compare.measures.metrics import relative_error

LayerSamples = dict[str, tuple[Tensor, Tensor]]  # some rows of each layer's input and output, on the host
_ROWS = 16
_STANDS_OUT = 1.5  # times the median error
_LARGEST_SHARE = 0.1  # of the layers that are named; exempting more would undo the change


@contextmanager
def sampling_layers(roots: Mapping[str, nn.Module]) -> Iterator[LayerSamples]:
    """On the reference: keep some rows of each layer's first call in the block."""
    samples: LayerSamples = {}

    def keep(name: str, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if name not in samples and args and output.numel():
            inputs, outputs = (tensor.reshape(-1, tensor.shape[-1]) for tensor in (args[0], output))
            stride = max(len(inputs) // _ROWS, 1)
            samples[name] = (inputs[::stride].cpu().clone(), outputs[::stride].cpu().clone())

    with _hooked(roots, keep):
        yield samples


@contextmanager
def measuring_layers(roots: Mapping[str, nn.Module], samples: LayerSamples) -> Iterator[dict[str, float]]:
    """On a candidate: the relative error of each layer that the block calls, on the reference's inputs."""
    errors: dict[str, float] = {}

    def measure(name: str, layer: nn.Module, args: tuple[Tensor, ...], output: Tensor) -> None:
        if name in samples and name not in errors and args:
            inputs, expected = samples[name]
            actual = layer.forward(inputs.to(args[0].device, args[0].dtype))
            errors[name] = relative_error(expected.float().numpy(), actual.cpu().float().numpy())

    with _hooked(roots, measure):
        yield errors


def costly_layers(errors: dict[str, float]) -> dict[str, float]:
    """The layers whose errors stand out, the worst first."""
    changed = {name: error for name, error in errors.items() if error > 1e-4}
    if not changed:
        return {}
    limit = _STANDS_OUT * statistics.median(changed.values())
    worst_first = sorted(changed, key=changed.__getitem__, reverse=True)
    most = max(round(_LARGEST_SHARE * len(changed)), 1)
    return {name: changed[name] for name in worst_first[:most] if changed[name] > limit}


def exempt_patterns(costly: Collection[str], all_layers: Collection[str]) -> list[str]:
    """Patterns that exempt the costly layers. A layer that is costly in most blocks is exempted in all, by a `*`."""
    num_costly = Counter(map(_in_any_block, costly))
    num_blocks = Counter(map(_in_any_block, all_layers))
    patterns = []
    for name in costly:
        pattern = _in_any_block(name)
        is_usual = num_costly[pattern] > max(num_blocks[pattern] / 2, 1)
        patterns.append(pattern if is_usual else name)
    return list(dict.fromkeys(patterns))


def _in_any_block(name: str) -> str:
    return re.sub(r"\.\d+\.", ".*.", name, count=1)


@contextmanager
def _hooked(roots: Mapping[str, nn.Module], hook: Callable[..., None]) -> Iterator[None]:
    with ExitStack() as hooks:
        for name, module in named_modules(roots):
            if isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D":  # the latter is GPT-2's
                hooks.enter_context(module.register_forward_hook(partial(hook, name)))
        yield
