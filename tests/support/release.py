"""Describes what users can rely on: public names, settings, flags, routes, and the results of a few seeds.

It uses only what is public, so it also runs against a released checkout. That is how a release's fixture is made:
put that checkout's source roots first on PYTHONPATH, then tests/, and run `python -m support.release FILE`.
"""

import importlib
import inspect
import json
import re
import shutil
import sys
import tempfile
import zlib
from importlib.metadata import entry_points
from pathlib import Path

import numpy as np
from pydantic import BaseModel
from safetensors.numpy import load_file, save_file

import omni_core
from support.helpers import omni
from support.pictures import CIFAR, noise_picture
from support.serving import Server
from support.texts import SMOL

PACKAGES = ("omni_core", "omni_core.testing", "omni_parity")
COMMANDS = ("platforms", "conformance", "generate", "chat", "embed", "serve")
PARITY_COMMANDS = ("parity run", "parity record", "parity check")

PICTURE = {"prompt": "a cat", "seed": 7, "num_inference_steps": 3, "width": 16, "height": 16}
REPLY = {"prompt": "Once upon a time", "seed": 7, "max_tokens": 12, "ignore_eos": True}
SEEDED_REQUESTS = {
    "sd": [
        {**PICTURE, "n": 2},
        {**PICTURE, "sampler": "dpmpp_2m", "negative_prompt": "dog"},
        {**PICTURE, "generator_device": "cuda-a100"},
        {**PICTURE, "image": noise_picture(1), "strength": 0.7},
    ],
    "flux": [PICTURE],
    "wan": [{**PICTURE, "num_frames": 5}],
    "llama": [
        {**REPLY, "n": 2},
        {**REPLY, "temperature": 0},
        {**REPLY, "temperature": 1.5, "top_p": 0.8, "top_k": 40, "min_p": 0.01},
        {**REPLY, "repetition_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1, "logit_bias": {40: 4}},
    ],
    "bert": [{"input": "a cat"}],
    CIFAR: [{"seed": 0, "num_inference_steps": 4}],
    SMOL: [{"messages": [{"role": "user", "content": "Tell me a story."}], "seed": 7, "max_tokens": 12}],
}


def exported_callables():
    """Each exported name and each public member of an exported class. The value is None if it cannot be called."""
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value = getattr(package, name)
            found[f"{package.__name__}.{name}"] = value if callable(value) else None
            if inspect.isclass(value):
                for member in _own_members(value):
                    attribute = inspect.getattr_static(value, member, None)
                    is_method = inspect.isfunction(attribute)
                    found[f"{package.__name__}.{name}.{member}"] = attribute if is_method else None
    return found


def _own_members(kind):
    names = set()
    for base in kind.__mro__:
        if base.__module__.startswith("omni_"):
            names |= vars(base).keys() | vars(base).get("__annotations__", {}).keys()
    return sorted(name for name in names if not name.startswith("_"))


def signature_of(value):
    """The parameters that can be given by position, in order; all that have a name; and what must be supplied."""
    try:
        parameters = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        parameters = []
    named = [one for one in parameters if one.kind not in (one.VAR_POSITIONAL, one.VAR_KEYWORD)]
    named = [one for one in named if not one.name.startswith("_")]
    required = [one.name for one in named if one.default is one.empty]
    return {
        "positional": [one.name for one in named if one.kind is not one.KEYWORD_ONLY],
        "named": [one.name for one in named],
        "required": required + sorted(getattr(value, "__abstractmethods__", ())),
    }


def names():
    return {name: signature_of(value) for name, value in exported_callables().items()}


def defaults():
    """Of every setting, and of every field of a request."""
    sections = [omni_core.Settings]
    for point in entry_points(group="omni_core"):
        if point.dist.name == "omni-core":
            sections += getattr(point.load(), "omni_settings", list)()
    found = {}
    for section in sections:
        found |= {f"setting {name}": repr(field.default) for name, field in section.model_fields.items()}
    for kind in exported_callables().values():
        if inspect.isclass(kind) and issubclass(kind, BaseModel) and issubclass(kind, omni_core.Request):
            found |= {f"{kind.__name__}.{name}": repr(field.default) for name, field in kind.model_fields.items()}
    return found


def flags():
    found = {}
    for command in COMMANDS + PARITY_COMMANDS:
        options = omni(*command.split(), "--help", check=True).stdout.partition("Options:")[2]
        if "--help-all" in options:
            options = omni(*command.split(), "--help-all", check=True).stdout.partition("Options:")[2]
        heads = re.findall(r"^  (-.*?)(?:  |$)", options, re.MULTILINE)
        found[command] = sorted(set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(heads))))
    return found


