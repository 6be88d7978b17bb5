"""Two ways to make many calls of a task's model in few passes. A trial at start-up decides what may share a pass."""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import PreTrainedModel
from transformers.modeling_outputs import TokenClassifierOutput
from transformers.utils import ModelOutput

from omni_core import RunnerSpec
from omni_core.sdk import QuantizedWeight, Transfers, TrialError, switched, trial_failure, try_fast_path
from omni_transformers.attention.backends import Backends
from omni_transformers.attention.packing import Span
from omni_transformers.compiled import without_compiler
from omni_transformers.embed.encoders import MAX_PADDED_RATIO, choose_encoder
from omni_transformers.model.loading import COMPONENT
from omni_transformers.score.classifiers import GivenVectors
from omni_transformers.tasks.stock_pipeline import Arguments, StockPipeline
from omni_transformers.trials import perturbed_results, require_agreement

_TEXT_TENSORS = {"input_ids", "attention_mask", "token_type_ids"}


class WholeModel:
    """Runs the stock model. Calls of the same shapes may share a pass, as may texts of like length, with padding."""

    def __init__(self, model: PreTrainedModel, padding_id: int | None, spec: RunnerSpec) -> None:
        self.components = {COMPONENT: model}  # for probes
        self.may_join = self.may_pad = False
        self._model = model
        self._padding_id = padding_id or 0
        self._transfers = Transfers(spec)

    def run(self, calls: Sequence[Arguments]) -> list[ModelOutput]:
        """The output of each call, on the host and in float32."""
        outputs: dict[int, ModelOutput] = {}
        for indices in self._split_into_passes(calls):
            outputs.update(zip(indices, self.run_together([calls[index] for index in indices]), strict=True))
        return [outputs[index] for index in range(len(calls))]

    def _split_into_passes(self, calls: Sequence[Arguments]) -> list[list[int]]:
        groups = defaultdict(list)
        for index, call in enumerate(calls):
            groups[self._kind_of(call) or index].append(index)
        passes: list[list[int]] = []
        for indices in groups.values():
            longest_allowed = -1.0  # in the pass that is being filled
            for index in sorted(indices, key=lambda index: _length_of(calls[index])):
                if _length_of(calls[index]) > longest_allowed:
                    passes.append([])
                    longest_allowed = _length_of(calls[index]) * MAX_PADDED_RATIO
                passes[-1].append(index)
        return passes

    def _kind_of(self, call: Arguments) -> object:
        """What is equal for calls that may share a pass, or None for one that runs alone."""
        tensors = {name: value for name, value in call.items() if isinstance(value, Tensor)}
        if not self.may_join or any(value.shape[:1] != (1,) for value in tensors.values()):
            return None
        others = tuple(repr(item) for item in call.items() if item[0] not in tensors)
        return others, tuple((name, None if self.may_pad else value.shape) for name, value in tensors.items())

    def run_together(self, calls: Sequence[Arguments]) -> list[ModelOutput]:
        width = max(map(_length_of, calls))
        arguments = dict(calls[0])
        for name in [name for name, value in arguments.items() if isinstance(value, Tensor)]:
            parts = [call[name] for call in calls]
            if name in _TEXT_TENSORS and width:
                padding = self._padding_id if name == "input_ids" else 0
                parts = [F.pad(part, (0, width - part.shape[1]), value=padding) for part in parts]
            joined = self._transfers.upload(torch.cat(parts))
            arguments[name] = joined.to(self._model.dtype) if joined.is_floating_point() else joined
        output = self._model(**arguments)
        tensors = {name: value for name, value in output.items() if isinstance(value, Tensor)}
        on_host = self._transfers.download(
            [each.float() if each.is_floating_point() else each for each in tensors.values()]
        )
        if len(calls) == 1:
            return [type(output)(**dict(zip(tensors, on_host, strict=True)))]

        def share_of(index: int, values: Tensor) -> Tensor:
            is_by_token = width and values.dim() > 2 and values.shape[1] == width
            return values[index : index + 1, : _length_of(calls[index])] if is_by_token else values[index : index + 1]

        shares = [[share_of(index, values) for values in on_host] for index in range(len(calls))]
        return [type(output)(**dict(zip(tensors, own, strict=True))) for own in shares]


