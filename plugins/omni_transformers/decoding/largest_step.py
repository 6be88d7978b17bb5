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


class LargestStep:
    """Fills a batch with tokens, and then with sequences."""

    def __init__(self, config: PreTrainedConfig, spec: RunnerSpec) -> None:
        self._config = config.get_text_config()
        self._device = spec.platform.device(spec.device_index)
        self._limits = chat_batch_limits(spec.platform, spec.settings)
        self._context_length = context_length(config, spec.settings) or DEFAULT_MAX_MODEL_LEN

    def run(self, make_decoder: Callable[[list[int]], Decoder], has_graphs: bool = False) -> None:
        """Run it on a decoder of its own. `make_decoder` gets the lengths of the sequences that it must hold."""
        # Graphs are captured only once the cache is there. They keep their memory, so this step cannot use it.
        graph_memory = torch.empty(self._graph_bytes() if has_graphs else 0, dtype=torch.uint8, device=self._device)
        budget = self._limits.max_num_batched_tokens
        length = min(budget, self._context_length)
        lengths = [length] * min(budget // length, self._limits.max_num_seqs)
        tokens = trial_tokens(self._config, length, salt=1)
        spans = [Span(ticket, 0, length, tokens) for ticket in range(len(lengths))]
        logits = make_decoder(lengths).forward(spans)

        # Sampling a full batch holds several tensors of the size of its logits, and `top_p` sorts one.
        scores = logits[:1].float().repeat(self._limits.max_num_seqs, 1)
        probs = scores.softmax(-1)
        (probs / scores).sort().values.cumsum(-1)
        del graph_memory

    def _graph_bytes(self) -> int:
        """An upper estimate of the graphs' fixed buffers and temporary tensors."""
        config = self._config
        row_bytes = config.vocab_size * _GRAPH_BYTES_PER_LOGIT + config.hidden_size * _GRAPH_BYTES_PER_HIDDEN_VALUE
        return self._limits.max_num_seqs * row_bytes
