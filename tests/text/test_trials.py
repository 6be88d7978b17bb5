"""The start-up trials, and architectures for which a short trial is not enough."""

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer

from omni_core import Omni, Settings, SetupError
from omni_core.sdk import TrialError
from omni_transformers import trials
from omni_transformers.attention import packed_model
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.tiny import save_encoder, save_language_model
from omni_transformers.trials import require_agreement
from support.helpers import stepped_down
from support.texts import Stock, edit_json

PLAIN = stepped_down("packed batches")
BAMBA = {"attn_layer_indices": [1], "mamba_n_heads": 8, "mamba_d_head": 16, "mamba_d_state": 8, "mamba_chunk_size": 16}


def assert_like_generate(folder, platform="cpu"):
    stock = Stock(folder)
    texts = ["Hi", "Count to ten, slowly."]
    with Omni(folder, platform=platform) as omni:
        results = omni.chat(texts, temperature=0, max_tokens=8)
    assert [result.token_ids for result in results] == [stock.tokens(text, 8) for text in texts]


def test_the_plain_path_passes_positions(tmp_path, platform, caplog, monkeypatch):
    monkeypatch.setattr(trials, "STATE_LAYER_TYPES", set())  # which keeps a hybrid off the packed path
    assert_like_generate(save_language_model("bamba", tmp_path, **BAMBA), platform)
    assert PLAIN in caplog.text


def test_a_model_that_fails_on_the_plain_path_is_refused_with_the_reason(tmp_path, monkeypatch):
    forward = transformers.BloomModel.forward

    def with_one_state_for_all(self, input_ids, **arguments):
        output = forward(self, input_ids, **arguments)
        if input_ids.shape[1] > 1:
            self.summary = output.last_hidden_state[:, :1] * input_ids.shape[1]
        output.last_hidden_state.add_(self.summary)
        return output

    monkeypatch.setattr(transformers.BloomModel, "forward", with_one_state_for_all)
    with pytest.raises(SetupError, match=r"BloomForCausalLM cannot be served: when two sequences take turns.*off by"):
        Omni(save_language_model("bloom", tmp_path), platform="cpu")


def test_a_cache_that_training_switched_off_is_used(tmp_path, monkeypatch):
    folder = save_language_model("bloom", tmp_path, use_cache=False)
    assert_like_generate(folder)
    with Omni(folder, platform="cpu") as omni:
        widths = []
        forward = transformers.BloomModel.forward

        def noting_widths(self, input_ids, **arguments):
            widths.append(input_ids.shape[1])
            return forward(self, input_ids, **arguments)

        monkeypatch.setattr(transformers.BloomModel, "forward", noting_widths)
        omni.chat({"prompt": "abcd"}, max_tokens=3, ignore_eos=True)
    assert widths == [4, 1, 1]


def test_a_window_that_only_the_stock_cache_applies_is_kept(tmp_path, caplog):
    assert_like_generate(save_language_model("llama", tmp_path, sliding_window=16))
    assert "its own cache has a sliding window" in caplog.text


@pytest.mark.parametrize("allow_tf32", [False, True])
@pytest.mark.parametrize("model", ["llama", "bert"])
def test_the_trial_tolerates_tf32_only_where_it_is_allowed(model, allow_tf32, request, monkeypatch, caplog):
    attend = packed_model._attend_in_pass
    monkeypatch.setattr(packed_model, "_attend_in_pass", lambda *call: attend(*call).half().float())  # TF32's bits
    Omni(request.getfixturevalue(model), platform="cpu", allow_tf32=allow_tf32).close()
    assert (PLAIN not in caplog.text) == allow_tf32


@pytest.mark.parametrize(
    ("layers", "error", "passes"), [(2, 0, True), (2, 0.04, False), (12, 0.025, True), (12, 0.12, False)]
)
def test_in_bfloat16_a_trial_allows_what_rounding_does_to_the_model_and_no_more(
    layers, error, passes, tmp_path, monkeypatch, caplog
):
    run = PackedModel.run

    def with_error(self, *arguments, **options):
        output = run(self, *arguments, **options)
        output.logits = output.logits * (1 + error)
        return output

    monkeypatch.setattr(PackedModel, "run", with_error)
    folder = save_language_model("llama", tmp_path, num_hidden_layers=layers, initializer_range=0.1)
    Omni(folder, platform="cpu", dtype="bfloat16").close()
    assert (PLAIN not in caplog.text) == passes


@pytest.mark.parametrize(("dtype", "passes", "fails"), [(torch.bfloat16, 0.01, 0.02), (torch.float16, 0.001, 0.003)])
def test_a_kernel_may_be_off_by_two_epsilons(dtype, passes, fails):
    plain = torch.linspace(-1, 1, 50)
    require_agreement(plain * (1 + passes), plain, dtype, Settings())
    for wrong in (plain * (1 + fails), plain * torch.nan, plain * torch.inf):
        with pytest.raises(TrialError, match="off by"):
            require_agreement(wrong, plain, dtype, Settings())
        with pytest.raises(TrialError, match="off by"):  # a nudge that overflows allows nothing
            require_agreement(wrong, plain, dtype, Settings(), [plain * torch.inf])


def test_big_bird_keeps_its_sparse_attention_after_a_short_text(tmp_path):
    folder = save_encoder("big_bird", tmp_path, block_size=4, num_random_blocks=1, sep_token_id=2)
    long = "the river under the old bridge " * 3
    with Omni(folder, platform="cpu") as omni:
        results = omni.embed(["short", long, long + "and on"])
    for result in results:
        expected = SentenceTransformer(str(folder), device="cpu").encode(result.request.input)
        np.testing.assert_allclose(result.embedding, expected, atol=1e-4)


def test_a_stated_length_beyond_the_models_positions_is_lowered(tmp_path):
    folder = save_encoder("roberta", tmp_path)
    edit_json(folder / "sentence_bert_config.json", max_seq_length=300)
    with Omni(folder, platform="cpu") as omni:
        [result] = omni.embed("a" * 400, truncate_prompt_tokens=-1)
    assert result.outputs[0].prompt_tokens == 255
    with pytest.raises((IndexError, RuntimeError)):
        transformers.AutoModel.from_pretrained(folder)(torch.full((1, 256), 5))
