"""A transformed pipeline gives what stock diffusers does when the same change is made by hand."""

import copy
import json
import threading
from contextlib import contextmanager

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from torch import nn

from omni_core import ImageRequest, ModelTransform, Omni, SetupError
from support.pictures import (
    Spy,
    ask,
    assert_like_stock,
    grey_levels,
    noise_picture,
    on_both_platforms,
    stock,
    stock_class,
)
from support.pipelines import save_lora


class CoarseLinear(nn.Linear):
    """Rounds its weights at each call, as a quantised layer would."""

    def forward(self, inputs):
        return nn.functional.linear(inputs, (self.weight * 8).round() / 8, self.bias)


class UnknownLinear(nn.Module):
    def __init__(self, in_features, out_features, bias):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(out_features, in_features))
        self.bias = nn.Parameter(torch.zeros(out_features)) if bias else None


class ReplaceLinears(ModelTransform):
    name = "coarse"

    def __init__(self, layer_class=CoarseLinear):
        self.layer_class = layer_class

    def apply(self, component, module):
        for name, layer in list(module.named_modules()):
            if type(layer) is nn.Linear:
                replacement = self.layer_class(layer.in_features, layer.out_features, layer.bias is not None)
                replacement.load_state_dict(layer.state_dict())
                module.set_submodule(name, replacement.eval())

    def describe(self):
        return "weights in eighths"


class Halved(nn.Module):
    """Wraps a UNet, and halves what it predicts."""

    def __init__(self, unet):
        super().__init__()
        self.unet = unet
        self.config = unet.config
        self.dtype = unet.dtype
        self.device = unet.device

    def forward(self, *args, **kwargs):
        return (self.unet(*args, **kwargs)[0] / 2,)


class ReplaceUnet(ModelTransform):
    name = "another unet"

    def __init__(self, replace):
        self.replace = replace

    def apply(self, component, module):
        if component == "unet":
            return self.replace(module)
        return None


def coarse_copy(unet):
    duplicate = copy.deepcopy(unet)
    ReplaceLinears().apply("unet", duplicate)
    return duplicate


@on_both_platforms
def test_adapters_go_on_top_of_replaced_layers(tiny, load, tmp_path):
    pipeline = stock(tiny["sd"])
    path = save_lora(pipeline, tmp_path / "ink.safetensors", 0)
    omni = load(tiny["sd"], transforms=[ReplaceLinears()], lora_modules={"ink": path})
    requests = [ask("sd", 1), ask("sd", 1, lora="ink")]
    plain, styled = omni.generate(requests)

    for name in ("unet", "text_encoder", "vae"):
        ReplaceLinears().apply(name, pipeline.components[name])
    assert_like_stock(pipeline, requests[:1], [plain])
    pipeline.load_lora_weights(path)
    assert_like_stock(pipeline, requests[1:], [styled])
    assert grey_levels(plain.images[0], styled.images[0]) > 1
    with pytest.raises(AssertionError):
        assert_like_stock(tiny["sd"], requests[:1], [plain])


def test_a_layer_that_cannot_take_an_adapter_is_named_at_load(tiny, tmp_path):
    adapters = {"ink": save_lora(stock(tiny["sd"]), tmp_path / "ink.safetensors", 0)}
    with pytest.raises(SetupError, match=r"subclass of torch\.nn\.Linear.*UnknownLinear"):
        Omni(tiny["sd"], platform="cpu", transforms=[ReplaceLinears(UnknownLinear)], lora_modules=adapters)


def test_every_task_pauses_and_joins_at_a_wrapper(tiny):
    picture = noise_picture(0)
    requests = {
        "StableDiffusionPipeline": ask("sd", 1, n=2),
        "StableDiffusionImg2ImgPipeline": ask("sd", 1, n=2, image=picture),
        "StableDiffusionInpaintPipeline": ask("sd", 1, n=2, image=picture, mask=Image.new("L", picture.size, 255)),
    }
    spy = Spy()
    with Omni(tiny["sd"], platform="cpu", transforms=[ReplaceUnet(Halved)], probes=[spy]) as omni:
        for class_name, request in requests.items():
            pipeline = stock_class(tiny["sd"], class_name)
            pipeline.unet = Halved(pipeline.unet)
            spy.rows.clear()
            assert_like_stock(pipeline, [request], omni.generate(request))
            assert spy.rows[-1] == 4