def routes(model):
    """Each route, with the fields of its body and its query."""
    with Server({"model": model}, "--distributed-executor-backend", "inline") as server:
        description = server.http.get("/openapi.json").json()
    found = {}
    for path, methods in description["paths"].items():
        for method, route in methods.items():
            fields = {parameter["name"] for parameter in route.get("parameters", ())}
            for body in route.get("requestBody", {}).get("content", {}).values():
                schema = body["schema"]
                if "$ref" in schema:
                    schema = description["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
                fields |= schema["properties"].keys()
            found[f"{method.upper()} {path}"] = sorted(fields)
    return found


def with_fixed_weights(model, folder):
    """A copy of a tiny model, whose weights do not depend on how a library's version initialises them."""
    shutil.copytree(model, folder)
    for path in folder.rglob("*.safetensors"):
        weights = load_file(path)
        for name, weight in weights.items():
            values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(weight.shape)
            is_scale = weight.size == max(weight.shape, default=1) and name.endswith(("weight", "gamma"))
            fan_in = weight[0].size if weight.ndim > 1 else 100
            weights[name] = (1 + values / 10 if is_scale else values / fan_in**0.5).astype(weight.dtype)
        save_file(weights, path, {"format": "pt"})
    return folder


def seeded_results(name, model):
    """For each output: its tokens, some of its pixels, or the start of its vector."""
    with omni_core.Omni(model, platform="cpu") as engine:
        outputs = [output for result in engine.generate(SEEDED_REQUESTS[name]) for output in result.outputs]
    summaries = []
    for output in outputs:
        if output.image or output.frames:
            pixels = np.asarray(output.image or output.frames).ravel()
            summaries.append(pixels[np.linspace(0, len(pixels) - 1, 40).astype(int)].tolist())
        elif output.embedding is not None:
            summaries.append(output.embedding[:16].astype(float).round(6).tolist())
        else:
            summaries.append(output.token_ids)
    return summaries


def _write_fixture(path):
    tiny_models = {}
    for point in entry_points(group="omni_core"):
        tiny_models |= {model.name: model for model in getattr(point.load(), "omni_tiny_models", list)()}
    sources = {"sd": "stable_diffusion", "flux": "flux", "wan": "wan", "llama": "chat", "bert": "embedding"}
    with tempfile.TemporaryDirectory() as scratch:
        models = {CIFAR: CIFAR, SMOL: SMOL}
        for name, source in sources.items():
            tiny_models[source].save(Path(scratch, name))
            models[name] = with_fixed_weights(Path(scratch, name), Path(scratch, f"fixed-{name}"))
        release = {"names": names(), "defaults": defaults(), "flags": flags(), "routes": routes(models["bert"])}
        release["results"] = {name: seeded_results(name, models[name]) for name in SEEDED_REQUESTS}
    parts = []
    for title, table in release.items():
        rows = ",\n".join(f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in table.items())
        parts.append(f'"{title}": {{\n{rows}\n}}')
    Path(path).write_text("{" + ",\n".join(parts) + "}\n")


if __name__ == "__main__":
    _write_fixture(sys.argv[1])
