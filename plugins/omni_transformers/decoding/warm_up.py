"""Compiles a language model's blocks and captures its decoding step at start-up, so that no request waits for that."""

import logging
from itertools import pairwise

import torch
from torch import Tensor

from omni_core import RunnerSpec
from omni_core.sdk import Probes, TrialError, record_fast_path
from omni_transformers.attention.packing import Span
from omni_transformers.compiled import compile_by_default, warm_up_compiler
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.decoding.graph_choice import start_step_graphs, wants_step_graphs
from omni_transformers.limits import chat_batch_limits, context_length
from omni_transformers.model.stages import ModelStage
from omni_transformers.sampling.batch_sampler import BatchSampler
from omni_transformers.trials import trial_tokens

_TICKET = -1  # no job has it
_TRIAL_TOKENS = 124  # the kernels are tuned for about this many; few models have a size of 123 to be mistaken for it


def start_compiling(decoder: Decoder, stage: ModelStage, spec: RunnerSpec) -> None:
    """If the model is to be compiled, compile it now for rows of one token and of many."""

    def forward_up_to(*ends: int) -> Tensor:
        if decoder.packed is None:
            raise TrialError("it takes the plain path, whose cache changes its shape with every token")
        tokens = trial_tokens(stage.model.config.get_text_config(), ends[-1], salt=1)
        outputs = []
        try:
            for start, end in pairwise([0, *ends]):
                incoming = stage.sample_input
                if incoming is not None:
                    incoming = incoming.repeat_interleave(end - start, dim=0)
                outputs.append(decoder.forward([Span(_TICKET, start, end, tokens)], incoming))
        finally:
            decoder.release(_TICKET)
        return torch.cat(outputs)

    # A prompt after a single token makes the number of tokens variable, and nothing else. Decoding after it shows
    # that the two compiled versions agree on the cache.
    limits = (_TRIAL_TOKENS, decoder.cache_tokens, context_length(stage.model.config, spec.settings))
    length = min(limit for limit in limits if limit)
    # The output for a sequence's first token is left out: in a trained model, rounding alone can move it by 7%.
    passes = [lambda: forward_up_to(1, 2)[1:], lambda: forward_up_to(length - 1, length)]
    if decoder.packed is decoder:  # the plain path would compile a block again for each layer and length
        compile_by_default(stage.model, spec, passes)
    warm_up_compiler(stage.model, spec, passes)


def start_graphs(decoder: Decoder, stage: ModelStage, sampler: BatchSampler | None, spec: RunnerSpec) -> None:
    """Give the decoder its graphs, if it is to have any."""
    packed = decoder.packed
    if not wants_step_graphs(stage.model, spec, None if packed else "the model takes the plain path"):
        return
    assert packed is not None
    max_rows = chat_batch_limits(spec.platform, spec.settings).max_num_seqs
    # A probe may need the logits before a token is sampled. On the host, sampling is faster for reading its values.
    has_own_passes = Probes(spec.probes).need_every_token() or spec.settings.deterministic or spec.stage[1] > 1
    if has_own_passes or spec.platform.is_host:
        sampler = None
    packed.graphs = start_step_graphs(packed.step_model(), max_rows, packed.backends, spec, sampler)
    if sampler:
        record_fast_path("running ahead", None if packed.samples_in_graphs else "it needs graphs", logging.INFO)
