"""A stock pipeline without weights. Its code runs on the host, on both sides of the model's call."""

from collections.abc import Iterator, Mapping
from copy import copy, deepcopy
from typing import Any, NamedTuple

import numpy as np
from PIL import Image
from transformers.pipelines.base import ChunkPipeline
from transformers.utils import ModelOutput

from omni_core import Settings, SetupError
from omni_transformers.limits import length_limit, stated_positions
from omni_transformers.model.files import architecture_of
from omni_transformers.model.loading import build_skeleton, load_config
from omni_transformers.model.processors import build_pipeline, model_class_for
from omni_transformers.settings import TextSettings
from omni_transformers.tasks.catalogue import ALIASES, TASKS, usual_task_of

Chunk = dict[str, Any]  # what a pipeline makes of an input for one call of the model, with what it needs afterwards
Arguments = dict[str, Any]  # of that call
_NO_LIMIT = 10**6  # a tokenizer that states none has a huge number
_USUAL_MAX_LENGTH = 512


class TaskInput(NamedTuple):
    """The payload of a request."""

    chunks: list[Chunk]
    parameters: dict[str, Any]
    num_tokens: int
    warnings: list[str]


class _CalledError(Exception):
    """Ends a pipeline's step at its call of the model, whose arguments it carries."""


class _StandIn:
    """Takes the model's place. It returns a given output or, with none, reports how it was called."""

    def __init__(self, skeleton: object, output: ModelOutput | None) -> None:
        self._skeleton = skeleton
        self._output = output

    def __getattr__(self, name: str) -> object:
        return getattr(self._skeleton, name)

    def __call__(self, **arguments: object) -> ModelOutput:
        if self._output is None:
            raise _CalledError(arguments)
        return self._output


class StockPipeline:
    def __init__(self, model: str, settings: Settings) -> None:
        chosen = settings.section(TextSettings).task
        name = usual_task_of(model, architecture_of(model)) if chosen in (None, "auto") else ALIASES.get(chosen, chosen)
        if name is None:
            raise SetupError(
                f"the task of {model} cannot be told from its config; set task to one of {', '.join(TASKS)}"
            )
        self.name = name
        self.task = TASKS[name]
        config = load_config(model, settings)
        self.model_class = model_class_for(name, model, config)
        # In float32, so that inputs are prepared and outputs are read in that, whatever the model computes in.
        self.skeleton = build_skeleton(self.model_class, config, settings.model_copy(update={"dtype": "float32"}))
        self._pipeline = build_pipeline(name, model, settings, self.skeleton)
        self.tokenizer = self._pipeline.tokenizer
        self.max_length = 0
        if self.task.reads == "text":
            stated = [
                each
                for each in (stated_positions(config), self.tokenizer.model_max_length)
                if each and each < _NO_LIMIT
            ]
            self.max_length = length_limit(min(stated, default=None), settings) or _USUAL_MAX_LENGTH
            self.tokenizer.model_max_length = self.max_length
        self.sample_rate: int = getattr(self._pipeline.feature_extractor, "sampling_rate", 0)

    def preprocess(self, value: object, parameters: Mapping[str, Any]) -> Iterator[Chunk]:
        """`value` is a text, a decoded picture or an array of samples. A pipeline would open a text in their place."""
        if self.name == "zero-shot-object-detection":
            value = {"image": value, "candidate_labels": parameters["candidate_labels"]}
        prepared = self._pipeline.preprocess(value, **self._options(parameters)[0])
        return map(dict, prepared if isinstance(self._pipeline, ChunkPipeline) else [prepared])

    def arguments_of(self, chunk: Chunk, parameters: Mapping[str, Any]) -> Arguments:
        try:
            self._forward(chunk, parameters, None)
        except _CalledError as call:
            return {name: value for name, value in call.args[0].items() if value is not None}
        raise SetupError(f"the pipeline of {self.name} does not call this model in a single pass")

    def postprocess(self, given: TaskInput, outputs: list[ModelOutput]) -> object:
        results = [
            self._forward(chunk, given.parameters, output) for chunk, output in zip(given.chunks, outputs, strict=True)
        ]
        whole = results if isinstance(self._pipeline, ChunkPipeline) else results[0]
        for result in results if isinstance(self._pipeline, ChunkPipeline) else ():
            result.pop("is_last", None)  # as the pipeline's own loop does
        output = self._pipeline.postprocess(whole, **self._options(given.parameters)[2])
        is_one_label = self.name == "text-classification" and isinstance(output, dict)
        return _with_plain_numbers([output] if is_one_label else output)

    def samples(self) -> list[Arguments]:
        """The calls for two made-up inputs. Texts have unlike lengths."""
        values: list[object] = [Image.radial_gradient("L").convert("RGB"), Image.linear_gradient("L").convert("RGB")]
        if self.task.reads == "text":
            mask = self.tokenizer.mask_token if self.name == "fill-mask" else "it"
            values = [f"We saw {mask} in Rome.", f"Is {mask} so?"]
        elif self.task.reads == "audio":
            values = [np.sin(np.arange(self.sample_rate, dtype=np.float32) ** 2 / pitch) for pitch in (9e3, 7e4)]
        parameters = {"candidate_labels": ["a"]} if self.name.startswith("zero-shot") else {}
        return [self.arguments_of(next(self.preprocess(value, parameters)), parameters) for value in values]

    def _options(self, parameters: Mapping[str, Any]) -> tuple[dict[str, Any], ...]:
        """The keywords of the pipeline's three steps."""
        return self._pipeline._sanitize_parameters(**deepcopy(parameters))

    def _forward(self, chunk: Chunk, parameters: Mapping[str, Any], output: ModelOutput | None) -> Any:
        pipeline = copy(self._pipeline)
        pipeline.model = _StandIn(self.skeleton, output)
        return pipeline._forward(dict(chunk), **self._options(parameters)[1])


def _with_plain_numbers(value: object) -> object:
    if isinstance(value, dict):
        return {name: _with_plain_numbers(item) for name, item in value.items()}
    if isinstance(value, list) and value and not isinstance(value[0], float):
        return [_with_plain_numbers(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    return value.numpy() if hasattr(value, "numpy") else value
