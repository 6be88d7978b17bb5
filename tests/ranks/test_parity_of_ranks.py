"""Parity and conformance place a fault in one rank's kernel, in a collective, or in a shard."""

import json

import pytest

from omni_core import Probe
from omni_core.sdk import current_ranks
from omni_core.testing import Conformance
from parity.comparing import check, kinds_and_ops, record, shared_recording
from support.helpers import omni_in_process
from support.pictures import BASE

CHAT = {"prompt": "The river runs cold", "max_tokens": 4, "temperature": 0}
TWO_SIMS = {"platform": "sim", "tensor_parallel_size": 2}


class WrongShard(Probe):
    def attach(self, modules):
        if current_ranks().index == 1:
            weight = modules["model"].model.layers[1].mlp.down_proj.weight
            weight.copy_(weight.flip(1))


@pytest.fixture
def recording(llama):
    return shared_recording(llama, CHAT)


@pytest.mark.slow
def test_the_command(llama, tmp_path):
    targets = ["--reference", "cpu", "--candidate", "sim,tensor_parallel_size=2"]
    omni_in_process(
        "parity", "run", llama, *targets, "--prompt", "Hi", "--max-tokens", 4, "--json", tmp_path / "a.json"
    )
    report = json.loads((tmp_path / "a.json").read_text())
    assert report["verdict"] == "rounding"


def test_sound_ranks_differ_by_rounding(recording):
    [case] = check(recording, **TWO_SIMS).cases
    assert case.verdict == "rounding"
    assert not any(entry.material for entry in case.setup)
    assert case.checked.module_outputs > 50


@pytest.mark.parametrize(
    ("fault", "kind", "op", "module", "ranks"),
    [
        ("tf32@1", "precision", "linear", "model.model.layers.0.self_attn.q_proj", [1]),
        ("bf16_all_reduce", "precision", "all_reduce", "model.model.layers.0.self_attn.o_proj", [0, 1]),
        ("short_all_gather", "kernel", "all_gather", "model.model.layers.0.self_attn.q_proj", [0, 1]),
    ],
)
def test_a_planted_fault_is_placed_and_proved(fault, kind, op, module, ranks, recording):
    report = check(recording, sim_faults=fault, **TWO_SIMS)
    assert kinds_and_ops(report) == [(kind, op)]
    [cause] = report.causes
    assert (cause.module, cause.ranks) == (module, ranks)
    assert cause.gap_closed > 0.9


def test_a_wrong_shard_is_named(recording):
    [cause] = check(recording, probes=[WrongShard()], tensor_parallel_size=2).causes
    assert cause.kind == "setup"
    assert "weight.model.model.layers.1.mlp.down_proj.weight is off by" in cause.evidence


def test_a_picture_on_two_ranks_as_the_candidate_and_as_the_reference(tiny):
    request = BASE["flux"] | {"seed": 1, "num_inference_steps": 2}
    report = check(shared_recording(tiny["flux"], request), dtype="bfloat16", sequence_parallel_size=2)
    assert (report.verdict, report.candidate_fast_paths["sequence parallelism"]) == ("rounding", "on")
    assert check(record(tiny["flux"], request, sequence_parallel_size=2), platform="sim").verdict == "rounding"


@pytest.mark.parametrize("fault", ["bf16_all_reduce", "short_all_gather"])
def test_conformance_finds_a_faulty_collective(fault):
    [result] = Conformance("sim", sim_faults=fault).run_all(["collectives"])
    assert not result.passed
    assert result.detail.startswith(fault.partition("_")[2])
