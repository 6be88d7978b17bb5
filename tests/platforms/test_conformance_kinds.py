"""What conformance compares for a plugin's runner: the arrays of its kind of request, within the kind's tolerance."""

import os
import sys

import numpy as np
import pytest
import torch
from PIL import Image

import omni_core as oc
from omni_core.testing import Conformance, TinyModel, reference
from omni_sim import backend
from omni_sim.platform import SimPlatform

aten = torch.ops.aten


class WaveRequest(oc.Request):
    pass


class WavePreparer(oc.Preparer):
    request_type = WaveRequest

    def prepare(self, request):
        return oc.Prepared(request, oc.Cost(1))


class WaveRunner(oc.Runner):
    """Computes a few sines on the device, and makes each request's output from them."""

    def __init__(self, device, make_output):
        self.device = device
        self.make_output = make_output

    def step(self, batch):
        wave = torch.arange(8.0, device=self.device).sin().cpu().numpy()
        return [oc.Outcome(work.ticket, 1, output=self.make_output(wave)) for work in batch.work]

    def release(self, ticket):
        pass


class WavePlugin(oc.RunnerFamily):
    """A runner family and its tiny model. Without a `kind`, it is like a plugin from before there were kinds."""

    OMNI_INTERFACE = 2
    name = "wave"
    priority = 1

    def __init__(self, make_output, kind=None):
        self.make_output = make_output
        self.kind = kind

    def serves(self, model):
        return os.path.exists(os.path.join(model, "wave.txt"))

    def make_preparer(self, spec):
        return WavePreparer()

    def runner(self, spec):
        return WaveRunner(spec.platform.device(spec.device_index), self.make_output)

    @oc.hookimpl
    def omni_runners(self):
        return [self]

    @oc.hookimpl
    def omni_kinds(self):
        return [self.kind] if self.kind else []

    @oc.hookimpl
    def omni_tiny_models(self):
        return [TinyModel("wave", lambda folder: (folder / "wave.txt").touch(), [{}])]


class WaveKind(oc.RequestKind):
    name = "wave"
    request_type = WaveRequest


class LenientKind(WaveKind):
    def tolerance(self, name, array):
        return 0.1


class TextKind(WaveKind):
    def arrays(self, output):
        return {"text": np.frombuffer(output.text.encode(), np.uint8)}


def as_data(wave):
    return oc.Output(data={"wave": wave, "label": "not a number"})


def as_text(wave):
    return oc.Output(text=f"{wave[1]:.7f}")


def as_picture(wave):
    return oc.Output(Image.fromarray((wave[None] * 100 + 128).astype(np.uint8)))


@pytest.fixture
def check(monkeypatch):
    """Runs the plugin's check on a simulated device whose sines are off by `error`."""

    def run(make_output, kind=None, error=0.0):
        monkeypatch.setitem(backend.kernels, aten.sin.default, lambda x: x.sin() + error)
        return Conformance("sim", plugins=[WavePlugin(make_output, kind)]).run("runner: wave")

    return run


@pytest.mark.parametrize("error", [0, 1e-5])
def test_a_kinds_data_is_compared_and_may_differ_by_rounding(check, error):
    result = check(as_data, WaveKind(), error)
    assert result.passed, result.detail
    assert result.detail == "compared wave"


@pytest.mark.parametrize(("error", "gap"), [(0.01, "0.01"), (float("nan"), "nan")])
def test_a_kinds_data_fails_on_a_device_that_is_wrong(check, error, gap):
    result = check(as_data, WaveKind(), error)
    assert not result.passed
    assert f"output 0 is {gap} from the CPU's in its wave; 0.0001 is allowed" in result.detail


def test_a_kind_chooses_its_tolerance(check):
    assert check(as_data, LenientKind(), error=0.01).passed
    assert not check(as_data, LenientKind(), error=0.2).passed


def test_a_kind_chooses_its_arrays(check):
    assert check(as_text, TextKind()).detail == "compared text"
    assert "from the CPU's in its text" in check(as_text, TextKind(), error=1e-5).detail


def test_an_array_that_only_one_side_has_fails(check):
    def by_first_value(wave):
        return oc.Output(data={"zero" if wave[0] == 0 else "other": 1})

    result = check(by_first_value, WaveKind(), error=1)
    assert not result.passed
    assert "output 0 has ['other'], and the CPU's has ['zero']" in result.detail


@pytest.mark.parametrize(
    ("make_output", "error", "detail"),
    [
        (lambda wave: oc.Output(), 0, "nothing to compare"),
        (lambda wave: oc.Output(probe_data={"wave": wave}), 1e-5, "nothing to compare"),
        (as_text, 1e-5, "its text is not the CPU's"),
        (as_picture, 0.009, "compared pixels"),
        (lambda wave: oc.Output(embedding=wave), 1e-5, "compared embedding"),
        (lambda wave: oc.Output(embedding=torch.from_numpy(wave)), 1e-5, "compared embedding"),
        (lambda wave: oc.Output(token_ids=wave.argsort().tolist()), 1e-5, "compared token_ids"),
    ],
    ids=["empty", "probe data", "text", "picture", "vector", "tensor", "tokens"],
)
def test_a_runner_that_registers_no_kind_passes_and_says_what_was_compared(check, make_output, error, detail):
    result = check(make_output, error=error)
    assert result.passed, result.detail
    assert detail in result.detail


def test_a_plugin_that_cannot_be_pickled_has_its_reference_computed_here(check, monkeypatch):
    monkeypatch.setattr(SimPlatform, "torch_extension", "omni_sim.backend")
    result = check(lambda wave: as_data(wave), WaveKind())
    assert result.passed
    assert "the CPU ran beside omni_sim.backend" in result.detail


@pytest.mark.slow
def test_so_has_a_plugin_that_needs_the_hidden_extension(check, monkeypatch):
    monkeypatch.setattr(SimPlatform, "torch_extension", "omni_sim.backend")  # this module imports it
    result = check(as_data, WaveKind())
    assert result.passed
    assert "the CPU ran beside omni_sim.backend" in result.detail


def test_a_reference_process_that_dies_is_not_blamed_on_the_device(check, monkeypatch):
    monkeypatch.setattr(SimPlatform, "torch_extension", "omni_sim.backend")
    monkeypatch.setattr(reference, "_COMMAND", [sys.executable, "-c", "raise SystemExit(3)"])
    result = check(as_data, WaveKind())
    assert not result.passed
    assert "the model failed on the CPU: its process ended with exit status 3" in result.detail
