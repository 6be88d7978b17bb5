"""Stock diffusers as the oracle, and a probe that lets tests into the runner's modules."""

import numpy as np
import torch
from diffusers import DiffusionPipeline

from omni_core import ImageRequest, Probe

CIFAR = "google/ddpm-cifar10-32"
BASE = {"ddpm": {}, "sd": {"prompt": "a cat"}, "flux": {"prompt": "a cat", "width": 16, "height": 16}}


def ask(name, seed, steps=3, **fields):
    return ImageRequest(**{**BASE[name], "seed": seed, "num_inference_steps": steps, **fields})


def stock(model, **options):
    pipeline = DiffusionPipeline.from_pretrained(model, **options)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def stock_picture(pipeline, request, offset=0):
    arguments = request.model_dump(exclude_defaults=True, exclude={"seed", "n", "request_id", "generator_device"})
    # The global generator, so that draws which forget to name one come from the same stream.
    return pipeline(**arguments, generator=torch.manual_seed(request.seed + offset)).images[0]


def grey_levels(first, second):
    assert first.size == second.size
    return np.abs(np.asarray(first).astype(int) - np.asarray(second)).max()


def assert_like_stock(pipeline, requests, results):
    for request, result in zip(requests, results, strict=True):
        assert result.finish_reason == "stop", result.error
        assert len(result.images) == request.n
        for offset, image in enumerate(result.images):
            assert grey_levels(image, stock_picture(pipeline, request, offset)) <= 1


class Spy(Probe):
    """Notes the rows of each forward pass of the denoiser. `edit` gets the denoiser before any request does."""

    def __init__(self, edit=None):
        self.rows, self.edit = [], edit

    def attach(self, modules):
        self.modules = modules
        self.denoiser = modules.get("unet") or modules["transformer"]
        self.denoiser.register_forward_hook(lambda module, args, output: self.rows.append(len(output[0])))
        if self.edit:
            self.edit(self.denoiser)