class TokenHead:
    """For a head that reads each token by itself. The encoder runs as an embedding model's does, with texts packed."""

    def __init__(self, model: PreTrainedModel, backends: Backends, spec: RunnerSpec) -> None:
        base = model.base_model
        setattr(model, model.base_model_prefix, GivenVectors(None))
        self.components = {COMPONENT: base, "head": model}
        self._head = model
        self._encoder = choose_encoder(base, backends, spec)
        self._transfers = Transfers(spec)

    def run(self, calls: Sequence[Arguments]) -> list[ModelOutput]:
        spans = []
        for index, call in enumerate(calls):
            is_real = call["attention_mask"][0].bool() if "attention_mask" in call else slice(None)
            tokens = call["input_ids"][0][is_real].tolist()  # the last window of a long text comes padded
            spans.append(Span(index, 0, len(tokens), tokens))
        outputs = {}
        for own in self._encoder.split_into_passes(spans):
            texts = self._encoder.forward(own)
            [logits] = self._transfers.download([_run_head(self._head, texts.vectors).float()])
            for span, start in zip(own, texts.starts, strict=True):
                rows = F.pad(logits[start : start + span.end], (0, 0, 0, _length_of(calls[span.ticket]) - span.end))
                outputs[span.ticket] = TokenClassifierOutput(logits=rows[None])
        return [outputs[index] for index in range(len(calls))]


def _run_head(head: PreTrainedModel, vectors: Tensor) -> Tensor:
    return head(inputs_embeds=vectors[None]).logits[0]


def _length_of(call: Arguments) -> int:
    """The tokens of a call that has nothing but a text."""
    tensors = {name for name, value in call.items() if isinstance(value, Tensor)}
    return call["input_ids"].shape[1] if "input_ids" in tensors and tensors <= _TEXT_TENSORS else 0


def choose_batching(
    model: PreTrainedModel, stock: StockPipeline, backends: Backends, spec: RunnerSpec
) -> WholeModel | TokenHead:
    """Return the fastest way that, in a trial, gives what the stock model gives for each call alone."""
    whole = WholeModel(model, getattr(stock.tokenizer, "pad_token_id", None), spec)
    if spec.settings.deterministic:  # rounding depends on which calls share a pass
        return whole
    with spec.platform.host_context():
        calls = stock.samples()

    def as_one(outputs: list[ModelOutput]) -> Tensor:
        return torch.cat([value.flatten().float() for output in outputs for value in output.values()])

    def require_same(actual: Tensor, own: list[Arguments]) -> None:
        def run_alone() -> Tensor:
            return as_one([whole.run_together([call])[0] for call in own])

        expected = run_alone()
        if actual.shape != expected.shape:
            raise TrialError("its outputs have no row for each input")
        require_agreement(
            actual, expected, model.dtype, spec.settings, perturbed_results(model, run_alone, model.dtype)
        )

    def try_head() -> None:
        if stock.name not in ("token-classification", "fill-mask") or stock.tokenizer.padding_side != "right":
            raise TrialError("its head does not read single tokens")
        upload = Transfers(spec).upload
        vectors = torch.cat([model.base_model(upload(call["input_ids"])).last_hidden_state[0] for call in calls])
        with switched(model, **{model.base_model_prefix: GivenVectors(None)}):
            logits = _run_head(model, vectors)
        require_same(logits.float().cpu().flatten(), calls)

    def try_together(own: list[Arguments]) -> None:
        require_same(as_one(whole.run_together(own)), own)

    with without_compiler(model), QuantizedWeight.without_input_rounding():
        has_token_head = not trial_failure(try_head)
        is_text = stock.task.reads == "text"
        if is_text and not has_token_head:
            whole.may_join = whole.may_pad = try_fast_path("padded batches", lambda: try_together(calls))
        if not (has_token_head or whole.may_join or (stock.name.startswith("zero-shot") and not is_text)):
            whole.may_join = try_fast_path("joined batches", lambda: try_together([calls[0]] * 2 if is_text else calls))
    return TokenHead(model, backends, spec) if has_token_head else whole
