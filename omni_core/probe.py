"""A probe watches a runner from inside the worker."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class Probe:
    """Override what you need. It is pickled to reach a worker; `ticket` names one output of one request."""

    name = "probe"

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """The loaded model's top-level modules, as they will run."""

    def context(self) -> AbstractContextManager[Any]:
        """Entered on every thread that computes."""
        return nullcontext()

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        return noise

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        """The model's arguments by name. Called once a step, however often the step is retried."""
        return inputs

    def on_step_output(self, ticket: int, output: Any) -> Any:
        return output

    def finish(self, ticket: int) -> Any:
        """Forget the ticket, which ended or starts over. What this returns is in `Output.probe_data[name]`."""


class Probes:
    """A runner's probes, called in order."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        for probe in self._probes:
            probe.attach(modules)

    @contextmanager
    def context(self) -> Iterator[None]:
        with ExitStack() as stack:
            for probe in self._probes:
                stack.enter_context(probe.context())
            yield

    def filter(self, event: str, ticket: int, value: Any) -> Any:
        for probe in self._probes:
            value = getattr(probe, event)(ticket, value)
        return value

    def finish(self, ticket: int) -> dict[str, Any]:
        return {probe.name: data for probe in self._probes if (data := probe.finish(ticket)) is not None}


def as_one_op(name: str, function: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a probe's torch function mode see a kernel as one op. `reference` does the same in plain torch."""
    from torch.overrides import handle_torch_function, has_torch_function

    def op(*args: Any, **kwargs: Any) -> Any:
        if has_torch_function(first := (*args, *kwargs.values())[:1]):
            return handle_torch_function(op, first, *args, **kwargs)
        return function(*args, **kwargs)

    op.__name__, vars(op)["reference"] = name, reference
    return op
