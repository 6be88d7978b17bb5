"""A made-up step that needs as much memory for its activations as any real one, for `gpu_memory_utilization`."""

from collections.abc import Callable

from transformers import PreTrainedConfig

from omni_core import RunnerSpec
from omni_transformers.attention.packing import Span
from omni_transformers.chat.decoders import Decoder
from omni_transformers.limits import DEFAULT_MAX_MODEL_LEN, chat_batch_limits, context_length
from omni_transformers.trials import trial_tokens


class LargestStep:
    """Fills a batch with tokens, and then with sequences."""

    def __init__(self, config: PreTrainedConfig, spec: RunnerSpec) -> None:
        self._config = config.get_text_config()
        self._limits = chat_batch_limits(spec.platform, spec.settings)
        self._context_length = context_length(config, spec.settings) or DEFAULT_MAX_MODEL_LEN

    def run(self, make_decoder: Callable[[list[int]], Decoder]) -> None:
        """Run it on a decoder of its own. `make_decoder` gets the lengths of the sequences that it must hold."""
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
