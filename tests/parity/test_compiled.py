"""Compiled models. A verdict must rest on the graph that is deployed."""

import pytest
import torch
from torch import nn

import omni_parity
from omni_core import ModelTransform, Probe
from omni_parity.report.text import as_text
from parity.comparing import check, shared_recording

TEXT = {"input": "a cat"}


def gelu_to_relu(graph, example_inputs):
    for node in graph.graph.nodes:
        if "gelu" in str(node.target):
            node.target = torch.relu
            node.kwargs = {}
    graph.recompile()
    return graph.forward


def wrapped(module, backend):
    return torch.compile(module, backend=backend)


def in_place(module, backend):
    module.compile(backend=backend)
    return module


def forward_only(module, backend):
    module.forward = torch.compile(module.forward, backend=backend)
    return module


FORMS = pytest.mark.parametrize("form", [wrapped, in_place, forward_only])


@pytest.fixture(autouse=True)
def fresh_compiler():
    yield
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(8, 16)
        self.activation = nn.GELU()
        self.down = nn.Linear(16, 8)

    def forward(self, x):
        return x + self.down(self.activation(self.up(x)))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x


@pytest.fixture
def recorded(tmp_path):
    """A model, its input, and the path of their recording."""
    torch.manual_seed(0)
    model = Network().requires_grad_(False)
    x = torch.randn(4, 8)
    with omni_parity.record(tmp_path / "r", model):
        model(x)
    return model, x, tmp_path / "r"


def checked(path, model, x):
    with omni_parity.check(path, model) as report:
        model(x)
    return report


@FORMS
@pytest.mark.parametrize("is_warm", [True, False], ids=["warm", "cold"])
def test_a_miscompiled_model_differs_by_what_it_really_delivers(form, is_warm, recorded):
    model, x, path = recorded
    right = model(x)
    model = form(model, gelu_to_relu)
    if is_warm:
        model(x)
    report = checked(path, model, x)
    [cause] = report["causes"]
    assert (report["verdict"], cause["kind"], cause["module"]) == ("differs", "kernel", "model")
    assert "compiled" in cause["evidence"]
    wrong = model(x)
    error = float((wrong - right).norm() / max(wrong.norm(), right.norm()))
    assert error > 0.01
    assert report["cases"][0]["output"]["relative_error"] == pytest.approx(error, rel=1e-3)


@FORMS
def test_a_fault_is_placed_at_its_region(form, recorded):
    model, x, path = recorded
    for index, backend in enumerate(["eager", gelu_to_relu, "eager"]):
        model.blocks[index] = form(model.blocks[index], backend)
    assert [cause["module"] for cause in checked(path, model, x)["causes"]] == ["model.blocks.1"]


@pytest.mark.parametrize(
    ("form", "backend"),
    [(wrapped, "aot_eager"), (in_place, "aot_eager"), (forward_only, "eager"), (wrapped, "inductor")],
)
def test_a_sound_compiler_raises_no_alarm(form, backend, recorded):
    model, x, path = recorded
    report = checked(path, form(model, backend), x)
    assert report["verdict"] in ("identical", "rounding"), str(report)
    assert [row["name"] for row in report["cases"][0]["setup"]] == ["compiled"]


def test_a_compiled_function_is_placed_at_the_module_that_calls_it(recorded):
    model, x, path = recorded
    block = model.blocks[2]
    gelu = torch.compile(lambda x: nn.functional.gelu(x), backend=gelu_to_relu)
    block.activation.forward = lambda x: gelu(x)
    assert [cause["module"] for cause in checked(path, model, x)["causes"]] == ["model.blocks.2.activation"]


@pytest.mark.parametrize("around_the_model", [True, False])
def test_compiled_code_that_parity_was_not_given_is_not_acquitted(around_the_model, recorded):
    model, x, path = recorded
    with omni_parity.check(path, model) as report:
        if around_the_model:
            torch.compile(model, backend=gelu_to_relu)(x)
        else:
            torch.compile(lambda y: nn.functional.gelu(y), backend=gelu_to_relu)(model(x))
    assert report["verdict"] == "inconclusive"
    assert "compiled code that parity was not given" in str(report)


def test_a_compiled_reference_is_recorded(recorded, tmp_path):
    model, x, _ = recorded
    compiled = wrapped(model, "eager")
    with omni_parity.record(tmp_path / "compiled", compiled):
        compiled(x)
    assert checked(tmp_path / "compiled", model, x)["verdict"] == "identical"


@FORMS
def test_in_the_runtime_a_region_is_found_and_proved(form, bert):
    class Compile(Probe):
        def __init__(self, backend):
            self.backend = backend

        def attach(self, modules):
            layer = modules["model"].encoder.layer[1]
            layer.intermediate = form(layer.intermediate, self.backend)

    report = check(shared_recording(bert, TEXT), probes=[Compile(gelu_to_relu)], platform="cpu", tuned=False)
    [cause] = report.causes
    assert cause.module == "model.encoder.layer.1.intermediate"
    assert cause.gap_closed > 0.99
    assert "proof: turning the compiler off" in as_text(report)
    report = check(shared_recording(bert, TEXT), probes=[Compile("aot_eager")], tuned=False)
    assert report.verdict in ("identical", "rounding"), as_text(report)


@FORMS
def test_a_denoiser_that_a_transform_compiles_is_checked(form, tiny):
    class Compile(ModelTransform):
        name = "compile"
        lossy = False

        def apply(self, component, module):
            return form(module, silu_to_relu)

    def silu_to_relu(graph, example_inputs):
        for node in graph.graph.nodes:
            if "silu" in str(node.target):
                node.target = nn.functional.relu
        graph.recompile()
        return graph.forward

    recording = shared_recording(tiny["ddpm"], {"seed": 0, "num_inference_steps": 2})
    report = check(recording, transforms=[Compile()], tuned=False)
    assert [(cause.kind, cause.module) for cause in report.causes] == [("kernel", "unet")], as_text(report)
