"""Tells, for a torch function mode, whether a call may draw random numbers, as dropout does inside its op."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch._ops import OpOverload


class _Rate(NamedTuple):
    """Where a function takes its rate of dropout, and the flag for training if it has one."""

    name: str
    position: int
    flag_position: int | None


_ALWAYS = frozenset(
    """
    randn rand randint randperm randn_like rand_like randint_like normal bernoulli multinomial poisson binomial
    normal_ uniform_ random_ bernoulli_ exponential_ cauchy_ log_normal_ geometric_ kaiming_uniform_
    _standard_gamma _sample_dirichlet gumbel_softmax fractional_max_pool2d fractional_max_pool3d
    fractional_max_pool2d_with_indices fractional_max_pool3d_with_indices
    """.split()  # noqa: SIM905
)
_DROPOUTS = """
    dropout dropout_ dropout1d dropout2d dropout3d native_dropout alpha_dropout alpha_dropout_
    feature_dropout feature_dropout_ feature_alpha_dropout feature_alpha_dropout_
    """
_WHILE_TRAINING = {
    **dict.fromkeys(_DROPOUTS.split(), _Rate("p", 1, 2)),
    **dict.fromkeys(("lstm", "gru", "rnn_tanh", "rnn_relu"), _Rate("dropout", 5, 6)),
    **dict.fromkeys(("rrelu", "rrelu_"), _Rate("upper", 2, 3)),
    "scaled_dot_product_attention": _Rate("dropout_p", 4, None),
    "multi_head_attention_forward": _Rate("dropout_p", 10, None),
}


def may_draw(op: Any, args: Sequence[object], kwargs: Mapping[str, object]) -> bool:
    """Whether a call may draw. A custom op counts if it has torch's tag `nondeterministic_seeded`."""
    if isinstance(op, OpOverload):
        return torch.Tag.nondeterministic_seeded in op.tags
    name = getattr(op, "__name__", "")
    rate = _WHILE_TRAINING.get(name)
    if rate is None:
        return name in _ALWAYS
    is_training = kwargs.get("training", kwargs.get("train", True))
    if rate.flag_position is not None and rate.flag_position < len(args):
        is_training = args[rate.flag_position]
    if rate.position < len(args):
        return bool(is_training and args[rate.position])
    return bool(is_training and kwargs.get(rate.name))