def test_an_inner_pipeline_uses_the_replacement(tiny):
    folder = tiny["kandinsky22"]
    extra_params = {"prior_num_inference_steps": 2}
    request = ImageRequest(
        prompt="a cat", seed=0, num_inference_steps=2, width=64, height=64, extra_params=extra_params
    )
    with Omni(folder, platform="cpu", transforms=[ReplaceUnet(coarse_copy)]) as omni:
        results = omni.generate(request)
    assert_like_stock(stock(folder, unet=coarse_copy(stock(folder).unet)), [request], results)
    with pytest.raises(AssertionError):
        assert_like_stock(folder, [request], results)


class OtherActivations(ModelTransform):
    name = "relu"

    def load_options(self, component):
        return {"unet": {"act_fn": "relu"}, "text_encoder": {"hidden_act": "relu"}}.get(component, {})

    def apply(self, component, module):
        pass


def test_load_options_reach_the_components_of_both_libraries(tiny):
    folder = tiny["sd"]
    spy = Spy()
    with Omni(folder, platform="cpu", transforms=[OtherActivations()], probes=[spy]) as omni:
        results = omni.generate(ask("sd", 1))
    assert spy.modules["unet"].config.act_fn == "relu"
    assert spy.modules["text_encoder"].config.hidden_act == "relu"
    unet = diffusers.UNet2DConditionModel.from_pretrained(folder / "unet", act_fn="relu")
    text_encoder = transformers.CLIPTextModel.from_pretrained(folder / "text_encoder", hidden_act="relu")
    assert_like_stock(stock(folder, unet=unet, text_encoder=text_encoder), [ask("sd", 1)], results)


class Observer(ModelTransform):
    """Has load options for every component, and notes the weights that it sees and the threads that it works on."""

    name = "observer"

    def __init__(self):
        self.weights = {}
        self.threads = set()

    def load_options(self, component):
        return {"local_files_only": True}

    def apply(self, component, module):
        self.weights[component] = {(type(weight), weight.device.type, weight.dtype) for weight in module.parameters()}

    @contextmanager
    def context(self):
        self.threads.add(threading.current_thread().name)
        yield


@on_both_platforms
def test_every_module_is_seen_on_the_host_in_its_dtype_before_tuning(platform, tiny):
    observer = Observer()
    spy = Spy()
    with Omni(tiny["sd_controlnets"], platform=platform, dtype="bfloat16", transforms=[observer], probes=[spy]) as omni:
        omni.generate(ask("sd", 0, 1, control_image=[noise_picture(0)] * 2))
    assert len(spy.modules) == 4
    assert observer.weights == {component: {(nn.Parameter, "cpu", torch.bfloat16)} for component in spy.modules}
    assert "omni-request" in observer.threads


def test_a_png_names_the_settings_and_transforms_but_no_adapters_path(tiny, tmp_path):
    adapters = {"ink": save_lora(stock(tiny["sd"]), tmp_path / "private.safetensors", 0)}
    with Omni(tiny["sd"], platform="cpu", transforms=[ReplaceLinears()], lora_modules=adapters, tuned=False) as omni:
        [result] = omni.generate(ask("sd", 1, 1, lora="ink"))
    result.images[0].save(tmp_path / "cat.png")
    with Image.open(tmp_path / "cat.png") as saved:
        text = saved.text["omni"]
    metadata = json.loads(text)
    assert "private" not in text
    assert metadata.pop("transforms") == ["weights in eighths"]
    assert metadata.pop("settings") == result.settings | {"tuned": False, "lora_modules": ["ink"]}
    assert metadata.pop("request")["lora"] == {"name": "ink", "scale": 1}
    assert metadata == {"format": 1, "model": tiny["sd"].name, "platform": "cpu", "dtype": "float32"}
