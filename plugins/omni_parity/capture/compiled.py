"""Finds the parts of a model that `torch.compile` runs, and turns the compiler off while parity looks inside them.

A *region* is a module that is compiled with all its children: by `torch.compile(module)`, by `module.compile()`, or by
`module.forward = torch.compile(...)`. With hooks or a torch mode in a region, the compiler would build another graph
than the one that is deployed.
"""

import sys
import traceback
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import nn

_WRAPPED = "_orig_mod"  # `torch.compile(module)` returns a wrapper, which has the module as a child of this name


def plain_name(name: str) -> str:
    """The name that a module or a weight would have if nothing were compiled."""
    return ".".join(part for part in name.split(".") if part != _WRAPPED)


def is_wrapper(module: nn.Module) -> bool:
    return _WRAPPED in module._modules


def is_region(module: nn.Module) -> bool:
    is_compiled_in_place = module._compiled_call_impl is not None
    return is_wrapper(module) or is_compiled_in_place or hasattr(module.forward, "_torchdynamo_orig_callable")


def named_modules(roots: Mapping[str, nn.Module], enters_regions: bool = True) -> Iterator[tuple[str, nn.Module]]:
    """Each module with its plain name. A wrapper and the module inside it have the same name."""
    for root_name, root in roots.items():
        region = None
        for name, module in root.named_modules(prefix=root_name):
            if region and name.startswith(region):
                continue
            if not enters_regions and is_region(module):
                region = f"{name}."
            yield plain_name(name), module


def region_names(roots: Mapping[str, nn.Module]) -> list[str]:
    return [name for name, module in named_modules(roots, enters_regions=False) if is_region(module)]


def has_compiled() -> bool:
    """Whether this process has compiled anything. Parity cannot list the functions that are compiled, only modules."""
    dynamo_utils = sys.modules.get("torch._dynamo.utils")
    return dynamo_utils is not None and dynamo_utils.counters["stats"]["unique_graphs"] > 0


def compiler(on: bool) -> AbstractContextManager[object]:
    """A context in which compiled code runs compiled, or as plain Python. It holds for the whole process."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    return torch.compiler.set_stance("default" if on else "force_eager")


def num_compiled_callers() -> int:
    """How many of this thread's running functions were given to `torch.compile`."""
    dynamo = sys.modules.get("torch._dynamo.eval_frame")
    if dynamo is None:
        return 0
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return sum(code.co_name == "compile_wrapper" and code.co_filename == dynamo.__file__ for code in codes)
