"""Linear layers that read one input become one product, and the model looks as it did."""

import pytest
import torch
from torch.nn import functional as F

from omni_core import Omni
from omni_sim.platform import SimKernels
from omni_transformers.tiny import save_language_model
from support.helpers import stepped_down
from support.texts import Stock, Tally


class Later(Tally):
    """A probe that lets the model be deployed as usual, and then needs every pass, as parity's does."""

    def needs_every_pass(self):
        return hasattr(self, "model")


@pytest.fixture
def products(monkeypatch):
    """The number of outputs of each product that the platform's kernel computes."""
    products = []

    def kernel(x, weight, bias):
        products.append(len(weight))
        return F.linear(x, weight, bias)

    monkeypatch.setattr(SimKernels, "linear_kernel", lambda self: kernel)
    return products


@pytest.mark.parametrize("kind", ["llama", "qwen2", "phi3"])  # the second has biases, and the third is merged already
def test_a_layer_has_four_products_and_stocks_names_and_weights(kind, products, tmp_path, caplog):
    folder = save_language_model(kind, tmp_path, num_hidden_layers=1, tie_word_embeddings=True)
    stock = Stock(folder)
    tally = Later()
    with Omni(folder, platform="sim", probes=[tally]) as omni:
        products.clear()
        [result] = omni.chat("Hi", max_tokens=5, temperature=0)
    assert result.token_ids == stock.tokens("Hi", 5)
    assert products[:5] == [128, 64, 256, 64, 259]
    assert dict(tally.model.named_modules()).keys() == dict(stock.model.named_modules()).keys()
    weights = {name: weight.cpu() for name, weight in tally.model.state_dict().items()}
    torch.testing.assert_close(weights, dict(stock.model.state_dict()), rtol=0, atol=0)
    storages = {weight.untyped_storage().data_ptr(): weight.untyped_storage() for weight in tally.model.parameters()}
    assert sum(map(len, storages.values())) == sum(weight.nbytes for weight in stock.model.parameters())
    assert not caplog.records


def halve_the_input(model):
    model.model.layers[0].self_attn.k_proj.register_forward_pre_hook(lambda module, args: (args[0] / 2,))


def negate_a_weight(model):
    model.model.layers[0].mlp.up_proj.weight.data.neg_()


def replace_a_weight(model):
    layer = model.model.layers[0].mlp.up_proj
    layer.weight = torch.nn.Parameter(-layer.weight)


def replace_a_weights_data(model):
    layer = model.model.layers[0].self_attn.v_proj
    layer.weight.data = -layer.weight.data


@pytest.mark.parametrize(
    ("probe", "edit"),
    [(Later, halve_the_input), (Later, negate_a_weight), (Tally, replace_a_weight), (Tally, replace_a_weights_data)],
)
def test_a_probe_can_still_change_one_of_the_layers(probe, edit, llama):
    stock = Stock(llama)
    unchanged = stock.tokens("Hi", 8)
    edit(stock.model)
    with Omni(llama, platform="sim", probes=[probe(edit)]) as omni:
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == stock.tokens("Hi", 8) != unchanged


def test_a_wrong_kernel_is_found_at_start_up(llama, monkeypatch, caplog):
    monkeypatch.setattr(SimKernels, "linear_kernel", lambda self: lambda x, weight, bias: F.linear(2 * x, weight))
    with Omni(llama, platform="sim", max_num_seqs=1) as omni:
        assert omni.chat("Hi", max_tokens=8, temperature=0)[0].token_ids == Stock(llama).tokens("Hi", 8)
    assert stepped_down("merged linear layers", "its results are off by") in caplog.text
