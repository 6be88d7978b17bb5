"""Reads a task's input by value, holds it to the limits, and lets the stock pipeline turn it into tensors."""

from functools import partial
from itertools import islice
from os import PathLike
from typing import Any

import numpy as np
from PIL import Image
from pydantic import ValidationError
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers.pipelines.base import PipelineException

from omni_core import (
    ContextLengthError,
    Cost,
    InvalidRequestError,
    Prepared,
    Preparer,
    PreparerSpec,
    RunRequest,
    SetupError,
)
from omni_core.sdk import describe, is_far_too_long, list_problems, report_preparation_cost
from omni_io import decode_picture, open_picture_header, read_data_url, read_file, read_samples, refusing_bad_picture
from omni_transformers.limits import embedding_batch_limits
from omni_transformers.settings import TextSettings
from omni_transformers.tasks.catalogue import LONGEST_CHUNK_SECONDS
from omni_transformers.tasks.stock_pipeline import StockPipeline, TaskInput

_MAX_CHUNKS = 4096
_MAX_CHARACTERS = 10**6  # of a text that is read in windows
_MAX_ASPECT_RATIO = 100
_MAX_MASK_VALUES = 2**31  # the pipeline scales the scores of every label up to the picture's size
_MAX_MEDIA_AT_ONCE = 16
_SHORTEST_SECONDS = 0.05  # a model's first convolutions need a few hundred samples


