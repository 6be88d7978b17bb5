"""Faults that show only in one of the ways in which a model is deployed."""

import pytest
import torch

from omni_core import Probe
from omni_parity.report.text import as_text
from omni_transformers.chat.sequence import TokenSequence
from omni_transformers.decoding.step_buffers import StepBuffers
from omni_transformers.embed.runner import EmbedRunner
from omni_transformers.sampling.graph_sampler import GraphSampler
from parity.comparing import check, record, shared_recording

pytestmark = pytest.mark.xdist_group("parity/deployment")
REPLY = {"prompt": list(range(5, 45)), "temperature": 0, "max_tokens": 12, "ignore_eos": True}


def first_part(report):
    assert report.verdict == "differs", as_text(report)
    return report.causes[0].part


def test_a_cache_key_that_forgets_the_first_token_is_placed(llama, monkeypatch):
    recording = shared_recording(llama, REPLY)
    page_keys = TokenSequence.page_keys

    def forgetful(sequence, *sizes):
        first, sequence.tokens[0] = sequence.tokens[0], 0
        keys = page_keys(sequence, *sizes)
        sequence.tokens[0] = first
        return keys

    monkeypatch.setattr(TokenSequence, "page_keys", forgetful)
    assert first_part(check(recording)) == "cache"


def test_vectors_that_leak_into_each_other_in_a_batch_are_placed(bert, monkeypatch):
    recording = shared_recording(bert, {"input": "A river runs under the bridge"})
    compute = EmbedRunner.compute
    monkeypatch.setattr(EmbedRunner, "compute", lambda *given: (rows := compute(*given)) * 0.99 + rows.mean(0) * 0.01)
    assert first_part(check(recording)) == "batch"


def test_a_sampler_that_is_wrong_only_in_the_graphs_is_placed(llama, monkeypatch):
    recording = shared_recording(llama, {**REPLY, "temperature": 1, "seed": 0})
    assert check(recording, platform="sim", max_num_seqs=4).candidate_fast_paths["sampling in the graphs"] == "on"
    load = GraphSampler.load

    def without_noise(sampler, *given):
        load(sampler, *given)
        sampler._token_noise.fill_(1)

    monkeypatch.setattr(GraphSampler, "load", without_noise)
    assert first_part(check(recording, platform="sim", max_num_seqs=4)) == "graphs"


def test_a_wrong_graph_is_not_blamed_on_the_compiler_of_another_model(llama, monkeypatch):
    torch.compile(lambda values: values + 1, backend="eager")(torch.ones(2))
    recording = shared_recording(llama, REPLY)
    load = StepBuffers.load

    def with_positions_that_stop(buffers, step, *others):
        columns = step.columns.copy()
        columns[1] = columns[1].clip(max=43)
        return load(buffers, step._replace(columns=columns), *others)

    monkeypatch.setattr(StepBuffers, "load", with_positions_that_stop)
    assert first_part(check(recording, platform="sim", max_num_seqs=4)) == "graphs"


def test_one_case_that_stands_out_of_a_set_is_examined_and_fails_alone(llama):
    class WrongAfterToken(Probe):
        def attach(self, modules):
            def spoil(module, args, output):
                return output + (args[0] == 77)[..., None]

            modules["model"].model.embed_tokens.register_forward_hook(spoil)

        def needs_every_pass(self):
            return False

    prompts = [[5, 6, first] for first in range(72, 82)]
    recording = record(llama, *({**REPLY, "prompt": prompt, "max_tokens": 2} for prompt in prompts))
    report = check(recording, probes=[WrongAfterToken()], enforce_eager=True)
    worst, *others = report.cases
    assert (worst.request["prompt"], worst.is_examined, worst.verdict) == ([5, 6, 77], True, "inconclusive")
    assert "record this case alone" in worst.notes[0]
    assert {case.verdict for case in others} <= {"identical", "rounding"}
    assert report.summary.num_examined == 3
