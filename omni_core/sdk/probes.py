"""What a runner needs to show its work to probes."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from omni_core.probe import Probe

if TYPE_CHECKING:
    import torch

T = TypeVar("T")
# The tuned kernels of `Platform`, which runners wrap with `as_one_op` under these names.
PLATFORM_OPS = ("packed_attention", "cached_attention", "convolve", "recur", "experts_linear")


class Probes:
    """All the probes of a runner, used as one. They are called in order."""

    def __init__(self, probes: Sequence[Probe]) -> None:
        self._probes = probes

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Show the probes the model's top-level modules, once these are placed and tuned."""
        for probe in self._probes:
            probe.attach(modules)

    @contextmanager
    def context(self) -> Iterator[None]:
        """Enter the context of every probe. `compute_context` does this and more."""
        with ExitStack() as contexts:
            for probe in self._probes:
                contexts.enter_context(probe.context())
            yield

    def need_every_pass(self) -> bool:
        """Whether any probe needs the model's own code to run for every token of the next step."""
        return any(probe.needs_every_pass() for probe in self._probes)

    def need_every_token(self) -> bool:
        """Whether any probe must see the logits and the noise of a reply's next token."""
        return any(probe.needs_every_token() for probe in self._probes)

    def filter(self, event: Literal["on_draw", "on_step_input", "on_step_output"], ticket: int, value: T) -> T:
        """Pass a value through that method of each probe, and return the value to go on with."""
        for probe in self._probes:
            value = getattr(probe, event)(ticket, value)
        return value

    def finish(self, ticket: int) -> dict[str, object]:
        """Tell the probes that a job has ended or starts over. This returns the job's `Output.probe_data`."""
        probe_data = {}
        for probe in self._probes:
            data = probe.finish(ticket)
            if data is not None:
                probe_data[probe.name] = data
        return probe_data


def as_one_op(name: str, function: Callable[..., Any], reference: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a kernel so that a probe's torch function mode sees it as one op with this name.

    `reference` computes the same in plain torch. It is kept as an attribute of the op, for parity to compare with.
    """
    from torch.overrides import handle_torch_function, has_torch_function

    def op(*args: object, **kwargs: object) -> object:
        first_argument = (*args, *kwargs.values())[:1]
        if has_torch_function(first_argument):
            return handle_torch_function(op, first_argument, *args, **kwargs)
        return function(*args, **kwargs)

    op.__name__ = name
    vars(op)["reference"] = reference
    return op
