"""A transformed model gives what the stock library gives after the same change is made by hand."""

import copy

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import SentenceTransformer
from torch import nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from omni_core import Engine, ModelTransform, Omni, SetupError
from support.helpers import drain, stepped_down
from support.texts import Stock, Tally
from support.toy import ToyPlugin

PROMPTS = ["Hi", "Count to ten, slowly."]
GREEDY = {"temperature": 0, "max_tokens": 8}
PLAIN = stepped_down("packed batches")


class Change(ModelTransform):
    """Calls `edit` on the model, and notes what it was given."""

    name = "change"

    def __init__(self, edit=None, **options):
        self.edit = edit
        self.options = options
        self.seen = []

    def load_options(self, component):
        return self.options if component == "model" else {}

    def apply(self, component, module):
        weights = list(module.parameters())
        is_on_host = all(weight.device.type == "cpu" for weight in weights)
        is_untuned = all(type(weight) is nn.Parameter for weight in weights)
        self.seen.append((component, is_on_host, is_untuned))
        return self.edit(module) if self.edit else None


def round_weights(model):
    """Changes weights in place, as a quantiser might."""
    for module in model.modules():
        if isinstance(module, nn.Linear):
            module.weight.data = (module.weight.data * 4).round() / 4


def rounded_copy(model):
    """Returns another model. It has new dropout layers, which are in training mode."""
    model = copy.deepcopy(model)
    round_weights(model)
    for module in list(model.modules()):
        if hasattr(module, "act_fn"):
            module.act_fn = nn.Sequential(module.act_fn, nn.Dropout(0.5))
    return model


def halve_layer_outputs(model):
    for layer in model.model.layers:
        layer.register_forward_hook(lambda module, args, output: output / 2)


def scale_by_the_largest_activation(model):
    """Makes each token depend on all others in its pass, as quantising activations by the tensor does."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)][3]
    linear.register_forward_hook(lambda module, args, output: output / output.abs().max())


def stock_replies(folder, edit=None, **options):
    stock = Stock(folder, **options)
    if edit:
        stock.model = (edit(stock.model) or stock.model).eval()
    return [stock.tokens(text, GREEDY["max_tokens"]) for text in PROMPTS]


def replies(engine):
    request_ids = engine.add(PROMPTS, **GREEDY)
    results = drain(engine)
    return [results[request_id].token_ids for request_id in request_ids]


def two_stages(folder, transform):
    settings = {"distributed_executor_backend": "staged", "pipeline_parallel_size": 2, "platform": "cpu"}
    return Engine(folder, plugins=[ToyPlugin(2)], transforms=[transform], **settings)


@pytest.fixture(scope="module")
def unchanged(llama):
    return stock_replies(llama)


@pytest.mark.parametrize("edit", [round_weights, rounded_copy])
def test_chat_is_transformed_on_the_host_and_stays_packed(edit, llama, unchanged, platform, caplog):
    expected = stock_replies(llama, edit)
    assert expected != unchanged
    change = Change(edit)
    with Engine(llama, platform=platform, transforms=[change]) as engine:
        assert replies(engine) == expected
    assert change.seen == [("model", True, True)]
    assert PLAIN not in caplog.text


@pytest.mark.parametrize("edit", [rounded_copy, halve_layer_outputs])
def test_each_stage_is_transformed_and_gets_the_load_options(edit, llama):
    expected = stock_replies(llama, edit, rms_norm_eps=0.5)
    assert expected != stock_replies(llama, edit)
    assert expected != stock_replies(llama, rms_norm_eps=0.5)
    with two_stages(llama, Change(edit, rms_norm_eps=0.5)) as engine:
        assert replies(engine) == expected


def test_the_cache_is_sized_for_the_transformed_model(llama):
    def keep_one_layer(model):
        del model.model.layers[1:]
        model.config.num_hidden_layers = 1

    layer_bytes = 2 * 2 * 16 * 4  # of a token: keys and values, heads, head size, float32
    with Engine(
        llama, platform="cpu", transforms=[Change(keep_one_layer)], kv_cache_memory_bytes=90 * layer_bytes
    ) as engine:
        assert engine.limits.cache_tokens == 90
        assert replies(engine) == stock_replies(llama, keep_one_layer)
    with pytest.raises(SetupError, match=r"cannot be split.*a transform has changed the number of its layers"):
        two_stages(llama, Change(keep_one_layer))


def test_a_transform_that_mixes_tokens_moves_chat_to_the_plain_path(llama, caplog):
    with Engine(llama, platform="cpu", transforms=[Change(scale_by_the_largest_activation)]) as engine:
        assert replies(engine) == stock_replies(llama, scale_by_the_largest_activation)
    assert PLAIN in caplog.text
    with pytest.raises(SetupError, match=r"cannot be split.*many requests in one pass.*data_parallel_size"):
        two_stages(llama, Change(scale_by_the_largest_activation))


def test_the_attention_that_a_transform_chooses_is_kept(llama, unchanged, monkeypatch):
    def forgetful_attention(module, query, key, value, *args, **kwargs):
        if key.shape[2] > 12:  # longer than any start-up trial
            value = value / 4
        return sdpa_attention_forward(module, query, key, value, *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "forgetful", forgetful_attention)
    monkeypatch.setitem(transformers.AttentionMaskInterface._global_mapping, "forgetful", sdpa_mask)
    expected = stock_replies(llama, attn_implementation="forgetful")
    assert expected != unchanged
    with Engine(llama, platform="cpu", transforms=[Change(attn_implementation="forgetful")]) as engine:
        assert replies(engine) == expected


@pytest.mark.parametrize(("edit", "num_passes"), [(round_weights, 1), (scale_by_the_largest_activation, 2)])
def test_embeddings_are_transformed(edit, num_passes, bert, platform):
    stock = SentenceTransformer(str(bert), device="cpu", config_kwargs={"layer_norm_eps": 0.5})
    edit(stock[0].auto_model)
    change = Change(edit, layer_norm_eps=0.5)
    tally = Tally()
    with Omni(bert, platform=platform, transforms=[change], probes=[tally]) as omni:
        results = omni.embed(PROMPTS)
    for text, result in zip(PROMPTS, results, strict=True):
        np.testing.assert_allclose(result.embedding, stock.encode(text), atol=1e-4)
    assert change.seen == [("model", True, True)]
    assert len(tally.shapes) == num_passes


@pytest.mark.parametrize("model", ["llama", "bert"])
@pytest.mark.parametrize("keyword", ["dtype", "revision", "trust_remote_code"])
def test_a_load_option_that_the_runner_sets_is_refused(model, keyword, request):
    with pytest.raises(SetupError, match=f"load_options sets {keyword}, which the runner itself gives"):
        Omni(request.getfixturevalue(model), platform="cpu", transforms=[Change(**{keyword: None})])


def test_a_replacement_that_is_no_model_is_refused(llama):
    with pytest.raises(SetupError, match="a transform returned a Sequential"):
        Omni(llama, platform="cpu", transforms=[Change(torch.nn.Sequential)])
