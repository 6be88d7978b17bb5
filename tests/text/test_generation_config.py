"""Each generation setting of a model that changes `generate`'s tokens is applied, or named in a warning."""

import shutil

import pytest
import torch
import transformers

from omni_core import Omni
from omni_transformers.prompt.generation_config import (
    APPLIED_FIELDS,
    HARMLESS_FIELDS,
    UNAPPLIED_FIELDS,
    installed_fields,
)
from support.texts import Stock, edit_json

PROMPT = [1, 40, 41, 42, 43, 40, 41]
LENGTH = 24


@pytest.fixture
def folder(llama, tmp_path):
    return shutil.copytree(llama, tmp_path / "model")


@pytest.fixture(scope="module")
def usual(llama):
    """The greedy reply of the model with no settings."""
    return generate(llama, max_new_tokens=LENGTH)


def generate(folder, seed=0, prompt=PROMPT, **options):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(seed)
    return model.generate(torch.tensor([prompt]), **options)[0, len(prompt) :].tolist()


def reply(folder, platform="cpu", prompt=PROMPT, **fields):
    with Omni(folder, platform=platform) as omni:
        return omni.chat({"prompt": prompt}, seed=0, **fields)[0]


def test_every_field_of_the_installed_transformers_is_classified():
    classes = [APPLIED_FIELDS, set(UNAPPLIED_FIELDS), HARMLESS_FIELDS]
    assert {name for name in installed_fields() if sum(name in fields for fields in classes) != 1} == set()


def test_a_field_that_transformers_gains_is_named_in_a_warning(folder, monkeypatch):
    original = transformers.GenerationConfig.__init__

    def with_new_field(self, **fields):
        self.top_z = fields.pop("top_z", None)
        original(self, **fields)

    monkeypatch.setattr(transformers.GenerationConfig, "__init__", with_new_field)
    edit_json(folder / "generation_config.json", top_z=0.5, chat_format="of no concern to transformers")
    [warning] = reply(folder, max_tokens=1).warnings
    assert "top_z=0.5" in warning


# For each field, given the usual reply: the settings without it, and a value that changes the tokens.
SAMPLED = {"do_sample": True, "top_k": 0}
CASES = {
    "bad_words_ids": lambda usual: ({}, [usual[2:4], [usual[-1]]]),
    "begin_suppress_tokens": lambda usual: ({}, usual[:2]),
    "do_sample": lambda usual: ({"top_k": 0}, True),
    "encoder_no_repeat_ngram_size": lambda usual: ({"sequence_bias": [[[42], 20.0]]}, 2),
    "encoder_repetition_penalty": lambda usual: ({}, 5.0),
    "eos_token_id": lambda usual: ({}, [2, usual[5]]),
    "epsilon_cutoff": lambda usual: ({**SAMPLED, "top_p": 0.9}, 0.02),
    "eta_cutoff": lambda usual: ({**SAMPLED, "min_p": 0.01}, 0.5),
    "exponential_decay_length_penalty": lambda usual: ({}, [3, 2.0]),
    "forced_eos_token_id": lambda usual: ({}, 2),
    "min_length": lambda usual: ({"eos_token_id": [2, usual[3]]}, len(PROMPT) + 9),
    "min_new_tokens": lambda usual: ({"eos_token_id": [2, usual[3]], "min_length": 3}, 9),
    "min_p": lambda usual: (SAMPLED, 0.3),
    "no_repeat_ngram_size": lambda usual: ({"sequence_bias": [[[41], 20.0]]}, 2),
    "repetition_penalty": lambda usual: ({"sequence_bias": [[[41], 6.0]]}, 3.0),
    "sequence_bias": lambda usual: ({}, [[[usual[1], 77], 20.0], [[usual[4]], -20.0]]),
    "suppress_tokens": lambda usual: ({}, usual[1:3]),
    "temperature": lambda usual: (SAMPLED, 0.3),
    "top_h": lambda usual: ({**SAMPLED, "top_k": 20, "temperature": 0.8}, 0.3),
    "top_k": lambda usual: (SAMPLED, 3),
    "top_p": lambda usual: (SAMPLED, 0.3),
    "typical_p": lambda usual: ({**SAMPLED, "top_p": 0.8}, 0.3),
}
TESTED_APART = {"forced_bos_token_id", "max_length", "max_new_tokens", "remove_invalid_values", "stop_strings"}


