"""The requests whose digests are stored in `fixtures/digests.json`.

`python -m support.exact_cases FOLDER SETTINGS NAME...` compares their digests with those, on another processor.
"""

import json
import platform
import sys
from functools import partial
from pathlib import Path

from omni_bitexact.digest import values_hash
from omni_core import Omni
from omni_core.testing import fix_weights
from omni_diffusers.tiny import save_tiny
from omni_transformers.tiny import save_encoder, save_language_model
from support.pictures import CIFAR, noise_picture
from support.pipelines import BUILDERS
from support.texts import MINILM, SMOL

DIGESTS = Path(__file__).parents[1] / "fixtures/digests.json"
_PICTURE = {"prompt": "a cat", "width": 16, "height": 16, "seed": 1, "num_inference_steps": 2}
_REPLIES = [
    {"messages": [{"role": "user", "content": "Why is the sky blue?"}], "temperature": 0, "max_tokens": 4},
    {"prompt": "The sea", "seed": 1, "temperature": 0.9, "top_p": 0.95, "logprobs": 3, "max_tokens": 4},
]
_TEXTS = [{"input": "A cat sat."}, {"input": "The river runs cold under the old bridge."}]

REAL_MODELS = {"cifar": CIFAR, "smol": SMOL, "minilm": MINILM}
REQUESTS = {
    "llama": [*_REPLIES, {"prompt": "Hi", "seed": 2, "generator_device": "portable", "logprobs": 1, "max_tokens": 4}],
    "bert": _TEXTS,
    "sd": [_PICTURE, _PICTURE | {"image": noise_picture(0), "strength": 1, "sampler": "dpmpp_2m"}],
    "flux": [_PICTURE],
    "qwen": [_PICTURE],
    "wan": [_PICTURE | {"num_frames": 5, "num_inference_steps": 3}],
    "cifar": [{"seed": 0, "num_inference_steps": 2}],
    "smol": _REPLIES,
    "minilm": _TEXTS,
}
TINY_MODELS = [name for name in REQUESTS if name not in REAL_MODELS]


def model_of(name, parent):
    """A real model's name, or the folder of a tiny one, which is saved under `parent` at its first use."""
    folder = Path(parent, name)
    if name in REAL_MODELS or folder.exists():
        return REAL_MODELS.get(name, folder)
    text_models = {"llama": partial(save_language_model, "llama"), "bert": partial(save_encoder, "bert")}
    save = text_models.get(name) or partial(save_tiny, BUILDERS[name])
    return fix_weights(save(folder))


def digests_of(name, parent, **settings):
    """Without `bit_exact` there are no digests, so this gives the hashes that they would end in."""
    with Omni(model_of(name, parent), **{"platform": "cpu", "bit_exact": True, **settings}) as omni:
        return [result.digest or values_hash(result.outputs[0]) for result in omni.generate(REQUESTS[name])]


def stored(name):
    return json.loads(DIGESTS.read_text())[name]


def main():
    folder, settings, *names = sys.argv[1:]
    are_reproduced = []
    for name in names or TINY_MODELS:
        digests = digests_of(name, folder, **json.loads(settings))
        are_reproduced.append(digests == stored(name))
        print(f"{name} on {platform.machine()}: {'reproduced' if are_reproduced[-1] else digests}", flush=True)
    sys.exit(0 if all(are_reproduced) else 1)


if __name__ == "__main__":
    main()
