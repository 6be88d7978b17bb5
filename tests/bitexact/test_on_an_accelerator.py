"""With a platform's kernels, the bit-exact mode keeps its digests in few launches, and its passes are graphs."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from omni_core import Omni, Probe
from omni_core.sdk import DISPATCH_MODES
from support.exact_cases import REQUESTS, TINY_MODELS, model_of, stored

GRAPHS = {"llama": "decoding graphs", "bert": "encoder graphs"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("fixed_weights")


@pytest.mark.parametrize("name", TINY_MODELS)
def test_the_stored_digests_under_graphs(name, folder):
    with Omni(model_of(name, folder), platform="sim", bit_exact=True, max_num_seqs=4) as omni:
        for _ in range(2):
            torch.sim.reset_counters()
            results = omni.generate(REQUESTS[name])
            assert [result.digest for result in results] == stored(name)
    assert results[0].fast_paths[GRAPHS.get(name, "denoiser graphs")] == "on"
    assert all(state == "on" for path, state in results[0].fast_paths.items() if "exact" in path)
    assert torch.sim.counters().graph_launches


def test_a_decoding_step_is_one_launch(folder):
    counts = []
    with Omni(model_of("llama", folder), platform="sim", bit_exact=True, max_num_seqs=1) as omni:
        for max_tokens in (4, 4, 14):
            torch.sim.reset_counters()
            omni.chat("Hi", max_tokens=max_tokens, temperature=0, ignore_eos=True)
            counts.append(torch.sim.counters())
    assert counts[2].graph_launches - counts[1].graph_launches == 10
    assert counts[2].kernel_launches == counts[1].kernel_launches


class BlockMeter(Probe):
    """Counts the launches of the last call of a block, and notes the shapes of all that the device makes in it."""

    def __init__(self, component, block):
        self.place = (component, block)
        self.shapes = []

    def needs_every_pass(self):
        return False

    def attach(self, modules):
        block = modules[self.place[0]].get_submodule(self.place[1])
        forward = block.forward
        shapes = self.shapes

        class Shapes(TorchDispatchMode):
            def __torch_dispatch__(self, op, types, args=(), kwargs=None):
                result = op(*args, **kwargs or {})
                shapes.append(getattr(result, "shape", ()))
                return result

        def measured(*args, **kwargs):
            before = torch.sim.counters().kernel_launches
            shapes.clear()
            modes = DISPATCH_MODES.lift(DISPATCH_MODES.count())
            with Shapes():
                DISPATCH_MODES.restore(modes)
                output = forward(*args, **kwargs)
                DISPATCH_MODES.lift(len(modes))
            DISPATCH_MODES.restore(modes)
            self.launches = torch.sim.counters().kernel_launches - before
            return output

        block.forward = measured


@pytest.mark.parametrize(
    ("name", "place", "fields", "tokens"),
    [
        ("llama", ("model", "model.layers.1"), {"prompt": [5] * 77, "max_tokens": 1}, 77),
        ("llama", ("model", "model.layers.1"), {"prompt": [5] * 77, "max_tokens": 3, "ignore_eos": True}, 79),
        ("flux", ("transformer", "transformer_blocks.0"), {"extra_params": {"max_sequence_length": 13}}, None),
    ],
    ids=["prefill", "decoding", "flux"],
)
def test_a_block_takes_at_most_three_times_the_launches_and_holds_no_scores(name, place, fields, tokens, folder):
    meters = {bit_exact: BlockMeter(*place) for bit_exact in (False, True)}
    for bit_exact, meter in meters.items():
        settings = {"bit_exact": bit_exact, "device_graphs": False, "probes": [meter]}
        with Omni(model_of(name, folder), platform="sim", **settings) as omni:
            omni.generate(fields if tokens else REQUESTS[name][0] | fields)
    assert 10 < meters[True].launches <= 3 * meters[False].launches
    tokens = tokens or max(shape[-2] for shape in meters[True].shapes if len(shape) == 4 and shape[-2] % 2)
    assert not [shape for shape in meters[True].shapes if len(shape) > 1 and shape[-1] == tokens]
