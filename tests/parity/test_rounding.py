"""Large rounding is traced to modules, and `float32_modules` keeps them in float32."""

import json
import shlex
from copy import deepcopy

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from omni_core import ModelTransform, Omni, SetupError
from omni_parity.capture.stored.recording import save
from omni_parity.processes import check_file
from omni_parity.report.html import as_html
from omni_parity.report.text import as_text
from parity.comparing import BUDGET, record
from support.helpers import omni_in_process
from support.pictures import grey_levels

pytestmark = pytest.mark.xdist_group("parity/rounding")
PICTURE = {"prompt": "a cat", "seed": 0, "num_inference_steps": 2, "width": 32, "height": 32}
REPLY = {"prompt": "A river runs", "temperature": 0, "max_tokens": 6, "ignore_eos": True}


class Amplifier(ModelTransform):
    """Adds a large number to a module's output and takes it away again, which costs float32 next to nothing."""

    name = "amplifier"
    lossy = False

    def __init__(self, path):
        self.component, _, self.path = path.partition(".")

    def apply(self, component, module):
        def shift(part, args, output):
            offset = 1000 * output.abs().mean()
            return output + offset - offset

        if component == self.component:
            module.get_submodule(self.path).register_forward_hook(shift)


def explained(model, request, folder, budget, **settings):
    save(record(model, request, **settings), folder / "recording", BUDGET)
    settings = {"platform": "cpu", "dtype": "bfloat16", **settings}
    return check_file(folder / "recording", None, settings, folder, budget)


@pytest.mark.parametrize(
    ("model", "module", "budget"),
    [("llama", "model.model.layers.1.mlp", {"kl": 1e-9}), ("flux", "transformer.x_embedder", {})],
)
def test_a_module_that_amplifies_rounding_is_named_and_proved(model, module, budget, llama, tiny, tmp_path):
    folder, request = (llama, REPLY) if model == "llama" else (tiny[model], PICTURE)
    report = explained(folder, request, tmp_path, budget, transforms=[Amplifier(module)])
    source = report.rounding
    assert (source.modules, source.is_spread_evenly) == ([module], False), as_text(report)
    assert source.error_after < source.error_before / 2
    assert report.verdict == ("differs" if budget else "rounding")
    for shown in (as_text(report), as_html(report)):
        assert f"--float32-modules {module}" in shown
        assert f"{source.seconds_after:.3g} s" in shown
        assert "harmless" not in shown


def test_the_printed_setting_brings_a_checkpoint_within_its_budget(bert, tmp_path):
    """A large bias before a layer norm changes nothing in float32. Both layers must be kept so, with their weights."""
    model = tmp_path / "model"
    model.mkdir()
    for path in bert.iterdir():
        (model / path.name).symlink_to(path)
    weights = load_file(bert / "model.safetensors")
    weights["encoder.layer.0.output.dense.bias"] += 100
    (model / "model.safetensors").unlink()
    save_file(weights, model / "model.safetensors", {"format": "pt"})
    save(record(model, {"input": "A river runs under the bridge"}), tmp_path / "recording", BUDGET)

    command = ["parity", "check", tmp_path / "recording", "--on", "cpu/bfloat16", "--budget", "cosine=0.9995"]
    done = omni_in_process(*command, "--json", tmp_path / "a.json")
    assert done.returncode == 1
    assert json.loads((tmp_path / "a.json").read_text())["rounding"]["modules"] == ["model.encoder.layer.0.output"]
    advice = shlex.split(done.stdout.partition("to keep it so, use: ")[2].splitlines()[0])
    assert omni_in_process(*command, *advice).returncode == 0


def test_rounding_that_has_no_source_is_said_to_be_spread(llama, tmp_path):
    report = explained(llama, REPLY, tmp_path, {"kl": 1e-12})
    assert report.rounding.is_spread_evenly, as_text(report)
    assert "the error is spread evenly" in as_text(report)
    assert "--float32-modules" not in as_text(report)
    assert explained(llama, REPLY, tmp_path, {"kl": 1}).rounding is None


@pytest.mark.parametrize("modules", ["layers.1", "embed_tokens,layers.*.self_attn", "lm_head", "model"])
def test_a_language_model_keeps_the_packed_path_with_modules_in_float32(modules, llama, load):
    exact = transformers.AutoModelForCausalLM.from_pretrained(llama, dtype=torch.float32)
    ids = [5, 9, 17, 4, 33]
    omni = load(llama, dtype="bfloat16", float32_modules=modules, max_num_seqs=2)
    [result] = omni.chat({"prompt": ids}, temperature=0, max_tokens=3, logprobs=True, ignore_eos=True)
    logprobs = exact(torch.tensor([ids + result.token_ids])).logits[0, len(ids) - 1 : -1].log_softmax(-1)
    expected = [row[token].item() for row, token in zip(logprobs, result.token_ids, strict=True)]
    assert [each.logprob for each in result.logprobs] == pytest.approx(expected, abs=0.1)
    assert result.settings["float32_modules"] == modules
    assert result.fast_paths["prefix caching"] == "on"


def test_whole_components_in_float32_bring_a_picture_closer(tiny):
    def picture(**settings):
        with Omni(tiny["sd"], platform="cpu", **settings) as omni:
            return omni.generate(deepcopy(PICTURE))[0].images[0]

    exact = np.asarray(picture(), float)
    rounded, kept = picture(dtype="bfloat16"), picture(dtype="bfloat16", float32_modules="text_encoder,unet,vae")
    assert np.abs(exact - kept).mean() < np.abs(exact - rounded).mean() * 0.8
    assert grey_levels(picture(float32_modules="vae"), picture()) == 0


def test_fluxs_own_scaling_of_its_guidance_is_named(tiny, tmp_path):
    """In bfloat16, the transformer makes 3,504 of 1,000 times 3.5, and then takes the sine of that."""
    source = explained(tiny["flux"], PICTURE, tmp_path, {"psnr": 90}).rounding
    assert source.modules == ["transformer.forward", "transformer.time_text_embed"]
    assert source.error_after < 0.9 * source.error_before


def test_a_name_that_is_no_module_is_refused(bert):
    with pytest.raises(SetupError, match="float32_modules has 'layer.9'"):  # noqa: RUF043
        Omni(bert, platform="cpu", dtype="bfloat16", float32_modules="layer.0,layer.9")
