"""Chooses a model's decoder at start-up, by trying each against transformers' `generate`."""

import logging
from functools import partial
from typing import NamedTuple

import torch
import transformers
from torch import Tensor
from transformers import PreTrainedModel

from omni_core import RunnerSpec, SetupError
from omni_transformers.attention.packing import Span
from omni_transformers.chat.cache_size import cache_size
from omni_transformers.chat.decoders import Decoder, PackedDecoder, PlainDecoder
from omni_transformers.chat.stages import split_needs_packing
from omni_transformers.limits import context_length
from omni_transformers.trials import (
    TrialError,
    require_agreement,
    switch_to_packed_attention,
    trial_failure,
    trial_tokens,
    warn_of_plain_path,
)

_log = logging.getLogger("omni_transformers")
_TRIAL_PROMPT_LENGTHS = (6, 4)


class _StockReply(NamedTuple):
    """What `generate` gave for one prompt of the trial."""

    prompt_length: int
    tokens: list[int]  # the prompt and the reply
    logits: list[Tensor]  # of each step


def choose_decoder(model: PreTrainedModel, spec: RunnerSpec) -> Decoder:
    """Return the fastest decoder that gives the logits of `generate`, or raise `SetupError` if neither does.

    The model has been transformed already, so the choice holds for the model that will really run.
    """
    # The sampler applies the model's own generation settings, so `generate` must not act on them too.
    use_cache = model.generation_config.use_cache is not False
    model.generation_config = transformers.GenerationConfig(use_cache=use_cache)

    replies: list[_StockReply] = []
    failure = trial_failure(spec, lambda: replies.extend(_stock_replies(model, spec)))
    if failure:
        raise SetupError(f"{type(model).__name__} cannot be served: `generate` itself fails on it ({failure})")

    trial_decoder = PackedDecoder(model, spec, cache_tokens=sum(len(reply.tokens) for reply in replies))
    failure = switch_to_packed_attention(model, spec, partial(_try_packed, trial_decoder, replies, model, spec))
    if not failure:
        return _full_size_packed_decoder(model, spec, trial_decoder.cache.bytes_per_token, replies[0].tokens)
    if spec.stage[1] > 1:
        raise split_needs_packing(model, failure)
    warn_of_plain_path(model, failure)
    return _plain_decoder(model, spec, replies)


def _try_packed(decoder: PackedDecoder, replies: list[_StockReply], model: PreTrainedModel, spec: RunnerSpec) -> None:
    """Raise `TrialError` unless the packed decoder agrees with `generate`, and would on longer sequences too."""
    _replay(decoder, replies, model, spec)
    if not decoder.cache.bytes_per_token:
        raise TrialError("its attention cannot be replaced")
    if model.generation_config.use_cache:
        windowed_layers = _layers_with_windowed_cache(model, context_length(model.config, spec.settings))
        if windowed_layers & decoder.packed_model.full_attention_layers:
            raise TrialError("its own cache has a sliding window, and its masks have none")


def _layers_with_windowed_cache(model: PreTrainedModel, context: int | None) -> set[int]:
    """Return the layers for which the stock cache drops old tokens before the context is full."""
    cache = transformers.DynamicCache(config=model.config.get_text_config(decoder=True))
    layers = set()
    for index, layer in enumerate(cache.layers):
        window = getattr(layer, "sliding_window", None)
        if window and (context is None or window < context):
            layers.add(index)
    return layers


def _full_size_packed_decoder(
    model: PreTrainedModel, spec: RunnerSpec, bytes_per_token: int, sample_tokens: list[int]
) -> PackedDecoder:
    decoder = PackedDecoder(model, spec, cache_size(spec, model.config, bytes_per_token))
    # The first pass allocates the cache. It is made now, so that no request waits or fails for that.
    decoder.open(ticket=0, max_length=1)
    decoder.forward([Span(ticket=0, start=0, end=1, tokens=sample_tokens)])
    decoder.release(ticket=0)
    return decoder


def _plain_decoder(model: PreTrainedModel, spec: RunnerSpec, replies: list[_StockReply]) -> PlainDecoder:
    """Return the plain decoder, with the model's cache switched on if the trial passes with it."""
    name = type(model).__name__
    trial_decoder = PlainDecoder(model, spec, cache_tokens=None)
    trial = partial(_replay, trial_decoder, replies, model, spec)

    # Training leaves the cache switched off in many models that work as well with it, and far faster.
    model.generation_config.use_cache = True
    failure = trial_failure(spec, trial)
    if failure:
        # A model that keeps its state in its layers can still read one whole sequence at a time.
        model.generation_config.use_cache = False
        if trial_failure(spec, trial):
            raise SetupError(
                f"{name} cannot be served: when two sequences take turns, it does not give what `generate` gives "
                f"for each alone ({failure})"
            )
        _log.warning("%s computes the whole sequence again for each token, as it fails with a cache: %s", name, failure)

    bytes_per_token = trial_decoder.bytes_per_token()
    if not bytes_per_token:
        return PlainDecoder(model, spec, cache_tokens=None)
    return PlainDecoder(model, spec, cache_size(spec, model.config, bytes_per_token))


def _stock_replies(model: PreTrainedModel, spec: RunnerSpec) -> list[_StockReply]:
    """Run `generate` on each prompt of the trial alone."""
    num_steps = 2  # the prompt, and one token that reads the cache
    if spec.stage[1] > 1:
        num_steps = 1  # a stage cannot choose tokens by itself
    options = {}
    if model._supports_logits_to_keep():
        # 0 keeps all positions. For only the last of several, torch's CPU kernel copies a 16-bit head, which is slow.
        options["logits_to_keep"] = 0
    replies = []
    for salt, length in enumerate(_TRIAL_PROMPT_LENGTHS, start=1):
        prompt = trial_tokens(model.config.get_text_config(), length, salt)
        ids = torch.tensor([prompt]).to(spec.platform.device(spec.device_index))
        output = model.generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=num_steps,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        replies.append(_StockReply(length, output.sequences[0].tolist(), list(output.logits)))
    return replies


def _replay(decoder: Decoder, replies: list[_StockReply], model: PreTrainedModel, spec: RunnerSpec) -> None:
    """Take the replies through the decoder together, and raise `TrialError` if its logits are not the stock ones."""
    for ticket, reply in enumerate(replies):
        decoder.open(ticket, len(reply.tokens))

    def read_up_to(starts: list[int], ends: list[int]) -> Tensor:
        spans = [Span(ticket, starts[ticket], ends[ticket], reply.tokens) for ticket, reply in enumerate(replies)]
        return decoder.forward(spans)

    positions = [0] * len(replies)
    if decoder.supports_chunks:
        # This leaves one token of the first prompt and two of the second, so the next pass mixes both kinds of span.
        ends = [reply.prompt_length - 1 - ticket for ticket, reply in enumerate(replies)]
        read_up_to(positions, ends)
        positions = ends

    logits = []
    stock_logits = []
    for step in range(len(replies[0].logits)):
        ends = [reply.prompt_length + step for reply in replies]
        logits.append(read_up_to(positions, ends))
        stock_logits += [reply.logits[step] for reply in replies]
        positions = ends
    require_agreement(torch.cat(logits), torch.cat(stock_logits), model.dtype, spec.settings)
