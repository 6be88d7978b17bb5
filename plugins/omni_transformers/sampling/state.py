"""What one sequence needs in order to sample: its parameters, its rules and its noise."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Literal, NamedTuple, Self

import numpy as np
import transformers

from omni_core import ChatRequest
from omni_transformers.sampling.logit_rules import Processors
from omni_transformers.sampling.noise import SamplingNoise
from omni_transformers.sampling.token_tables import TokenTable

# The parts of sampling. A batch runs only those that one of its rows uses.
Feature = Literal[
    "greedy",
    "by token",  # sampling with a value of noise for each token
    "by block",  # sampling with the portable stream
    "temperature",
    "huge temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition",
    "offsets",  # `logit_bias`, and OpenAI's two penalties
    "processors",
    "mask",
]
METHODS: tuple[Feature, ...] = ("greedy", "by token", "by block")
_MIN_TEMPERATURE = 1e-6  # a lower one could overflow, and chooses the same tokens
_HUGE_TEMPERATURE = 1e30  # a higher one may be infinite in float32, which turns the score of a banned token into NaN


@dataclass(frozen=True)
class SamplingParams:
    """The sampling fields of a prepared request, with a number in each. A default has no effect."""

    temperature: float = 1
    top_k: int = 0
    top_p: float = 1
    min_p: float = 0
    repetition_penalty: float = 1
    presence_penalty: float = 0
    frequency_penalty: float = 0

    @classmethod
    def of(cls, request: ChatRequest) -> Self:
        return cls(*(getattr(request, field.name) for field in fields(cls)))  # the preparer has filled them all in


class SamplingState:
    """The sampling state of one sequence. Its columns and features are worked out once, and used in every step."""

    def __init__(
        self,
        params: SamplingParams,
        noise: SamplingNoise,
        num_logits: int,
        prompt_length: int = 0,
        logit_bias: TokenTable | None = None,
        processors: Processors | None = None,
    ) -> None:
        self.noise = noise
        self.prompt_length = prompt_length
        self.logit_bias = logit_bias
        self.processors = processors or Processors([], [], [], [])
        self.method: Feature = "by block" if noise.is_by_block else "by token"
        filters = params
        if params.temperature == 0:
            self.method = "greedy"
            self.processors = self.processors._replace(before_top_k=[], after_min_p=[])
            filters = SamplingParams()
        elif self.processors.after_min_p:
            self.processors = _with_filters_as_processors(self.processors, params)
            filters = SamplingParams(params.temperature, params.top_k)

        self.top_k = filters.top_k if 0 < filters.top_k < num_logits else 0
        # Its values for the first columns of `Ints`, and for those of `Floats`.
        self.ints = (METHODS.index(self.method), self.top_k)
        self.floats = (
            max(filters.temperature, _MIN_TEMPERATURE),
            filters.top_p if filters.top_p < 1 else np.inf,
            filters.min_p,
            params.repetition_penalty,
            params.presence_penalty,
            params.frequency_penalty,
        )
        is_used: dict[Feature, object] = {
            self.method: True,
            "temperature": filters.temperature != 1,
            "huge temperature": filters.temperature > _HUGE_TEMPERATURE,
            "top_k": self.top_k,
            "top_p": filters.top_p < 1,
            "min_p": filters.min_p,
            "repetition": params.repetition_penalty != 1,
            "offsets": logit_bias or params.presence_penalty or params.frequency_penalty,
            "processors": any(self.processors),
        }
        self.features = frozenset(feature for feature, value in is_used.items() if value)


class SamplingRow(NamedTuple):
    """One sequence that is about to get a token."""

    state: SamplingState
    sequence: Sequence[int]  # the tokens that the host knows
    is_ahead: bool = False  # whether one more token has been sampled, and is still on the device
    num_alternatives: int | None = None  # None if it wants no logprobs
    token_mask: np.ndarray | None = None  # a bit for each token, in bytes whose lowest bit comes first


def _with_filters_as_processors(processors: Processors, params: SamplingParams) -> Processors:
    """Some rules read the whole distribution, so `top_p` and `min_p` must really drop their tokens before those run."""
    filters = []
    if params.top_p < 1:
        filters.append(transformers.TopPLogitsWarper(params.top_p))
    filters.append(transformers.MinPLogitsWarper(params.min_p))
    return processors._replace(after_min_p=filters + processors.after_min_p)
