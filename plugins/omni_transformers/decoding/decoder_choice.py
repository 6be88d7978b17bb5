"""Chooses a model's decoder at start-up, by trying each against transformers' `generate`."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_core.sdk import QuantizedWeight, TrialError, record_fast_path, trial_failure, try_fast_path
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packed_model import PackedModel
from omni_transformers.attention.packing import Span
from omni_transformers.cache.kv_cache import CacheSize, token_bytes
from omni_transformers.cache.size import cache_memory_bytes, cache_size
from omni_transformers.cache.state_cache import slot_bytes
from omni_transformers.decoding.decoders import Decoder
from omni_transformers.decoding.graph_choice import may_have_step_graphs
from omni_transformers.decoding.largest_step import run_largest_step
from omni_transformers.decoding.packed_decoder import MixingLayers, PackedDecoder, find_mixing_layers
from omni_transformers.decoding.plain_decoder import PlainDecoder
from omni_transformers.limits import context_length
from omni_transformers.model.stages import ModelStage, split_needs_packing
from omni_transformers.trials import (
    StockAttention,
    perturbed_results,
    require_agreement,
    stock_attention_of,
    switch_to_packed_attention,
    trial_tokens,
)
from omni_transformers.vision.decoder import MixedDecoder
from omni_transformers.vision.embeddings import PictureEmbeddings
from omni_transformers.vision.inputs import PictureInputs
from omni_transformers.vision.reader import PictureReader

_TRIAL_PROMPT_LENGTHS = (6, 4)


class _Reference(NamedTuple):
    """What `generate` gave for one prompt of the trial."""

    prompt_length: int
    tokens: list[int]  # the prompt, and those that were generated
    logits: list[Tensor]  # of each step
    repeat: Callable[[], Tensor]  # runs `generate` again, held to the same tokens, and returns all its logits
    pictures: PictureInputs | None = None


def choose_decoder(
    stage: ModelStage, backends: Backends, spec: RunnerSpec, picture_reader: PictureReader | None = None
) -> tuple[Decoder, int]:
    """Return the fastest decoder that gives the logits of `generate`, and how many logits that is for each token.

    If neither decoder does, this raises `SetupError`. The model has been transformed already, so the choice holds for
    the model that will really run.
    """
    model = stage.model
    # The sampler applies the model's own generation settings, so `generate` must not act on them too.
    use_cache = model.generation_config.use_cache is not False
    model.generation_config = transformers.GenerationConfig(use_cache=use_cache)

    references: list[_Reference] = []
    with_picture: list[_Reference] = []

    def ask_stock_model() -> None:
        for salt, length in enumerate(_TRIAL_PROMPT_LENGTHS, start=1):
            references.append(_reference_for(model, spec, trial_tokens(model.config.get_text_config(), length, salt)))
        if picture_reader:
            with_picture.append(_reference_for(model, spec, *picture_reader.trial_prompt()))

    failure = trial_failure(ask_stock_model, together=True)
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be served: `generate` itself fails on it ({failure})")
    num_logits = references[0].logits[0].shape[-1]

    stock_attention = stock_attention_of(model)
    packed = _PackedCandidate(stage, backends, spec)
    failure = switch_to_packed_attention(model, spec, partial(packed.run_trial, references), is_decoder=True)
    if not failure and with_picture:
        return packed.decoder_for_pictures([*with_picture, references[0]], stock_attention), num_logits
    if not failure:
        return packed.full_size_decoder(), num_logits
    if spec.stage[1] > 1:
        raise split_needs_packing(model, failure)
    return _plain_decoder(stage, spec, [*references, *with_picture]), num_logits


class _PackedCandidate:
    """Builds packed decoders: small ones for trials and measurements, and then the real one."""

    def __init__(self, stage: ModelStage, backends: Backends, spec: RunnerSpec) -> None:
        self._stage = stage
        self._backends = backends
        self._spec = spec
        self._packed_model = PackedModel(stage.model, spec)
        self._layers: MixingLayers  # the trial finds them

    def run_trial(self, references: list[_Reference]) -> None:
        """Raise `TrialError` unless the packed decoder agrees with `generate`, and would on longer sequences too."""
        model = self._stage.model
        self._layers = find_mixing_layers(self._packed_model, references[0].tokens[:2], self._spec)
        if not (self._layers.attention or self._layers.state_shapes):
            raise TrialError("its attention cannot be replaced")
        if any(layer.window.after != 0 for layer in self._layers.attention):
            raise TrialError("its attention is not causal")
        self._compare(references)
        if model.generation_config.use_cache:
            windowed_layers = _layers_with_windowed_cache(model, context_length(model.config, self._spec.settings))
            if windowed_layers & self._packed_model.full_attention_layers:
                raise TrialError("its own cache has a sliding window, and its masks have none")

    def full_size_decoder(self) -> PackedDecoder:
        config = self._stage.model.config
        has_graphs = may_have_step_graphs(self._stage.model, self._spec)
        largest_step = partial(run_largest_step, self._small_decoder, config, self._spec, has_graphs)
        memory_bytes = cache_memory_bytes(self._spec, largest_step)
        state_bytes = slot_bytes(self._layers.state_shapes)
        size = cache_size(self._spec, config, memory_bytes, self._token_bytes(), self._backends.page_size, state_bytes)
        return PackedDecoder(self._packed_model, self._stage, self._layers, size, self._backends, self._spec)

    def decoder_for_pictures(self, references: list[_Reference], stock_attention: StockAttention) -> Decoder:
        """The real decoder of a vision model. Sequences with pictures are packed too, if that passes a trial."""
        model = self._stage.model
        device = self._spec.platform.device(self._spec.device_index)

        def try_packing() -> None:
            self._compare(references, PictureEmbeddings(model, stock_attention, device))

        packs_pictures = try_fast_path("packed pictures", try_packing, together=True)
        packed = self.full_size_decoder()
        if packs_pictures:
            packed.picture_embeddings = PictureEmbeddings(model, stock_attention, device)
            return packed
        with stock_attention():
            _require_plain_path(model, self._spec, references)
        return MixedDecoder(
            packed, PlainDecoder(model, self._spec, packed.cache_tokens, self._stage.adapters), stock_attention
        )

    def _token_bytes(self) -> dict[int | None, int]:
        """The size of a token, by how far back its layers look. With no attention, empty pages still count tokens."""
        sizes: Counter[int | None] = Counter()
        for layer in self._layers.attention:
            sizes[layer.window.before] += token_bytes(layer)
        return sizes or {None: 0}

    def _compare(self, references: list[_Reference], picture_embeddings: PictureEmbeddings | None = None) -> None:
        decoder = self._small_decoder([len(each.tokens) for each in references])
        decoder.picture_embeddings = picture_embeddings
        _compare_with_stock(decoder, references, self._stage.model, self._spec)

    def _small_decoder(self, lengths: list[int]) -> PackedDecoder:
        """A decoder for sequences of these lengths. It runs the model from its tokens to its logits, as stock does."""
        page_size = self._backends.page_size
        num_tokens = sum(length + -length % page_size for length in lengths)
        size = CacheSize(num_tokens, dict.fromkeys(self._token_bytes(), num_tokens), state_slots=2 * len(lengths))
        whole_model = ModelStage(self._stage.model)
        return PackedDecoder(self._packed_model, whole_model, self._layers, size, self._backends, self._spec)


def _layers_with_windowed_cache(model: PreTrainedModel, context: int | None) -> set[int]:
    """Return the layers for which the stock cache drops old tokens before the context is full."""
    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    layers = set()
    for index, layer in enumerate(cache.layers):
        window = getattr(layer, "sliding_window", None)
        if window and (context is None or window < context):
            layers.add(index)
    return layers


def _plain_decoder(stage: ModelStage, spec: RunnerSpec, references: list[_Reference]) -> PlainDecoder:
    """Return the plain decoder, with a cache of the size that the settings give."""
    model = stage.model
    bytes_per_token = _require_plain_path(model, spec, references)
    if not bytes_per_token:
        return PlainDecoder(model, spec, None, stage.adapters)
    largest_step = partial(run_largest_step, lambda lengths: PlainDecoder(model, spec, None), model.config, spec)
    size = cache_size(spec, model.config, cache_memory_bytes(spec, largest_step), {None: bytes_per_token})
    return PlainDecoder(model, spec, size.tokens, stage.adapters)


def _require_plain_path(model: PreTrainedModel, spec: RunnerSpec, references: list[_Reference]) -> int:
    """Try the plain decoder, with the model's cache on if it passes that way. Return the cache's bytes per token."""
    name = type(model).__name__
    trial_decoder = PlainDecoder(model, spec, cache_tokens=None)
    trial = partial(_compare_with_stock, trial_decoder, references, model, spec)

    # Training leaves the cache switched off in many models that work as well with it, and far faster.
    model.generation_config.use_cache = True
    failure = trial_failure(trial, together=True)
    if failure:
        # A model that keeps its state in its layers can still compute one whole sequence at a time.
        model.generation_config.use_cache = False
        if trial_failure(trial, together=True):
            raise SetupError(
                f"{name} cannot be served: when two sequences take turns, it does not give what `generate` gives "
                f"for each alone ({failure})"
            )
    record_fast_path("cached keys and values", failure)

    return trial_decoder.bytes_per_token()


@QuantizedWeight.without_input_rounding()
def _reference_for(
    model: PreTrainedModel, spec: RunnerSpec, prompt: list[int], pictures: PictureInputs | None = None
) -> _Reference:
    """Run `generate` on one prompt of the trial."""
    num_steps = 2  # the prompt, and one token that reads the cache
    if spec.stage[1] > 1:
        num_steps = 1  # a stage cannot sample tokens by itself
    options: dict[str, object] = {}
    if model._supports_logits_to_keep():
        # 0 keeps all positions. For only the last of several, torch's CPU kernel copies a 16-bit head, which is slow.
        options["logits_to_keep"] = 0
    device = spec.platform.device(spec.device_index)
    if pictures:
        options = pictures.on_device(device, model.dtype)
    ids = torch.tensor([prompt]).to(device)
    options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": num_steps}
    generate = partial(model.generate, ids, return_dict_in_generate=True, output_logits=True, **options)
    output = generate()
    tokens = output.sequences[0].tolist()
    stock_attention = stock_attention_of(model)

    def repeat() -> Tensor:
        with stock_attention():
            return torch.cat(generate(prefix_allowed_tokens_fn=lambda row, so_far: [tokens[len(so_far)]]).logits)

    return _Reference(len(prompt), tokens, list(output.logits), repeat, pictures)


@QuantizedWeight.without_input_rounding()
def _compare_with_stock(
    decoder: Decoder, references: list[_Reference], model: PreTrainedModel, spec: RunnerSpec
) -> None:
    """Run the references through the decoder as one batch. Raise `TrialError` if its logits are not stock's."""

    def forward_up_to(starts: list[int], ends: list[int]) -> Tensor:
        spans = [
            Span(ticket, starts[ticket], ends[ticket], each.tokens, each.prompt_length, pictures=each.pictures)
            for ticket, each in enumerate(references)
        ]
        return decoder.forward(spans)

    positions = [0] * len(references)
    if decoder.supports_chunks:
        # This leaves one token of the first prompt and two of the second, so the next pass mixes both kinds of span.
        ends = [each.prompt_length - 1 - ticket for ticket, each in enumerate(references)]
        forward_up_to(positions, ends)
        positions = ends

    steps = []
    for step in range(len(references[0].logits)):
        ends = [each.prompt_length + step for each in references]
        steps.append(forward_up_to(positions, ends))
        positions = ends
    logits = torch.stack(steps, dim=1).flatten(0, 1)  # sequence by sequence
    stock_logits = torch.cat([row for each in references for row in each.logits])
    perturbed = perturbed_results(model, lambda: torch.cat([each.repeat() for each in references]), model.dtype)
    require_agreement(logits, stock_logits, model.dtype, spec.settings, perturbed)