@pytest.mark.parametrize("name", sorted(APPLIED_FIELDS - TESTED_APART))
def test_an_applied_field_gives_generates_tokens(name, folder, usual):
    others, value = CASES[name](usual)
    edit_json(folder / "generation_config.json", **{"do_sample": False, **others})
    without = generate(folder, max_new_tokens=LENGTH)
    edit_json(folder / "generation_config.json", **{name: value})
    expected = generate(folder, max_new_tokens=LENGTH)
    assert expected != without
    result = reply(folder, max_tokens=LENGTH)
    assert result.token_ids == expected
    assert result.warnings == []


def test_many_rules_at_once_on_each_platform(folder, usual, platform):
    rules = {name: CASES[name](usual)[1] for name in ("bad_words_ids", "suppress_tokens", "sequence_bias", "typical_p")}
    rules.update(forced_bos_token_id=50, begin_suppress_tokens=list(range(3, 200)), remove_invalid_values=True)
    edit_json(folder / "generation_config.json", **SAMPLED, **rules, repetition_penalty=1.5, no_repeat_ngram_size=2)
    expected = generate(folder, prompt=[1], max_new_tokens=8)
    assert expected[0] == 50
    assert reply(folder, platform, prompt=[1], max_tokens=8).token_ids == expected


@pytest.mark.parametrize("limits", [{"max_new_tokens": 5, "max_length": 9}, {"max_length": len(PROMPT) + 3}])
def test_the_models_length_is_the_default_for_max_tokens(limits, folder, usual):
    edit_json(folder / "generation_config.json", **limits, do_sample=False)
    assert reply(folder).token_ids == generate(folder)
    assert reply(folder, max_tokens=LENGTH).token_ids == usual


def test_a_max_length_that_the_prompt_exceeds_is_named(folder):
    edit_json(folder / "generation_config.json", max_length=100)
    result = reply(folder, prompt=[5] * 250, ignore_eos=True)
    assert len(result.token_ids) == 6
    assert "max_length=100, which the prompt exceeds" in result.warnings[0]


def test_the_models_stop_strings_are_the_default_for_stop(folder, usual):
    tokenizer = Stock(folder).tokenizer
    letter = next(text for text in tokenizer.batch_decode([[token] for token in usual[2:]]) if text.isalnum())
    edit_json(folder / "generation_config.json", stop_strings=letter, do_sample=False)
    expected = generate(folder, max_new_tokens=LENGTH, tokenizer=tokenizer)
    assert len(expected) < LENGTH
    assert reply(folder, max_tokens=LENGTH).token_ids == expected


def test_an_old_model_keeps_its_settings_in_config_json(folder, usual):
    (folder / "generation_config.json").unlink()
    edit_json(folder / "config.json", do_sample=True, top_k=4, suppress_tokens=usual[:2], max_length=20)
    expected = generate(folder, max_new_tokens=LENGTH)
    assert usual[0] not in expected
    assert reply(folder, ignore_eos=True).token_ids[:LENGTH] == expected  # 20 was the library's default


def test_fields_that_are_not_applied_are_named_at_load_and_in_the_result(folder, usual, caplog):
    unapplied = {"num_beams": 4, "guidance_scale": 2.0, "token_healing": True, "cache_implementation": "quantized"}
    unapplied.update(watermarking_config={"bias": 3.0}, max_time=0.001, bad_words_ids=[[9999]])
    edit_json(folder / "generation_config.json", **unapplied, num_beam_groups=1, length_penalty=2.0, do_sample=False)
    result = reply(folder, max_tokens=LENGTH)
    assert result.token_ids == usual
    assert len(result.warnings) == len(unapplied)
    for name in unapplied:
        [warning] = [warning for warning in result.warnings if warning.startswith(name)]
        assert warning in caplog.text
