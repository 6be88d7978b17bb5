"""Turns the times at which tokens arrived into the time of a decoding step and the time to the first token."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from hardware_report.models.workloads import ChatLoad, Requests, token_ids

_ROUNDS = 3  # the median leaves out the first, which may be cold


class Arrival(NamedTuple):
    """The moment at which a reply had grown to some length."""

    seconds: float  # since the requests were sent
    num_tokens: int


@dataclass
class Reply:
    """One streamed reply."""

    request: dict[str, Any]
    tokens: list[int] = field(default_factory=list)
    arrivals: list[Arrival] = field(default_factory=list)
    generator_device: str | None = None  # the noise stream that it was sampled with


StreamReplies = Callable[[Requests], list[Reply]]  # sends all the requests at once


@dataclass(frozen=True)
class Round:
    """The replies to requests that were sent together."""

    replies: list[Reply]

    @property
    def step_seconds(self) -> float | None:
        """The mean time between a chat's tokens while all chats were decoding, or None if they never all were."""
        intervals = list(self._steady_intervals())
        if len(intervals) < len(self.replies):
            return None
        seconds = sum(last.seconds - first.seconds for first, last in intervals)
        return seconds / sum(last.num_tokens - first.num_tokens for first, last in intervals)

    @property
    def mean_context(self) -> float:
        """The tokens that a chat had in the KV cache, on average over the steps that `step_seconds` counts."""
        prompt = statistics.mean(len(token_ids(reply.request["prompt"])) for reply in self.replies)
        return prompt + statistics.mean(
            (first.num_tokens + last.num_tokens) / 2 for first, last in self._steady_intervals()
        )

    @property
    def first_token_seconds(self) -> list[float]:
        """The time to each chat's first token."""
        return [reply.arrivals[0].seconds for reply in self.replies]

    def _steady_intervals(self) -> Iterator[tuple[Arrival, Arrival]]:
        """Yield each chat's first and last arrival between the end of all prefill and the end of the first reply."""
        start = max(self.first_token_seconds)
        end = min(reply.arrivals[-1].seconds for reply in self.replies)
        for reply in self.replies:
            steady = [arrival for arrival in reply.arrivals if start <= arrival.seconds <= end]
            if len(steady) > 1:
                yield steady[0], steady[-1]


@dataclass(frozen=True)
class Timing:
    """How one way of running the model did under one load."""

    load: ChatLoad
    replies: list[Reply]  # of the round with the median step
    step_seconds: float | None  # None if the chats were never all decoding at once
    mean_context: float | None
    first_token_seconds: float  # the median over the chats
    slowest_first_token_seconds: float

    def figures(self) -> dict[str, float]:
        """The measurements, under the names that they have in a report."""
        figures = {
            "first_token_ms": 1000 * self.first_token_seconds,
            "slowest_first_token_ms": 1000 * self.slowest_first_token_seconds,
        }
        if self.step_seconds:
            figures["step_ms"] = 1000 * self.step_seconds
            figures["tokens_per_second"] = self.load.num_chats / self.step_seconds
            figures["mean_context"] = self.mean_context
        return figures

    def describe(self) -> str:
        """The measurements, in words."""
        figures = self.figures()
        decoding = "The chats were never all decoding at once, so no step was timed."
        if self.step_seconds:
            decoding = f"{figures['step_ms']:.2f} ms a step, {figures['tokens_per_second']:,.0f} tokens/s."
        text = f"{decoding} First token after {figures['first_token_ms']:,.0f} ms"
        if self.load.num_chats > 1:
            text += f", and the slowest after {figures['slowest_first_token_ms']:,.0f} ms"
        if self.load.is_sampled:
            text += f". Sampled with {self.replies[0].generator_device} noise"
        return f"{text}."


def time_load(stream_replies: StreamReplies, load: ChatLoad) -> Timing:
    """Send a load several times, with new prompts each time, and return the medians."""
    rounds = [Round(stream_replies(load.requests(number))) for number in range(_ROUNDS)]
    first_token = statistics.median(statistics.median(each.first_token_seconds) for each in rounds)
    slowest_first_token = statistics.median(max(each.first_token_seconds) for each in rounds)

    steady_rounds = sorted((each for each in rounds if each.step_seconds), key=lambda each: each.step_seconds)
    if not steady_rounds:
        return Timing(load, rounds[-1].replies, None, None, first_token, slowest_first_token)
    median = steady_rounds[len(steady_rounds) // 2]
    return Timing(load, median.replies, median.step_seconds, median.mean_context, first_token, slowest_first_token)
