"""Requests for a language model's reply."""

from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, Field, StrictBool

from omni_core.kind import RequestKind
from omni_core.kinds.chat_options import (
    ResponseFormat,
    StructuredOutputs,
    Tool,
    ToolChoice,
    as_response_format,
    parse_json_text,
)
from omni_core.kinds.lora import LoraField
from omni_core.request import FAIL_FAST, SeededRequest, TextOrTokens, as_list_field
from omni_core.result import Output


class ChatRequest(SeededRequest):
    """A conversation to answer, or a text to continue.

    A sampling field that is left unset takes its value from the model's `generation_config.json`.
    """

    unseeded_noise = "portable"  # the device computes it, whereas `host` noise costs milliseconds for each token

    generator_device: str = Field(
        "host", description="Whose noise: host, portable or device. A request with no seed uses portable."
    )
    messages: Annotated[list[dict[str, Any]], FAIL_FAST] | None = Field(None, min_length=1)
    prompt: TextOrTokens | None = None  # continued as it is, with no chat template
    chat_template_kwargs: dict[str, Any] | None = None
    max_tokens: int | None = Field(None, ge=0, description="Default: until the context is full. 0 scores a prompt.")
    temperature: float | None = Field(None, ge=0, description="0 takes the likeliest token.")
    top_p: float | None = Field(None, gt=0, le=1, description="Keep the likeliest tokens that reach this probability.")
    top_k: int | None = Field(None, ge=-1, description="Keep this many tokens; 0 or -1 keeps all.")
    min_p: float | None = Field(None, ge=0, le=1, description="Drop tokens below this share of the likeliest.")
    repetition_penalty: float | None = Field(None, gt=0, description="Above 1, discourages any token seen so far.")
    presence_penalty: float = Field(0, ge=-2, le=2, description="Taken from the logit of each token in the reply.")
    frequency_penalty: float = Field(
        0, ge=-2, le=2, description="Taken from a token's logit for each time that it occurs."
    )
    logit_bias: Annotated[dict[int, Annotated[float, Field(ge=-100, le=100)]], FAIL_FAST] | None = None
    stop: Annotated[list[Annotated[str, Field(min_length=1)]] | None, BeforeValidator(as_list_field)] = Field(
        None, max_length=64, description="End the reply before this text."
    )
    stop_token_ids: Annotated[list[int], FAIL_FAST] | None = None
    ignore_eos: bool = Field(False, description="Go on past the end-of-sequence token.")
    logprobs: StrictBool | Annotated[int, Field(ge=0, le=20)] = False  # a number also gives so many alternatives
    cache_salt: str | None = Field(
        None, min_length=1, max_length=1024, description="Share cached prompts only with requests that have this salt."
    )
    min_tokens: int = Field(0, ge=0, description="No end token or stop string ends the reply before this many tokens.")
    lora: LoraField = None
    echo: bool = Field(False, description="Begin the text, and any logprobs, with those of the prompt.")
    prompt_logprobs: int | None = Field(
        None, ge=0, le=20, description="Give the logprobs of the prompt's tokens apart, with so many alternatives."
    )
    return_token_ids: bool = Field(False, description="Give the prompt's token ids too, and stream the reply's.")

    response_format: Annotated[ResponseFormat | None, BeforeValidator(as_response_format)] = Field(
        None, description='Hold the reply to JSON, as in {"type": "json_object"}.'
    )
    structured_outputs: Annotated[StructuredOutputs | None, BeforeValidator(parse_json_text)] = Field(
        None, description='Hold the reply to {"json": SCHEMA}, {"regex": PATTERN} or {"choice": [...]}.'
    )
    tools: Annotated[list[Tool], FAIL_FAST] | None = Field(None, description="The functions that the model may call.")
    tool_choice: ToolChoice = Field("auto", description="none, auto, required, or one tool by its name.")
    parallel_tool_calls: bool = Field(True, description="Let one reply make several calls.")
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = Field(
        None, description="How much a reasoning model should think, such as none, low or high."
    )
    separate_reasoning: bool = Field(True, description="Keep a model's reasoning out of the text of its reply.")

    @property
    def scores_prompt(self) -> bool:
        """Whether the model must give logits after every token of the prompt."""
        return self.prompt_logprobs is not None or (self.echo and self.logprobs is not False)


class ChatKind(RequestKind):
    name = "chat"
    request_type = ChatRequest
    usage = "it is a language model, so use `omni chat` or `Omni.chat`"

    def arrays(self, output: Output) -> dict[str, np.ndarray]:
        """The reply's token ids, even if there are none."""
        return {"token_ids": np.asarray(output.token_ids, dtype=np.int64)}
