"""An inline engine neither takes nor repeats the random numbers of the program that it runs in."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.nn import functional as F

from omni_core import Omni
from parity.comparing import check, kinds_and_ops, record
from support.pictures import Spy, ask, assert_like_stock, stock
from support.pipelines import save_lora


class DrawsMeanwhile(Spy):
    """Has another thread draw in the middle of each pass of the text encoder, the denoiser and the VAE."""

    def __init__(self, noisy, thread):
        super().__init__(lambda unet: unet.conv_in.register_forward_hook(lambda module, args, output: noisy(output)))
        self.thread = thread
        self.drawn = []

    def attach(self, modules):
        super().attach(modules)
        for module in (modules["text_encoder"], self.denoiser, modules["vae"].decoder):
            module.register_forward_pre_hook(self.draw)

    def draw(self, *hook_arguments):
        if self.thread:
            self.drawn.append(self.thread.submit(lambda: torch.rand(()).item()).result())


@pytest.mark.parametrize(
    ("platform", "noisy"),
    [("cpu", lambda x: x), ("cpu", lambda x: F.dropout(x + torch.randn_like(x))), ("sim", F.dropout)],
    ids=range(3),
)
def test_another_thread_gets_its_own_numbers_and_changes_no_picture(load, tiny, noisy):
    requests = [ask("sd", 1, 2), ask("sd", 2, 2)]
    with ThreadPoolExecutor(1) as thread:
        omni = load(tiny["sd"], spy := DrawsMeanwhile(noisy, thread))
        torch.manual_seed(7)
        disturbed = omni.generate(requests)
    spy.drawn.append(torch.rand(()).item())
    torch.manual_seed(7)
    assert spy.drawn == [torch.rand(()).item() for _ in spy.drawn]

    spy.thread = None
    for result, quiet in zip(disturbed, omni.generate(requests), strict=True):
        assert (result.images, result.warnings) == (quiet.images, quiet.warnings)


def test_loading_takes_no_numbers(tiny, tmp_path):
    wan = tiny["wan"]  # its constructors draw
    lora = save_lora(stock(wan), tmp_path / "ink.safetensors", 0)
    before = torch.get_rng_state()
    Omni(wan, platform="cpu", lora_modules={"ink": lora}).close()
    assert torch.equal(before, torch.get_rng_state())


def test_a_seed_that_host_noise_cuts_short_is_stock_s_and_says_so(shared, tiny):
    requests = [ask("ddpm", 2**32 + 5, 1), ask("ddpm", 5, 1), ask("ddpm", 2**32 - 1, 1, n=2)]
    large, small, crossing = shared["ddpm"].generate(requests)
    assert_like_stock(tiny["ddpm"], requests[:1], [large])
    assert "the same host noise as seed 5," in large.warnings[0]
    assert not small.warnings
    assert [len(output.warnings) for output in crossing.outputs] == [0, 1]

    large, small = shared["ddpm"].generate(requests[:2], generator_device="portable")
    assert large.images[0].tobytes() != small.images[0].tobytes()
    assert not large.warnings


def test_parity_names_a_dropout_in_the_denoiser(tiny):
    spy = Spy(lambda unet: unet.conv_in.register_forward_hook(lambda module, args, output: F.dropout(output)))
    report = check(record(tiny["ddpm"], {"seed": 0, "num_inference_steps": 2}), probes=[spy])
    assert kinds_and_ops(report) == [("noise", "dropout")]
