"""Calls a function before and after each module of a model."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from omni_core.sdk import switched
from omni_parity.capture import compiled

Arguments = tuple[tuple[object, ...], dict[str, object]]  # a module's positional and keyword arguments
# Each gets the module's name first. What it returns, unless that is None, replaces the arguments or the output.
Before = Callable[[str, nn.Module, Arguments], Arguments | None]
After = Callable[[str, object], object]


class ModuleHooks:
    """Hooks on every module of a model, for use with the compiler off. They are there while this is entered."""

    def __init__(self, roots: Mapping[str, nn.Module], before: Before, after: After) -> None:
        self._modules = list(compiled.named_modules(roots))
        self._before = before
        self._after = after
        self._handles = ExitStack()
        self._running_wrappers: set[str] = set()  # the module inside one has the same name, and must not count again
        self._open_calls: Counter[str] = Counter()

    def __enter__(self) -> None:
        for name, module in self._modules:
            before = partial(self._call_before, name)
            after = partial(self._call_after, name)
            self._handles.enter_context(module.register_forward_pre_hook(before, with_kwargs=True, prepend=True))
            self._handles.enter_context(module.register_forward_hook(after, always_call=True))

    def __exit__(self, *exception: object) -> None:
        self._handles.close()

    @contextmanager
    def removed(self) -> Iterator[None]:
        """Take the hooks off for a while. Some modules choose other kernels when they have any."""
        self.__exit__()
        try:
            yield
        finally:
            self.__enter__()

    def _call_before(self, name: str, module: nn.Module, *arguments: Any) -> Arguments | None:
        if compiled.is_wrapper(module):
            self._running_wrappers.add(name)
        elif name in self._running_wrappers:
            return None
        args, kwargs = arguments
        self._open_calls[name] += 1
        return self._before(name, module, (args, kwargs))

    def _call_after(self, name: str, module: nn.Module, args: object, output: object) -> object:
        if compiled.is_wrapper(module):
            self._running_wrappers.discard(name)
        elif name in self._running_wrappers:
            return None
        if not self._open_calls[name]:  # an earlier hook raised, as the one that ends a vision model's pass does
            return None
        self._open_calls[name] -= 1
        return self._after(name, output)


@contextmanager
def hooks_around_regions(root_name: str, root: nn.Module, before: Before, after: After) -> Iterator[None]:
    """Watch the children of a module from outside its compiled regions, so that those run as they are deployed."""
    with ExitStack() as hooks:
        for name, module in compiled.named_modules({root_name: root}, enters_regions=False):
            if module is root:
                continue
            # A module that is compiled in place runs its hooks inside the graph. So the call itself is wrapped.
            call = module._compiled_call_impl or module._call_impl
            watched = partial(_call_watched, name, module, call, before, after)
            hooks.enter_context(switched(module, _compiled_call_impl=watched))
        yield


def _call_watched(
    name: str,
    module: nn.Module,
    call: Callable[..., object],
    before: Before,
    after: After,
    /,
    *args: Any,
    **kwargs: Any,
) -> object:
    # The module may be called from a compiled function that parity does not know of.
    torch.compiler.disable(before)(name, module, (args, kwargs))
    output = call(*args, **kwargs)
    torch.compiler.disable(after)(name, output)
    return output
