"""A third-party kind of request for parity to compare: a small network reshapes seeded noise, a step at a time.

The model's name says how much there is to compare. "wave" shows probes everything, and "wave-hidden" nothing.
"wave-text" is hidden and gives only a text. "wave-silent" is hidden and gives neither a text nor arrays.
"""

import numpy as np
import torch
from pydantic import Field

import omni_core as oc
from omni_core.sdk import Probes

OMNI_INTERFACE = 2


class WaveSettings(oc.SettingsSection):
    wave_offset: oc.AffectsNumbers[float] = 0.0
    wave_fault: float = 1.0  # scales the output outside torch and after the last step, where no probe sees it


class WaveRequest(oc.SeededRequest):
    title: str = "untitled"
    steps: int = Field(2, ge=1)
    loudness: float = 1.0
    reference: str | None = None  # `omni parity run` has a flag of its own by this name


class WaveKind(oc.RequestKind):
    name = "wave"
    request_type = WaveRequest


class WavePreparer(oc.Preparer):
    request_type = WaveRequest

    def from_text(self, text):
        return {"title": text}

    def prepare(self, request):
        resolved = request.model_copy(update={"title": f"The {request.title}"})  # preparing it twice would show
        return oc.Prepared(resolved, oc.Cost(steps=request.steps))


class WaveRunner(oc.Runner):
    def __init__(self, spec):
        self.spec = spec
        self.device = spec.platform.device(spec.device_index)
        self.dtype = getattr(torch, spec.settings.dtype)
        self.requests = {}
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(0)
            network = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.LayerNorm(32), torch.nn.Tanh())
        self.network = network.requires_grad_(False).to(self.device, self.dtype)
        self.probes = Probes(spec.probes if spec.model == "wave" else ())
        self.probes.attach({"network": self.network})

    def step(self, batch):
        return [self.advance(work) for work in batch.work]

    def advance(self, work):
        wave = work.carry
        if work.start:
            request = self.requests[work.ticket] = work.start.request
            source = self.spec.platform.noise(request.seed, request.generator_device, self.spec.device_index)
            wave = self.probes.filter("on_draw", work.ticket, source.randn((8, 32)))
        request = self.requests[work.ticket]
        inputs = self.probes.filter("on_step_input", work.ticket, {"wave": wave.to(self.device, self.dtype)})
        wave = self.probes.filter("on_step_output", work.ticket, self.network(inputs["wave"]))
        done = work.position + 1
        if done < request.steps:
            return oc.Outcome(work.ticket, done, carry=wave)
        return oc.Outcome(work.ticket, done, output=self.make_output(request, wave.float().cpu().numpy()))

    def make_output(self, request, wave):
        settings = self.spec.settings.section(WaveSettings)
        samples = wave * request.loudness * settings.wave_fault + settings.wave_offset
        if self.spec.model == "wave-text":
            return oc.Output(text=f"{request.title} peaks at {samples.max():.2f}")
        if self.spec.model == "wave-silent":
            return oc.Output(data={"mood": f"{samples.max():.2f}"})
        data = {"samples": samples[:, ::-1], "count": samples.size, "gaps": np.array([np.nan, 1]), "mood": "calm"}
        return oc.Output(text=request.title, data=data)

    def release(self, ticket):
        self.requests.pop(ticket, None)
        self.probes.finish(ticket)


class WaveFamily(oc.RunnerFamily):
    name = "wave"
    priority = 1

    def serves(self, model):
        return model.startswith("wave")

    def make_preparer(self, spec):
        return WavePreparer()

    def runner(self, spec):
        return WaveRunner(spec)


@oc.hookimpl
def omni_runners():
    return [WaveFamily()]


@oc.hookimpl
def omni_kinds():
    return [WaveKind()]


@oc.hookimpl
def omni_settings():
    return [WaveSettings]
