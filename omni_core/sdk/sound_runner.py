"""The base of the runners that make sound with a library's own code."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from omni_core.errors import not_finite
from omni_core.kinds.speaking import SpeakRequest
from omni_core.result import Output
from omni_core.runner import Batch, Outcome, Prepared, Runner, RunnerSpec
from omni_core.sdk.noise_scope import NoiseScope
from omni_core.sdk.pausing import SlicedCall
from omni_core.sdk.probes import Probes
from omni_core.sdk.request_threads import RequestThreads


class SoundPlan(NamedTuple):
    """The payload of a request for sound."""

    pieces: Sequence[Any]  # each is made by one call of the model, and streamed as soon as it is ready
    warnings: Sequence[str] = ()


@dataclass
class _Job:
    plan: SoundPlan
    noise: NoiseScope
    sounds: list[np.ndarray] = field(default_factory=list)


class SoundRunner(Runner[SpeakRequest, SoundPlan]):
    """The jobs take turns, a piece at a time, since such a model may keep the state of a call in itself.

    A step is a slice of that piece, so a job can be aborted in the middle of one.
    """

    def __init__(self, spec: RunnerSpec, modules: Mapping[str, nn.Module], sample_rate: int) -> None:
        """`modules` are the model's top-level ones, once they are placed and tuned."""
        self._spec = spec
        self._sample_rate = sample_rate
        self._probes = Probes(spec.probes)
        self._threads = RequestThreads(spec.platform)
        self._jobs: dict[int, _Job] = {}  # in the order of their next turns
        self._turn: tuple[int, SlicedCall[np.ndarray]] | None = None
        lists = [part for module in modules.values() for part in module.modules() if isinstance(part, nn.ModuleList)]
        SlicedCall.may_pause_at(members[0] for members in lists if len(members) and members[0] is not None)
        self._probes.attach(modules)

    @abstractmethod
    def synthesize(self, piece: Any, generator: torch.Generator) -> np.ndarray | Tensor:
        """Return the samples of one piece, with the channels first. Every draw comes from the request's stream."""

    def step(self, batch: Batch[SpeakRequest, SoundPlan]) -> list[Outcome]:
        for work in batch.work:
            if work.start and work.ticket not in self._jobs:
                self._jobs[work.ticket] = self._start(work.ticket, work.start)
        outcomes = {work.ticket: Outcome(work.ticket, work.position + 1) for work in batch.work}
        if self._turn is None:
            ticket = next(ticket for ticket in self._jobs if ticket in outcomes)
            self._turn = ticket, SlicedCall(partial(self._make_piece, ticket), self._spec, self._threads)
        ticket, call = self._turn
        if call.advance() and ticket in outcomes:
            self._turn = None
            self._add_piece(call, outcomes[ticket])
        return list(outcomes.values())

    def release(self, ticket: int) -> None:
        if self._turn and self._turn[0] == ticket:
            self._turn[1].cancel()
            self._turn = None
        self._jobs.pop(ticket, None)
        self._probes.finish(ticket)

    def _start(self, ticket: int, prepared: Prepared[SpeakRequest, SoundPlan]) -> _Job:
        request, platform, index = prepared.request, self._spec.platform, self._spec.device_index
        assert request.seed is not None
        source = platform.noise(request.seed, request.generator_device, index)
        on_draw = partial(self._probes.filter, "on_draw", ticket)
        return _Job(prepared.payload, NoiseScope(source, request.seed, platform, index, on_draw))

    def _make_piece(self, ticket: int) -> np.ndarray:
        job = self._jobs[ticket]
        piece = self._probes.filter("on_step_input", ticket, job.plan.pieces[len(job.sounds)])
        with job.noise.own_global_state(), job.noise:
            sound = self.synthesize(piece, job.noise.generator)
        with self._spec.platform.host_context():
            samples = torch.as_tensor(sound).cpu().float()
            samples = self._probes.filter("on_step_output", ticket, samples.reshape(-1, samples.shape[-1]))
            values = samples.numpy()
        if not np.isfinite(values).all():
            raise not_finite("the sound", self._spec.settings.dtype)
        return values

    def _add_piece(self, call: SlicedCall[np.ndarray], outcome: Outcome) -> None:
        job = self._jobs[outcome.ticket] = self._jobs.pop(outcome.ticket)  # it goes to the end of the line
        if call.result is None:
            outcome.error = call.error
            return
        job.sounds.append(call.result)
        outcome.progress = (len(job.sounds), len(job.plan.pieces))
        outcome.data = {"audio": call.result, "sample_rate": self._sample_rate, "warnings": job.plan.warnings}
        if len(job.sounds) == len(job.plan.pieces):
            outcome.output = Output(
                audio=np.concatenate(job.sounds, axis=1),
                sample_rate=self._sample_rate,
                generator_device=job.noise.source.name,
                warnings=[*job.plan.warnings, *job.noise.warnings()],
                untracked_noise=sorted(job.noise.untracked_sources),
                probe_data=self._probes.finish(outcome.ticket),
            )
