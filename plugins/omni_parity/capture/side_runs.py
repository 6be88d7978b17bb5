"""Runs a pass once more, just before the real one, and without any effect on it."""

from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map

from omni_parity.capture import compiled
from omni_parity.capture.hooks import Arguments, ModuleHooks, hooks_around_regions
from omni_parity.capture.module_sketches import SketchCollector
from omni_parity.capture.stored.trace import PassSketches
from omni_parity.ops.backend import current_backend, on_host, overwrite, plain_torch, to_host, unwatched
from omni_parity.ops.checks.faults import are_equal
from omni_parity.ops.intercept import without_watches


@contextmanager
def spare_arguments(arguments: Arguments) -> Iterator[Arguments]:
    """Arguments that a side run may use up. Whatever it writes into them or draws from torch's generators is undone.

    The tensors are the same objects, because a compiler chooses its graph by their strides.
    """
    with unwatched():
        tensors = [leaf for leaf in tree_leaves(arguments) if isinstance(leaf, torch.Tensor)]
        originals = [to_host(tensor) for tensor in tensors]
        spare = tree_map(_copy_unless_tensor, arguments)  # the pass may fill a cache
    with current_backend().forked_generators({tensor.device for tensor in tensors}):
        yield spare
    for tensor, original in zip(tensors, originals, strict=True):
        now = on_host(tensor)
        with plain_torch():
            is_unchanged = are_equal(now, original)
        if not is_unchanged:
            overwrite(tensor, original)


def run_as_deployed(module: nn.Module, arguments: Arguments, hooks: ModuleHooks, compiler: bool = True) -> object:
    """The output of a pass with no instrument attached and, by default, with its compiled parts compiled."""
    with spare_arguments(arguments) as (args, kwargs), hooks.removed(), without_watches(), compiled.compiler(compiler):
        return nn.Module.__call__(module, *args, **kwargs)  # a subclass's own `__call__` is running already


def sketch_with_compiler_off_and_on(
    name: str, module: nn.Module, arguments: Arguments, hooks: ModuleHooks
) -> tuple[PassSketches, PassSketches]:
    """Run a pass twice, watched only from outside its regions, so that nothing but the compiler sets the two apart."""

    def sketch(compiler: bool) -> PassSketches:
        collector = SketchCollector(with_arguments=True)
        with hooks_around_regions(name, module, collector.add_arguments, collector.add_output):
            collector.add_output(name, run_as_deployed(module, arguments, hooks, compiler))
        return collector.by_call()

    return sketch(compiler=False), sketch(compiler=True)


def _copy_unless_tensor(value: object) -> object:
    if isinstance(value, torch.Tensor):
        return value
    return deepcopy(value)
