"""A made-up step that needs as much memory for its activations as any real one, for `gpu_memory_utilization`."""

from collections.abc import Callable

import torch
from transformers import PreTrainedConfig

from omni_core import RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.limits import DEFAULT_MAX_MODEL_LEN, chat_batch_limits, context_length
from omni_transformers.trials import trial_tokens

_GRAPH_BYTES_PER_LOGIT = 72  # the logits, their noise, and sampling's scores, sorted copies and indices
_GRAPH_BYTES_PER_HIDDEN_VALUE = 128  # the activations of one layer


def run_largest_step(
    make_decoder: Callable[[list[int]], Decoder], config: PreTrainedConfig, spec: RunnerSpec, has_graphs: bool = False
) -> None:
    """Prefill the most tokens of a batch, and sample for the most sequences. `make_decoder` gets their lengths."""
    text_config = config.get_text_config()
    max_num_seqs, budget = chat_batch_limits(spec.platform, spec.settings)
    # Graphs are captured only once the cache is there. They keep their memory, so this step cannot use it.
    graph_bytes = max_num_seqs * _graph_row_bytes(text_config) if has_graphs else 0
    graph_memory = torch.empty(graph_bytes, dtype=torch.uint8, device=spec.platform.device(spec.device_index))

    length = min(budget, context_length(config, spec.settings) or DEFAULT_MAX_MODEL_LEN)
    lengths = [length] * min(budget // length, max_num_seqs)
    tokens = trial_tokens(text_config, length, salt=1)
    logits = make_decoder(lengths).forward([Span(ticket, 0, length, tokens) for ticket in range(len(lengths))])

    # Sampling a full batch holds several tensors of the size of its logits, and `top_p` sorts one.
    scores = logits[:1].float().repeat(max_num_seqs, 1)
    probs = scores.softmax(-1)
    (probs / scores).sort().values.cumsum(-1)
    del graph_memory


def _graph_row_bytes(config: PreTrainedConfig) -> int:
    """An upper estimate of the graphs' fixed buffers and temporary tensors, for one sequence."""
    return config.vocab_size * _GRAPH_BYTES_PER_LOGIT + config.hidden_size * _GRAPH_BYTES_PER_HIDDEN_VALUE