class TaskPreparer(Preparer[RunRequest, TaskInput]):
    request_type = RunRequest

    def __init__(self, spec: PreparerSpec) -> None:
        self._stock = StockPipeline(spec.model, spec.settings)
        self._max_pixels = spec.settings.max_input_pixels
        self._max_segmented_pixels = self._max_pixels
        if self._stock.name == "image-segmentation":
            config = self._stock.skeleton.config
            self._max_segmented_pixels = _MAX_MASK_VALUES // max(config.num_labels, getattr(config, "num_queries", 0))
        text_settings = spec.settings.section(TextSettings)
        self._max_seconds = text_settings.max_audio_seconds
        self.max_num_seqs, self.max_num_batched_tokens = embedding_batch_limits(spec.platform, spec.settings)
        if self._stock.task.reads != "text":
            self.max_num_seqs, self.max_num_batched_tokens = _MAX_MEDIA_AT_ONCE, None
            if text_settings.max_model_len:
                raise SetupError(f"max_model_len is for texts, and {spec.model} reads none; leave it unset")

    def from_text(self, text: str) -> dict[str, Any]:
        return {"input": text}

    def prepare(self, request: RunRequest) -> Prepared[RunRequest, TaskInput]:
        parameters = self._checked_parameters(request)
        value, warnings = self._read(request.input, parameters)
        try:
            chunks = list(islice(self._stock.preprocess(value, parameters), _MAX_CHUNKS + 1))
        except (ValueError, PipelineException) as error:
            raise InvalidRequestError(f"input: {describe(error)}") from None
        if len(chunks) > _MAX_CHUNKS:
            raise InvalidRequestError(f"input: it takes over {_MAX_CHUNKS} passes of the model; divide it")
        report_preparation_cost(sum(leaf.nbytes for leaf in tree_leaves(chunks) if isinstance(leaf, Tensor)))

        lengths = [chunk["input_ids"].shape[-1] for chunk in chunks if self._stock.task.reads == "text"]
        if self._stock.name == "zero-shot-classification" and max(lengths) >= self._stock.max_length:
            warnings.append(f"with a label, the text fills the model's {self._stock.max_length} tokens, and may be cut")
        if self._stock.task.reads != "text":  # the result keeps the request, and a worker gets a copy
            request = request.model_copy(update={"input": None})
        given = TaskInput(chunks, parameters, sum(lengths), warnings)
        return Prepared(request, Cost(steps=len(chunks), tokens=max(lengths, default=0)), given)

    def _checked_parameters(self, request: RunRequest) -> dict[str, Any]:
        known = self._stock.task.parameters
        for name in request.parameters.keys() - known.model_fields.keys():
            listed = ", ".join(known.model_fields) or "none"
            raise InvalidRequestError(f"parameters: {self._stock.name} has no {name!r:.100}; it has: {listed}")
        try:
            parameters = known.model_validate(request.parameters).model_dump(exclude_none=True)
        except ValidationError as error:
            raise InvalidRequestError(f"parameters: {list_problems(error)}") from None
        if "stride" in parameters and parameters.get("aggregation_strategy", "none") == "none":
            raise InvalidRequestError("parameters: stride needs an aggregation_strategy, such as simple")
        if parameters.get("stride", 0) > self._stock.max_length // 2:
            raise InvalidRequestError(f"parameters: stride may be at most {self._stock.max_length // 2}")
        return parameters

    def _read(self, given: object, parameters: dict[str, Any]) -> tuple[object, list[str]]:
        if self._stock.task.reads == "text":
            return self._read_text(given, "stride" in parameters), []
        if isinstance(given, str):
            if not given.startswith("data:"):
                raise InvalidRequestError(
                    f"input: this model reads {self._stock.task.reads} data, and a text is never taken for a path or "
                    "an address; give the file's bytes or a base64 data URL"
                )
            given = read_data_url("input", given)
        elif isinstance(given, PathLike):
            given = read_file("input", given)
        if self._stock.task.reads == "picture":
            return self._read_picture(given), []
        return self._read_audio(given, "chunk_length_s" in parameters)

    def _read_text(self, text: object, has_windows: bool) -> str:
        """The pipelines would drop the end of a long text in silence."""
        if (
            not isinstance(text, str)
            or not text.strip()
            or any("\ud800" <= sign <= "\udfff" for sign in text[:_MAX_CHARACTERS])
        ):
            raise InvalidRequestError("input: this model reads a text, which must be valid Unicode and not empty")
        limit = self._stock.max_length
        encode = partial(self._stock.tokenizer.encode, verbose=False)
        if has_windows and len(text) > _MAX_CHARACTERS:
            raise InvalidRequestError(f"input: it has {len(text)} characters, and the limit is {_MAX_CHARACTERS}")
        if not has_windows and (is_far_too_long(text, limit, encode) or len(encode(text)) > limit):
            has_stride = "stride" in self._stock.task.parameters.model_fields
            advice = "shorten it, or give the parameter stride" if has_stride else "shorten it"
            raise ContextLengthError.of(f"input: it has more tokens than the model reads, {limit}; {advice}", limit)
        return text

    def _read_picture(self, given: object) -> Image.Image:
        if not isinstance(given, bytes | Image.Image):
            raise InvalidRequestError(f"input: this model reads a picture, not {type(given).__name__}")
        with refusing_bad_picture("input"):
            width, height = (open_picture_header(given) if isinstance(given, bytes) else given).size
            if width * height > self._max_pixels:
                raise InvalidRequestError(
                    f"input: it has {width * height} pixels, and max_input_pixels is {self._max_pixels}"
                )
            if width * height > self._max_segmented_pixels:
                raise InvalidRequestError(
                    f"input: it has {width * height} pixels, and this model can segment {self._max_segmented_pixels}"
                )
            if not width * height or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
                raise InvalidRequestError(
                    f"input: it is {width}x{height}, and one side may be at most {_MAX_ASPECT_RATIO} times the other"
                )
            return decode_picture(given, "RGB")

    def _read_audio(self, given: object, has_chunks: bool) -> tuple[np.ndarray, list[str]]:
        rate = self._stock.sample_rate

        def check_length(seconds: float) -> None:
            if seconds > LONGEST_CHUNK_SECONDS and not has_chunks:
                can_chunk = "chunk_length_s" in self._stock.task.parameters.model_fields
                advice = "give the parameter chunk_length_s, such as 30" if can_chunk else "divide it"
                raise InvalidRequestError(f"input: it is longer than {LONGEST_CHUNK_SECONDS} s; {advice}")
            report_preparation_cost(int(8 * rate * seconds))

        samples, warnings = read_samples(given, rate, self._max_seconds, check_length)
        if len(samples) < _SHORTEST_SECONDS * rate:
            raise InvalidRequestError(f"input: it is shorter than {_SHORTEST_SECONDS} s")
        return samples, warnings
