"""Any text architecture gives the stock library's result, or is refused at load."""

import pytest

from sweeps import must_match, text_table
from sweeps.text_checks import MATCHES, NOT_BUILT, check_causal_model, check_encoder, check_encoder_decoder
from sweeps.text_models import CAUSAL_TYPES, ENCODER_TYPES

# Each has a trait that a runner is likely to get wrong.
CAUSAL_SAMPLE = {
    "bart": "plain",  # a forced last token
    "hrm_text": "packed",  # layers that run several times in a pass, each time with another part of the cache
    "llama4_text": "packed",  # queries that are scaled by their position
    "moshi": "plain",  # a window in its cache, and none in its masks
    "mpt": "plain",  # another name for the context length
    "phi3": "packed",  # rotary frequencies that switch with the length
    "qwen3_next": "packed",  # recurrent layers
    "recurrent_gemma": "plain",  # state in its layers, which all sequences would share
    "roberta": "packed",  # other positions in `generate` than in a bare pass
    "xlm": "plain",  # inputs of its own
    "zamba2": "plain",  # other arithmetic for a prompt than for a reply
}
ENCODER_SAMPLE = {
    "convbert": "plain",  # padding changes its vectors
    "mpnet": "plain",  # fewer positions than its config says
    "xlm-roberta": "packed",  # positions that skip the padding token
}


@pytest.mark.parametrize(("model_type", "path"), CAUSAL_SAMPLE.items())
def test_a_sample_of_language_models(model_type, path, tmp_path):
    assert check_causal_model(model_type, tmp_path) == (MATCHES, path)


@pytest.mark.parametrize(("model_type", "path"), ENCODER_SAMPLE.items())
def test_a_sample_of_encoders(model_type, path, tmp_path):
    assert check_encoder(model_type, tmp_path) == (MATCHES, path)


@pytest.mark.parametrize(("model_type", "path"), [("m2m_100", "paged"), ("umt5", "paged"), ("t5gemma", "plain")])
def test_a_sample_of_encoder_decoders(model_type, path, tmp_path):
    assert check_encoder_decoder(model_type, tmp_path) == (MATCHES, path)


def test_each_type_that_must_match_is_in_the_sweep():
    assert set(must_match.LANGUAGE_MODELS) <= set(CAUSAL_TYPES)
    assert set(must_match.ENCODERS) <= set(ENCODER_TYPES)


@pytest.mark.slow
@pytest.mark.xdist_group("text_sweep")  # one process, which keeps the verdicts for the table
class TestEveryType:
    """A check raises if a result is wrong, or if a request fails after it was queued."""

    @pytest.mark.parametrize("model_type", CAUSAL_TYPES)
    def test_language_model(self, model_type):
        self.judge(text_table.verdict_of(check_causal_model, model_type), must_match.LANGUAGE_MODELS.get(model_type))

    @pytest.mark.parametrize("model_type", ENCODER_TYPES)
    def test_encoder(self, model_type):
        self.judge(text_table.verdict_of(check_encoder, model_type), must_match.ENCODERS.get(model_type))

    @pytest.mark.timeout(1800)
    def test_on_two_ranks(self):
        split = {name for name, verdict in text_table.split_verdicts().items() if verdict.status == MATCHES}
        assert len(split) >= 100
        assert split >= {"llama", "qwen3", "qwen3_moe", "qwen3_5_text", "gemma3_text", "gpt_oss", "deepseek_v3"}

    @pytest.mark.timeout(1800)
    def test_the_table_is_current(self):
        assert text_table.TABLE.read_text() == text_table.page()

    def judge(self, verdict, required_path):
        if required_path:
            assert verdict == (MATCHES, required_path)
        elif verdict.status == NOT_BUILT:
            pytest.skip(f"the stock library cannot run it tiny: {verdict.detail[:200]}")
