"""Shares the tokens of a denoiser's calls among the ranks, by the context parallel plan that diffusers has for it.

Every rank holds all the weights, and runs the whole pipeline. Inside the denoiser, it computes only its own tokens. For
attention it gathers all the keys and values, so each token's sums have the terms that they have on one device.

The plans do not cover every argument, such as a ControlNet's residuals. So the first call with each set of arguments
is also made whole. If the two differ, such calls are made whole from then on, on every rank.
"""

import inspect
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from diffusers.models.attention_dispatch import dispatch_attention_fn
from torch import Tensor, nn

from omni_core import DeviceLostError, OmniError, RunnerSpec, SetupError
from omni_core.sdk import (
    QuantizedWeight,
    TrialError,
    all_gather,
    current_ranks,
    record_fast_path,
    share_sizes,
    subclass_with,
    switched,
    try_fast_path,
)
from omni_diffusers.batching.arguments import cloned, is_plain, tensors_in
from omni_diffusers.payload import Arguments

SPLIT_CALLS = "sequence parallelism"  # the name of the fast path
_TOPIC = "a denoiser call"
_SPLIT = "split"  # an attention processor's `_parallel_config`, while it sees only its rank's tokens
_LEAST_TOLERANCE = 1e-3
_TF32_TOLERANCE = 2**-7
_EPSILONS = 16


class _OtherRankError(Exception):
    """Ends a call, because it has failed on another rank with the error in `args`."""


class _TooFewTokensError(Exception):
    """A rank would get no token. Every rank raises this at the same place."""


def split_calls(name: str, denoiser: nn.Module, spec: RunnerSpec) -> None:
    """Make a denoiser share its tokens among the ranks. Every rank must then make the same calls."""
    if not getattr(denoiser, "_cp_plan", None):
        raise SetupError(
            f"sequence_parallel_size cannot be used, as diffusers has no context parallel plan for the {name}, "
            f"a {type(denoiser).__name__}; use data_parallel_size"
        )
    if getattr(denoiser, "is_cache_enabled", False):
        raise SetupError(f"sequence_parallel_size cannot be used, as the {name} has a step cache")
    splitter = _Splitter(denoiser, spec)
    stock_class = type(denoiser)

    def __call__(self: nn.Module, **arguments: object) -> object:
        return splitter.call(partial(stock_class.__call__, self), arguments)

    denoiser.__class__ = subclass_with(stock_class, __call__=__call__)


