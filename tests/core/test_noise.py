from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from omni_core import get_platform
from omni_core.sdk import NoiseScope
from omni_core.sdk.random_ops import may_draw

CPU = get_platform("cpu")
DRAWS = {
    "randn": lambda: torch.randn(3, 7),
    "randn by keyword": lambda: torch.randn(size=(40,), device="cpu"),
    "randn into": lambda: torch.randn(20, out=torch.empty(0)),
    "randn_like": lambda: torch.randn_like(torch.empty(5, 5)),
    "normal_": lambda: torch.empty(33).normal_(2, std=3),
    "normal": lambda: torch.normal(torch.ones(20), 2.0),
    "normal by size": lambda: torch.normal(1.0, 2.0, (20,)),
    "rand": lambda: torch.rand(9),
    "rand_like": lambda: torch.rand_like(torch.empty(9)),
    "uniform_": lambda: torch.empty(9).uniform_(-1, 1),
    "randint": lambda: torch.randint(3, 900, (9,)),
    "randint_like": lambda: torch.randint_like(torch.empty(9), 900),
    "randperm": lambda: torch.randperm(9),
    "exponential_": lambda: torch.empty(9).exponential_(),
    "multinomial": lambda: torch.ones(50).multinomial(5),
    "bernoulli": lambda: torch.bernoulli(torch.full((50,), 0.5)),
    "distributions": lambda: torch.distributions.Normal(torch.zeros(20), 1).sample(),
}


def scope(seed=5):
    return NoiseScope(CPU.noise(seed), seed, CPU, 0, on_draw=lambda noise: noise)


@pytest.mark.parametrize("draw", DRAWS.values(), ids=DRAWS)
def test_a_draw_with_no_generator_comes_from_the_source(draw):
    torch.manual_seed(5)
    expected = [draw(), draw()]
    noise = scope()
    with noise.own_global_state(), noise:
        torch.testing.assert_close([draw(), draw()], expected)
    assert noise.warnings() == []


def test_half_precision_is_float32_rounded():
    with (noise := scope()):
        drawn = torch.randn(21, dtype=torch.bfloat16, generator=noise.generator)
    assert torch.equal(drawn, torch.randn(21, generator=torch.Generator().manual_seed(5)).bfloat16())


def test_a_librarys_own_generator_is_left_alone_and_reported():
    with (noise := scope()):
        drawn = torch.randn(4, generator=torch.Generator().manual_seed(9))
    assert torch.equal(drawn, torch.randn(4, generator=torch.Generator().manual_seed(9)))
    assert "library made" in noise.warnings()[0]


def test_unseen_draws_follow_the_seed_and_leave_the_users_state_alone():
    def dropped(noise):
        with noise.own_global_state(), noise:
            return F.dropout(torch.ones(64)).tolist()

    before, first, twin, other = torch.get_rng_state(), scope(1), scope(1), scope(2)
    alone = [dropped(first), dropped(first)]
    among_others = [dropped(twin), dropped(other), dropped(twin)]
    assert alone == among_others[::2]
    assert alone[0] not in (alone[1], among_others[1])
    assert torch.equal(before, torch.get_rng_state())
    assert "global generator" in first.warnings()[0]


HIDDEN_DRAWS = {
    "dropout": lambda x: F.dropout(x, 0.5),
    "dropout by position": lambda x: torch.dropout(x, 0.5, True),
    "a layer in training": torch.nn.Dropout1d(),
    "alpha dropout": lambda x: F.alpha_dropout(x, 0.5, training=True),
    "an op that takes no generator": lambda x: torch.ops.aten.native_dropout.default(x, 0.5, True)[0],
    "rrelu": lambda x: F.rrelu(-x, training=True),
    "gumbel": F.gumbel_softmax,
    "attention": lambda x: F.scaled_dot_product_attention(x, x, x, dropout_p=0.5),
    "pooling": lambda x: F.fractional_max_pool2d(x.cumsum(1), 2, output_size=3),
    "dirichlet": lambda x: torch.distributions.Dirichlet(x).sample(),
    "init": lambda x: torch.nn.init.kaiming_uniform_(x.clone()),
}


@pytest.mark.parametrize("draw", HIDDEN_DRAWS.values(), ids=HIDDEN_DRAWS)
def test_a_draw_inside_an_op_comes_from_a_private_generator(draw):
    ones = torch.ones(4, 8, 8)
    torch.manual_seed(5 ^ 0x5EED5EED)
    expected = [draw(ones), draw(ones)]
    before = torch.get_rng_state()
    with (noise := scope()):
        torch.testing.assert_close([draw(ones), draw(ones)], expected)
    assert torch.equal(before, torch.get_rng_state())
    assert noise.warnings()


def test_dropout_that_is_off_is_no_draw():
    assert not may_draw(F.dropout, [None], {"p": 0.5, "training": False})
    assert not may_draw(F.dropout, [None], {"p": 0.0, "training": True})
    assert not may_draw(torch.dropout, [None, 0.5, False], {})
    assert not may_draw(F.scaled_dot_product_attention, [None] * 3, {"is_causal": True})


def test_a_library_seeds_only_its_own_request_while_other_threads_seed_as_usual():
    noise = scope()
    with noise.own_global_state(), noise, ThreadPoolExecutor(1) as other_thread, torch.random.fork_rng(devices=[]):
        other_thread.submit(lambda: torch.manual_seed(3)).result()
        torch.manual_seed(4)
    assert torch.initial_seed() == 3
