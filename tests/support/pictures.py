"""Stock diffusers as the oracle, and a probe that lets tests into the runner's modules."""

import io
import json
import pickle
from functools import cache
from pathlib import Path

import diffusers
import numpy as np
import pytest
import torch
from diffusers import DiffusionPipeline
from PIL import Image

from omni_core import ImageRequest, Probe, VideoRequest
from omni_core.sdk import resolve_settings
from omni_diffusers.model.checkpoint import find_checkpoint
from omni_diffusers.model.loading import load_without_weights

CIFAR = "google/ddpm-cifar10-32"
BASE = {"ddpm": {}, "sd": {"prompt": "a cat"}, "flux": {"prompt": "a cat", "width": 16, "height": 16}}
BASE["wan"] = {**BASE["flux"], "num_frames": 5}
JOINING = "joined denoiser calls"  # in `result.fast_paths`
on_both_platforms = pytest.mark.parametrize("platform", ["cpu", "sim"])


def ask(name, seed, steps=3, **fields):
    """A small request for the tiny pipeline of this name, which is a key of `BASE`."""
    request_type = VideoRequest if name == "wan" else ImageRequest
    return request_type(**BASE[name] | {"seed": seed, "num_inference_steps": steps} | fields)


def stock(model, **options):
    """A new stock pipeline, which the test may change."""
    pipeline = DiffusionPipeline.from_pretrained(model, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_class(folder, class_name):
    """A folder's weights in a pipeline class of diffusers, such as the one for inpainting."""
    index = json.loads((folder / "model_index.json").read_text())
    absent = {name: None for name, entry in index.items() if entry == [None, None]}
    pipeline = getattr(diffusers, class_name).from_pretrained(folder, **absent)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def without_weights(model):
    """The pipeline as the preparer has it, with its modules on the meta device."""
    settings = resolve_settings({})
    return load_without_weights(find_checkpoint(str(model), settings).files, settings)


def stock_call(pipeline, seed=0, **arguments):
    """The first picture, or the first video's frames, for arguments under the pipeline's own names."""
    return pipeline(**arguments, output_type="pil", generator=torch.manual_seed(seed))[0][0]


def stock_picture(pipeline, request, offset=0):
    """The picture, or the video's frames, that a stock pipeline makes for output `offset` of a request."""
    ours_only = {"seed", "n", "request_id", "generator_device", "image", "mask", "lora", "sampler", "flow_shift", "fps"}
    arguments = request.model_dump(exclude_defaults=True, exclude=ours_only)
    arguments |= arguments.pop("extra_params", {})
    if request.image:
        arguments["image"] = request.image if len(request.image) > 1 else request.image[0]
    if getattr(request, "mask", None):
        arguments["mask_image"] = request.mask
    # The global generator, so that draws which forget to name one come from the same stream.
    return pipeline(**arguments, output_type="pil", generator=torch.manual_seed(request.seed + offset))[0][0]


def grey_levels(first, second):
    """The largest difference between two pictures, or two lists of frames, in any channel of any pixel."""
    first = np.asarray(first, int)
    second = np.asarray(second, int)
    assert first.shape == second.shape
    return np.abs(first - second).max()


_shared_stock = cache(stock)


@cache
def _shared_stock_picture(folder, pickled_request, offset):
    return stock_picture(_shared_stock(folder), pickle.loads(pickled_request), offset)


def assert_like_stock(reference, requests, results):
    """Check that each output is within one grey level of stock's.

    `reference` is a stock pipeline, or a model's folder that no test changes. For a folder, all tests share the
    pipeline and its pictures.
    """
    for request, result in zip(requests, results, strict=True):
        assert result.finish_reason == "stop", result.error
        assert len(result.outputs) == request.n
        for offset, output in enumerate(result.outputs):
            if isinstance(reference, Path):
                expected = _shared_stock_picture(reference, pickle.dumps(request), offset)
            else:
                expected = stock_picture(reference, request, offset)
            assert grey_levels(output.image or output.frames, expected) <= 1


def noise_picture(seed, size=(16, 16)):
    width, height = size
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def saved(picture, kind="PNG", **options):
    """The bytes of a picture's file."""
    file = io.BytesIO()
    picture.save(file, kind, **options)
    return file.getvalue()


class Spy(Probe):
    """Notes the rows of each forward pass of the denoiser. `edit` gets the denoiser before any request does."""

    def __init__(self, edit=None):
        self.rows = []
        self.edit = edit

    def attach(self, modules):
        self.modules = modules
        self.denoiser = modules.get("unet") or modules["transformer"]
        self.denoiser.register_forward_hook(lambda module, args, output: self.rows.append(len(output[0])))
        if self.edit:
            self.edit(self.denoiser)
