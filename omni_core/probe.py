"""A probe watches a runner from inside the worker."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch

    from omni_core.platform import Platform
    from omni_core.request import Request


class Probe:
    """Reads or replaces what passes through a model. Override the methods that you need.

    A probe is pickled to reach each worker. A `ticket` is the number of one output of one request.
    """

    name = "probe"
    max_cached_tokens: int | None = None  # bounds what a language model keeps of finished requests, to reuse it

    def use_platform(self, platform: Platform, index: int) -> None:
        """Receive the worker's platform and the index of its device, before anything else."""

    def attach(self, modules: Mapping[str, torch.nn.Module]) -> None:
        """Receive the model's top-level modules, once they are loaded, placed and tuned."""

    def context(self) -> AbstractContextManager[object]:
        """A context that is entered while the model loads, before `attach`, and on every thread while it computes."""
        return nullcontext()

    def needs_every_pass(self) -> bool:
        """Whether the model's own code must run for every token of the next step, as hooks and torch modes need.

        While any probe says so, a language model neither reuses cached prompts nor replays a recorded step.
        """
        return True

    def needs_every_token(self) -> bool:
        """Whether it must see the logits and the noise of a reply's next token, before that is sampled.

        While no probe says so, an accelerator samples inside its graphs, and the methods below may miss steps. For
        that, none may say so while the model loads either.
        """
        return True

    def start(self, ticket: int, request: Request) -> None:
        """Receive the request of a job, before its first step."""

    def on_draw(self, ticket: int, noise: torch.Tensor) -> torch.Tensor:
        """Receive each random draw, and return the values to use."""
        return noise

    def on_step_input(self, ticket: int, inputs: dict[str, Any]) -> dict[str, Any]:
        """Receive the model's arguments by name, and return those to use. A retried step does not call this again."""
        return inputs

    def on_step_output(self, ticket: int, output: Any) -> Any:
        """Receive what the model returned for a step, and return the value to use."""
        return output

    def finish(self, ticket: int) -> object:
        """Forget a ticket, which has ended or starts over. The value returned goes to `Output.probe_data[name]`."""
        return None
