"""Kinds, transforms, contexts, policies and listeners, on a runner that has no model."""

import threading
from contextlib import closing, contextmanager
from queue import SimpleQueue

import numpy as np
import pytest
import torch
from PIL import Image

import omni_core as oc
from omni_core.sdk import Transforms, installed_kinds
from support.toy import ToyFamily, ToyPlugin, ToyRequest, ToyRunner, draws, values

inside = threading.local()


@contextmanager
def marked(name):
    setattr(inside, name, True)
    try:
        yield
    finally:
        vars(inside).pop(name, None)


class Marker(oc.ModelTransform):
    name = "marker"
    lossy = False

    def __init__(self, **options):
        self.options = options

    def load_options(self, component):
        return self.options

    def apply(self, component, module):
        return torch.nn.Sequential(module)

    def context(self):
        return marked("transform")


class MarkingProbe(oc.Probe):
    def context(self):
        return marked("probe")


class ObservantRunner(ToyRunner):
    """Notes the modes in which it is built and called."""

    def __init__(self, spec, plugin):
        super().__init__(spec, plugin)
        self.modes = {}
        self.note("load")

    def note(self, moment):
        self.modes[moment] = {
            "contexts": sorted(vars(inside)),
            "grad": torch.is_grad_enabled(),
            "inference": torch.is_inference_mode_enabled(),
            "deterministic": torch.are_deterministic_algorithms_enabled(),
        }

    def step(self, batch):
        self.note("step")
        return super().step(batch)

    def release(self, ticket):
        self.note("release")


class ObservantFamily(ToyFamily):
    applies_transforms = True

    def runner(self, spec):
        self.plugin.runners.append(ObservantRunner(spec, self.plugin))
        return self.plugin.runners[-1]


class ObservantPlugin(ToyPlugin):
    @oc.hookimpl
    def omni_runners(self):
        return [ObservantFamily(self)]


def test_a_worker_loads_and_computes_in_the_same_modes():
    plugin = ObservantPlugin()
    with plugin.open(oc.Omni, transforms=[Marker()], probes=[MarkingProbe()], deterministic=True) as omni:
        [result] = omni.generate(ToyRequest())
    expected = {"contexts": ["probe", "transform"], "grad": False, "inference": False, "deterministic": True}
    assert plugin.runners[0].modes == dict.fromkeys(["load", "step", "release"], expected)
    assert result.transforms == (oc.TransformInfo("marker", "marker", lossy=False),)


def test_a_probe_whose_context_needs_its_modules_still_works_and_is_named(caplog):
    class Late(oc.Probe):
        name = "late"

        def context(self):
            return marked(self.label)

    probe = Late()
    plugin = ObservantPlugin()
    with plugin.open(oc.Omni, probes=[probe]) as omni:
        probe.label = "late"
        omni.generate(ToyRequest())
    assert "outside the context of probe 'late'" in caplog.text
    assert plugin.runners[0].modes["step"]["contexts"] == ["late"]


def test_a_runner_that_would_ignore_a_transform_refuses_it():
    with pytest.raises(oc.SetupError, match=r"toy runner does not apply transforms.*marker"):
        ToyPlugin().open(transforms=[Marker()])


def test_transforms_apply_in_order_and_may_not_set_the_same_option():
    layer = torch.nn.Identity()
    transforms = Transforms([Marker(a=1), Marker(b=2)])
    assert transforms.apply("model", layer)[0][0] is layer
    assert transforms.load_options("model") == {"a": 1, "b": 2}
    with pytest.raises(oc.SetupError, match="both set a for model"):
        Transforms([Marker(a=1), Marker(a=2)]).load_options("model")


@pytest.mark.parametrize("hook", ["omni_transforms", "omni_check_settings"])
def test_an_engine_does_not_start_without_a_hook_that_raised(hook):
    def fail(self, settings):
        raise KeyError("no licence")

    plugin = type("Faulty", (), {"OMNI_INTERFACE": 2, hook: oc.hookimpl(fail)})()
    with pytest.raises(oc.SetupError, match=f"Faulty failed in {hook}.*no licence"):
        ToyPlugin().open(oc.Engine, plugin)


