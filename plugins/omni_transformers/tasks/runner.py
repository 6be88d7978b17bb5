"""The runner of tasks. A job is one input, which takes one call of the model for each label or window that it has.

A step makes some calls of every job in its batch. A job's last step lets the stock pipeline read the outputs.
"""

from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np
import torch
from transformers.utils import ModelOutput

from omni_core import (
    Batch,
    InvalidRequestError,
    OmniError,
    Outcome,
    Output,
    Runner,
    RunnerSpec,
    RunRequest,
    SetupError,
    Work,
)
from omni_core.sdk import Probes, describe, not_finite
from omni_transformers.attention.backends import Backends
from omni_transformers.limits import embedding_batch_limits
from omni_transformers.model.loading import deploy, load_model
from omni_transformers.tasks.batching import choose_batching
from omni_transformers.tasks.stock_pipeline import Arguments, StockPipeline, TaskInput

_FEW_CALLS = 8  # the outputs of more are read on another thread, as that may take seconds
_IDLE_SECONDS = 0.02  # for which a step with no other work waits for that


@dataclass
class _Job:
    given: TaskInput
    calls: list[Arguments] = field(default_factory=list)  # so far, once the probes have seen them
    outputs: list[ModelOutput] = field(default_factory=list)
    reading: Future[object] | None = None  # of the outputs, if they are many


class TaskRunner(Runner[RunRequest, TaskInput]):
    synchronizes = True

    def __init__(self, spec: RunnerSpec) -> None:
        if spec.is_bit_exact:
            raise SetupError("bit_exact cannot run a task, as pipelines use NumPy, whose bits vary by processor")
        self._spec = spec
        self._probes = Probes(spec.probes)
        self._backends = Backends(spec)
        with spec.platform.host_context():
            self._stock = StockPipeline(spec.model, spec.settings)
        # The first is used only in training, and a base model that was saved from a classifier lacks the second.
        unused: tuple[str, ...] = (f"{self._stock.skeleton.base_model_prefix}.masked_spec_embed",)
        unused += ("pooler.",) * (self._stock.name == "feature-extraction")
        model = load_model(self._stock.model_class, spec, optional_weights=unused)
        for name, weight in model.named_parameters():
            if name.startswith(unused):  # if it is missing it is random, which parity would take for a difference
                weight.data = torch.zeros_like(weight)
        model = deploy(model, spec)
        with self._backends.context():
            self._batching = choose_batching(model, self._stock, self._backends, spec)
        self._max_tokens = embedding_batch_limits(spec.platform, spec.settings).max_num_batched_tokens
        self._jobs: dict[int, _Job] = {}
        self._reader = ThreadPoolExecutor(1, "omni-postprocess")
        self._probes.attach(self._batching.components)

    def step(self, batch: Batch[RunRequest, TaskInput]) -> list[Outcome]:
        with self._spec.platform.host_context():
            pending = [(work.ticket, call) for work in batch.work for call in self._next_calls(work, len(batch.work))]
        with self._backends.context():
            outputs = self._batching.run([call for _, call in pending]) if pending else []
        with self._spec.platform.host_context():
            for (ticket, _), output in zip(pending, outputs, strict=True):
                name, first = next(iter(output.items()))
                output[name] = self._probes.filter("on_step_output", ticket, first)
                self._jobs[ticket].outputs.append(output)
            if not pending:
                wait([job.reading for job in self._jobs.values() if job.reading], _IDLE_SECONDS, FIRST_COMPLETED)
            return [self._outcome(work) for work in batch.work]

    def release(self, ticket: int) -> None:
        job = self._jobs.pop(ticket, None)
        if job and job.reading:
            job.reading.cancel()
        self._probes.finish(ticket)

    def _next_calls(self, work: Work[RunRequest, TaskInput], num_jobs: int) -> list[Arguments]:
        """As many as the job's share of a batch's tokens allows, so that a long input holds up no other."""
        if work.start and work.ticket not in self._jobs:
            self._jobs[work.ticket] = _Job(work.start.payload)
        job = self._jobs[work.ticket]
        given = job.given
        count = self._max_tokens * len(given.chunks) // (given.num_tokens * num_jobs) if given.num_tokens else 1
        end = len(job.outputs) + max(count, 1)
        for chunk in given.chunks[len(job.calls) : end]:
            arguments = self._stock.arguments_of(chunk, given.parameters)
            job.calls.append(self._probes.filter("on_step_input", work.ticket, arguments))
        return job.calls[len(job.outputs) : end]

    def _outcome(self, work: Work) -> Outcome:
        """A failure here ends only this job."""
        job = self._jobs[work.ticket]
        given = job.given
        progress = (len(job.outputs), len(given.chunks))
        position = given.num_tokens * progress[0] // progress[1] or progress[0]
        if progress[0] < progress[1]:
            return Outcome(work.ticket, position, progress)
        if len(job.outputs) > _FEW_CALLS:
            job.reading = job.reading or self._reader.submit(self._read, job)
            if not job.reading.done():
                return Outcome(work.ticket, position)
        try:
            result = job.reading.result() if job.reading else self._read(job)
        except OmniError as error:
            return Outcome(work.ticket, position, error=error)
        except ValueError as error:  # a pipeline checks some parameters only now
            return Outcome(work.ticket, position, error=InvalidRequestError(f"parameters: {describe(error)}"))
        except Exception as error:
            return Outcome(work.ticket, position, error=self._spec.platform.core_error(error))
        output = Output(data={"output": result}, prompt_tokens=given.num_tokens, warnings=given.warnings)
        output.text = result.get("text") if isinstance(result, dict) else None
        output.probe_data = self._probes.finish(work.ticket)
        return Outcome(work.ticket, position, progress, output)

    def _read(self, job: _Job) -> object:
        with self._spec.platform.host_context():
            if any(np.isnan(next(iter(output.values())).numpy()).any() for output in job.outputs):
                raise not_finite("the model's output", self._spec.settings.dtype)
            return self._stock.postprocess(job.given, job.outputs)
