"""The study's trials: each plants a fault or a harmless change, and says what a right report names."""

import json
import shutil
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest import mock

import peft
import torch
import transformers
from safetensors.torch import load_file, save_file

import omni_core as oc
from omni_core.sdk import model_file
from omni_diffusers import tiny

aten = torch.ops.aten
REAL = {
    "ddpm": "google/ddpm-cifar10-32",
    "smol": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
}
TINY = {"flux": tiny.flux, "wan": tiny.wan}
_PICTURE = {"prompt": "a cat on a roof", "width": 32, "height": 32, "extra_params": {"max_sequence_length": 24}}
_HYBRID = {"layer_types": ["linear_attention", "full_attention", "linear_attention"], "linear_num_key_heads": 2}
_HYBRID |= {"linear_num_value_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16}
TINY_TEXT = {"llama": ("llama", {}), "hybrid": ("qwen3_5_text", _HYBRID)}
_REPLY = {"prompt": list(range(20, 160, 3)), "seed": 0, "temperature": 0, "max_tokens": 24, "ignore_eos": True}
REQUESTS = {
    "ddpm": {"seed": 0, "num_inference_steps": 5},
    "smol": {"seed": 0, "messages": [{"role": "user", "content": "Name a river."}], "temperature": 0, "max_tokens": 5},
    "minilm": {"input": "The river runs under the old bridge, and the market opens before the winter sun is up."},
    "llama": _REPLY,
    "hybrid": _REPLY,
    "flux": {"seed": 0, "num_inference_steps": 5, **_PICTURE},
    "wan": {"seed": 0, "num_inference_steps": 3, "num_frames": 5, **_PICTURE},
}


@contextmanager
def unchanged(model):
    yield model, {}


@dataclass
class Trial:
    """One comparison. The last six fields describe the cause that the report should name first."""

    name: str
    model: str
    plant: Callable = unchanged  # a context manager, from the model's path to another path and settings
    candidate: str = "sim/float32"
    reference: str = "cpu/float32"
    request: dict = field(default_factory=dict)
    shared: Callable = lambda model: {}  # from the model's path to the settings of both sides
    kind: str | None = None  # None for a harmless change
    op: str | None = None
    where: str | None = None  # a part of the cause's module or evidence
    module: str | None = None  # the cause's module, exactly
    step: int | None = None
    part: str | None = None

    def is_named_by(self, cause):
        """Whether a report's cause is the fault that was planted."""
        if self.where is not None and self.where not in f"{cause.module} {cause.evidence}":
            return False
        if self.module not in (None, cause.module) or self.part not in (None, cause.part):
            return False
        return cause.kind == self.kind and self.op in (None, cause.op) and self.step in (None, cause.step)


def int8(model):
    return {"quantization": "int8"}


def with_adapter(model):
    folder = Path(f"{model}-adapter")
    if not folder.exists():
        torch.manual_seed(0)
        config = peft.LoraConfig(init_lora_weights=False, target_modules=["k_proj", "v_proj"])
        peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(model), config).save_pretrained(folder)
    return {"lora_modules": {"a": str(folder)}}


def settings(**chosen):
    @contextmanager
    def plant(model):
        yield model, chosen

    return plant


def sim_fault(names):
    return settings(sim_faults=names)


def sim_kernel(op, kernel):
    @contextmanager
    def plant(model):
        from omni_sim import backend

        with mock.patch.dict(backend.kernels, {op: kernel}):
            yield model, {}

    return plant


def patched(owner, name, replace):
    """`replace` gets torch's own function, and then the call's arguments."""

    @contextmanager
    def plant(model):
        own = getattr(owner, name)
        with mock.patch.object(owner, name, lambda *args, **kwargs: replace(own, *args, **kwargs)):
            yield model, {}

    return plant


def edited(file, edit):
    """A copy of the model, in which `edit` has changed one file's JSON or tensors."""

    @contextmanager
    def plant(model):
        source = (model_file(model, "config.json") or model_file(model, "model_index.json")).parent
        with TemporaryDirectory() as folder:
            shutil.copytree(source, folder, dirs_exist_ok=True, copy_function=lambda a, b: Path(b).symlink_to(a))
            path = Path(folder, file)
            path.unlink()
            if file.endswith(".json"):
                content = json.loads((source / file).read_bytes())
                edit(content)
                path.write_text(json.dumps(content))
            else:
                content = load_file(source / file)
                edit(content)
                save_file(content, path, {"format": "pt"})
            yield folder, {}

    return plant


def on_modules(edit):
    """`edit` gets the loaded modules, by name."""

    class Edit(oc.Probe):
        def attach(self, modules):
            edit(modules)

    return settings(probes=[Edit()])


def compiled(name, form, backend):
    """One module compiled, in the form "wrapper", "in place" or "forward"."""

    def edit(modules):
        root, _, path = name.partition(".")
        module = modules[root].get_submodule(path)
        if form == "wrapper":
            modules[root].set_submodule(path, torch.compile(module, backend=backend))
        elif form == "in place":
            module.compile(backend=backend)
        else:
            module.forward = torch.compile(module.forward, backend=backend)

    @contextmanager
    def plant(model):
        with on_modules(edit)(model) as (_, chosen):
            yield model, {**chosen, "tuned": False}
        torch.compiler.reset()

    return plant


def other_noise(change):
    """`change` gets the number of the draw, the values, and the source."""

    def normal(own, source, shape):
        source.count = getattr(source, "count", 0) + 1
        return change(source.count, own(source, shape), source)

    return patched(oc.GeneratorNoise, "normal", normal)