def test_hooks_run_in_the_order_that_plugins_ask_for_and_a_wrapper_is_refused():
    def plugin(name, **options):
        def transforms(self):
            yield type(name, (Marker,), {"name": name})()

        return type(name, (), {"OMNI_INTERFACE": 2, "omni_transforms": oc.hookimpl(**options)(transforms)})()

    plugins = [plugin("last", trylast=True), plugin("second"), plugin("third"), plugin("first", tryfirst=True)]
    with ObservantPlugin().open(oc.Engine, *plugins) as engine:
        assert [info.name for info in engine.transforms] == ["first", "second", "third", "last"]
    with pytest.raises(oc.SetupError, match="wrappers are not supported"):
        ObservantPlugin().open(oc.Engine, plugin("wrapper", wrapper=True))


def settings_plugin(name):
    class Section(oc.SettingsSection):
        acme_gain: oc.AffectsNumbers[float] = 1.0
        acme_colour: str = "red"

    return type(name, (), {"OMNI_INTERFACE": 2, "omni_settings": oc.hookimpl(lambda self: [Section])})()


def test_a_result_lists_the_settings_that_affect_numbers():
    with ToyPlugin().open(oc.Omni, settings_plugin("acme"), acme_gain=2, acme_colour="blue", tuned=False) as omni:
        [result] = omni.generate(ToyRequest())
    assert result.settings.items() >= {"acme_gain": 2, "tuned": False, "dtype": "float32", "host_ops": None}.items()
    assert not result.settings.keys() & {"acme_colour", "max_waiting_queue_length"}


def test_two_plugins_that_share_a_setting_are_named(caplog):
    ToyPlugin().open(oc.Engine, settings_plugin("acme"), settings_plugin("zenith")).close()
    assert "plugins acme and zenith both have a setting 'acme_gain'" in caplog.text


def test_a_request_type_has_the_kind_of_its_nearest_base_or_a_plain_one():
    class Seeded(oc.RequestKind):
        name = "seeded"
        request_type = oc.SeededRequest
        usage = "it rolls dice"

    plugin = type("Kinds", (), {"OMNI_INTERFACE": 2, "omni_kinds": oc.hookimpl(lambda self: [Seeded()])})()
    with ToyPlugin().open(oc.Omni, plugin) as omni, pytest.raises(oc.InvalidRequestError, match="it rolls dice"):
        omni.chat("Hi")
    with ToyPlugin().open() as engine:
        assert engine.kind.name == "ToyRequest"
    built_in = {"chat", "classify", "embedding", "image", "rerank", "sound", "task", "transcription", "video"}
    assert installed_kinds().keys() == built_in


def test_a_kind_compares_every_number_of_an_output():
    data = {"score": 0.5, "boxes": [[1, 2], [3, 4]], "label": "cat", "ragged": [[1], [2, 3]], "table": {"a": 1}}
    arrays = oc.RequestKind().arrays(oc.Output(Image.new("RGB", (3, 2)), data=data))
    assert {name: array.shape for name, array in arrays.items()} == {
        "pixels": (1, 2, 3, 3),
        "score": (),
        "boxes": (2, 2),
    }
    tolerances = {name: oc.RequestKind().tolerance(name, array) for name, array in arrays.items()}
    assert tolerances == {"pixels": 1, "score": 1e-4, "boxes": 0}
    np.testing.assert_array_equal(arrays["boxes"], data["boxes"])


def test_a_policy_sees_the_prepared_request_and_can_refuse_it():
    def even_seeds_only(request):
        assert request.seed is not None
        if request.seed % 2:
            raise oc.InvalidRequestError("odd")

    with ToyPlugin().open(oc.Omni, policy=even_seeds_only) as omni:
        results = omni.generate([{"seed": 1}, {"seed": 2}], on_error="return")
    assert [result.finish_reason for result in results] == ["rejected", "stop"]


def test_a_call_with_a_listener_gets_streamed_data_and_its_result():
    events = SimpleQueue()
    with ToyPlugin().open() as engine:
        threading.Thread(target=engine.run, daemon=True).start()
        with closing(engine.new_call([{"seed": 4}], {"steps": 2, "streams": True})) as call:
            call.prepare()
            assert engine.admit(call, events.put, progress=True) == 1
            *progress, result = (events.get(timeout=60) for _ in range(3))
            assert call.results() == [result]
    assert [event.data["draw"] for event in progress] == draws(4, 2)
    assert values(result) == [draws(4, 2)]