class _Splitter:
    def __init__(self, denoiser: Any, spec: RunnerSpec) -> None:
        self._denoiser = denoiser
        self._spec = spec
        self._attentions = [module for module in denoiser.modules() if hasattr(module, "processor")]
        self._can_split: dict[Hashable, bool] = {}  # by the form of a call

    def call(self, forward: Callable[..., object], arguments: Arguments) -> object:
        """Make a call, split if that is known to be right. It succeeds on every rank, or raises on every rank."""
        if not is_plain(arguments):  # an object may keep values of its tokens for a later call
            record_fast_path(SPLIT_CALLS, "the denoiser takes objects other than tensors and plain values")
            return self._together(partial(forward, **arguments))
        form = self._form_of(arguments)
        if self._can_split.get(form):
            output = self._split(forward, arguments)
            if output is not None:
                return output
        whole = self._together(partial(forward, **cloned(arguments)))
        if form not in self._can_split and all(tensor.isfinite().all() for tensor in tensors_in(whole)):
            return self._try_splitting(form, partial(self._split, forward, cloned(arguments)), whole)
        return whole

    def _form_of(self, arguments: Arguments) -> Hashable:
        """What decides whether the plan covers a call: its tensors' numbers of axes, and the attention processors."""
        axes = [(name, tensor.dim()) for name, value in arguments.items() for tensor in tensors_in(value)]
        return tuple(axes), frozenset(map(type, self._processors()))

    def _processors(self) -> list[Any]:
        return [module.processor for module in self._attentions]

    def _try_splitting(self, form: Hashable, split: Callable[[], object], whole: object) -> object:
        """Compare a split call with the whole one. Return the output that later calls of this form would give."""
        outputs = []

        def trial() -> None:
            outputs.append(split())
            if outputs[0] is not None:
                self._require_agreement(tensors_in(outputs[0]), tensors_in(whole))

        is_right = try_fast_path(SPLIT_CALLS, trial, together=True)
        if is_right and outputs[0] is None:  # it was too small to tell
            return whole
        self._can_split[form] = is_right
        return outputs[0] if is_right else whole

    def _require_agreement(self, split: list[Tensor], whole: list[Tensor]) -> None:
        precision = QuantizedWeight.precision_of(self._denoiser, getattr(torch, self._spec.settings.dtype))
        least = _TF32_TOLERANCE if self._spec.settings.allow_tf32 else _LEAST_TOLERANCE
        tolerance = 0 if self._spec.is_bit_exact else max(_EPSILONS * torch.finfo(precision).eps, least)
        for ours, plain in zip(split, whole, strict=True):
            if ours.shape != plain.shape or not (ours - plain).float().norm() <= tolerance * plain.float().norm():
                raise TrialError("a call that is split gives another output")

    def _split(self, forward: Callable[..., object], arguments: Arguments) -> object | None:
        """The output of a split call, or None if it has too few tokens."""
        try:
            with self._hooks():
                return self._together(partial(forward, **arguments))
        except _TooFewTokensError:
            return None

    def _together(self, forward: Callable[[], object]) -> object:
        """A rank on which the call fails tells the others, who hear of it before their next collective."""
        try:
            output = forward()
            _lengths_of_ranks(0)
            return output
        except _OtherRankError as stop:
            raise stop.args[0] from None
        except (DeviceLostError, _TooFewTokensError):
            raise
        except Exception as error:
            failure = self._spec.platform.core_error(error)
            current_ranks().exchange(_TOPIC, failure, str(failure))
            raise

    @contextmanager
    def _hooks(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for pattern, entry in self._denoiser._cp_plan.items():
                for module in _modules_named(self._denoiser, pattern):
                    if module is self._denoiser:  # parity calls its `forward` directly, which runs no hook
                        hooks.enter_context(
                            switched(module, forward=partial(_call_on_own_tokens, module.forward, entry))
                        )
                    elif isinstance(entry, dict):
                        split_inputs = partial(_split_inputs, entry)
                        hooks.enter_context(module.register_forward_pre_hook(split_inputs, with_kwargs=True))
                        hooks.enter_context(module.register_forward_hook(partial(_split_outputs, entry), prepend=True))
                    else:
                        hooks.enter_context(module.register_forward_hook(partial(_gather_outputs, entry), prepend=True))
            processors = self._processors()
            for processor in processors:
                hooks.enter_context(switched(processor, _parallel_config=_SPLIT))
            for source in {sys.modules[type(processor).__module__] for processor in processors}:
                hooks.enter_context(switched(source, dispatch_attention_fn=_attend))
            yield


def _modules_named(root: nn.Module, pattern: str) -> list[nn.Module]:
    """The modules that a key of a plan names. A `*` stands for each member of a list."""
    modules = [root]
    for part in filter(None, pattern.split(".")):
        children = [each.children() if part == "*" else [each.get_submodule(part)] for each in modules]
        modules = [child for siblings in children for child in siblings]
    return modules


def _own_tokens(value: Any, rule: Any) -> Any:
    """This rank's part of a tensor, by a `ContextParallelInput`. A list of tensors has a list of those."""
    if isinstance(rule, Sequence) and isinstance(value, list | tuple):
        return type(value)(_own_tokens(*pair) for pair in zip(value, rule, strict=True))
    if not isinstance(value, Tensor) or rule.expected_dims not in (None, value.dim()):
        return value
    ranks = current_ranks()
    if value.shape[rule.split_dim] < ranks.count:
        raise _TooFewTokensError
    return value.split(share_sizes(value.shape[rule.split_dim], ranks.count), rule.split_dim)[ranks.index].contiguous()


def _own_arguments(rules: dict[str | int, Any], arguments: Arguments) -> Arguments:
    return {name: _own_tokens(value, rules[name]) if name in rules else value for name, value in arguments.items()}


def _call_on_own_tokens(forward: Callable[..., object], rules: dict[str | int, Any], /, **arguments: object) -> object:
    return forward(**_own_arguments(rules, arguments))


def _split_inputs(rules: dict[str | int, Any], module: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
    names = list(inspect.signature(type(module).forward).parameters)[1:]
    by_position = _own_arguments(rules, dict(zip(names, args, strict=False)))
    return tuple(by_position.values()), _own_arguments(rules, kwargs)


def _split_outputs(rules: dict[str | int, Any], module: nn.Module, args: object, output: Any) -> object:
    if not any(isinstance(key, int) for key in rules):
        return None
    if isinstance(output, Tensor):
        return _own_tokens(output, rules[0])
    return tuple(_own_tokens(each, rules[index]) if index in rules else each for index, each in enumerate(output))


def _gather_outputs(rules: Any, module: nn.Module, args: object, output: Any) -> object:
    def whole(part: Tensor, rule: Any) -> Tensor:
        return all_gather(part, rule.gather_dim, _lengths_of_ranks(part.shape[rule.gather_dim])) if rule else part

    rules = rules if isinstance(rules, Sequence) else [rules]
    return whole(output, rules[0]) if isinstance(output, Tensor) else tuple(map(whole, output, rules))


def _lengths_of_ranks(own: int) -> list[int]:
    """How many tokens each rank has. This is also where a rank learns that the call has failed on another."""
    answers: list[Any] = current_ranks().exchange(_TOPIC, own)
    for answer in answers:
        if isinstance(answer, OmniError):
            raise _OtherRankError(answer)
    return answers


@torch.compiler.disable
def _attend(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, *args: Any, **options: Any
) -> Tensor:
    """Attend to every rank's keys. They come rank by rank, which is not their order, so the mask is gathered too."""
    if options.pop("parallel_config", None) is _SPLIT:
        if options.get("is_causal") or (attn_mask is not None and attn_mask.shape[-1] != key.shape[1]):
            raise TrialError("its attention has a mask that the plan does not split")
        lengths = _lengths_of_ranks(key.shape[1])
        key, value = all_gather(key, 1, lengths), all_gather(value, 1, lengths)
        attn_mask = None if attn_mask is None else all_gather(attn_mask, -1, lengths)
    return dispatch_attention_fn(query, key, value, attn_mask, *args, **options)
