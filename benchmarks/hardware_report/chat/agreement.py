"""Holds replies to the stock model's logits.

Two correct programs round differently, so their greedy replies part at the first near-tie and never meet again. Here
stock reads each reply instead (teacher forcing), and every token is judged after the tokens that really came before it.
"""

import math
from collections.abc import Callable

import torch

from hardware_report.chat.timing import Reply
from hardware_report.context import Context

# How far a greedy token's logit may be below the best, in standard deviations of the logits. A token that is picked at
# random is about 4 below.
_MAX_SHORTFALL = {"float32": 0.02, "float16": 0.1, "bfloat16": 0.5}
LOSSY_SHORTFALL = 2.5  # under quantisation
_MAX_STANDARD_ERRORS = 6  # a correct sampler exceeds this about once in 500 million runs

LogitsOf = Callable[[Reply], torch.Tensor]


def add_reply_agreement(context: Context, name: str, replies: list[Reply], logits_of: LogitsOf) -> None:
    """Add a row that fails unless stock could have given these replies, which share their sampling fields."""
    if any(len(reply.tokens) != reply.request["max_tokens"] for reply in replies):
        context.add(name, "a reply has another length than was asked for", passed=False)
    elif replies[0].request["temperature"] == 0:
        add_greedy_agreement(context, name, replies, logits_of)
    else:
        _add_sampled(context, name, replies, logits_of)


def add_greedy_agreement(
    context: Context, name: str, replies: list[Reply], logits_of: LogitsOf, allowed: float | None = None
) -> None:
    """Every token must be stock's best, or within rounding of it, unless more is `allowed`."""
    by_reply = []
    for reply in replies:
        logits = logits_of(reply)
        by_reply.append(((logits.amax(dim=-1) - _chosen(logits, reply)) / logits.std(dim=-1)).cpu())
    shortfalls = torch.cat(by_reply)
    worst = shortfalls.max().item()
    if not math.isfinite(worst):
        context.add(name, "stock's logits are constant or not finite", passed=False)
        return

    allowed = allowed or _MAX_SHORTFALL[context.options.dtype]
    best_share = (shortfalls == 0).float().mean().item()
    text = (
        f"{best_share:.1%} of {len(shortfalls):,} tokens are stock's best. The worst is {worst:.2g} standard "
        f"deviations of the logits below it, and {allowed} is allowed."
    )
    context.add(name, text, passed=worst <= allowed, best_token_share=best_share, worst_shortfall=worst)


def _add_sampled(context: Context, name: str, replies: list[Reply], logits_of: LogitsOf) -> None:
    """The sum of the tokens' logits must be what draws from stock's distribution at temperature 1 would give."""
    excess = 0.0
    variance = 0.0
    for reply in replies:
        logits = logits_of(reply)
        ordered = logits.sort(dim=-1, descending=True).values
        probabilities = _nucleus(ordered.softmax(dim=-1), reply.request["top_p"])
        expected = (probabilities * ordered).sum(dim=-1)
        excess += (_chosen(logits, reply) - expected).sum().item()
        variance += (probabilities * (ordered - expected[:, None]).square()).sum().item()
    if not variance > 0:
        context.add(name, "stock's logits are constant or not finite", passed=False)
        return

    errors = abs(excess) / math.sqrt(variance)
    text = (
        f"The tokens' mean logit is {errors:.1f} standard errors from that of stock's distribution, "
        f"and {_MAX_STANDARD_ERRORS} is allowed."
    )
    context.add(name, text, passed=errors <= _MAX_STANDARD_ERRORS, standard_errors=errors)


def _chosen(logits: torch.Tensor, reply: Reply) -> torch.Tensor:
    """The logit of each of a reply's tokens."""
    return logits.gather(1, torch.tensor(reply.tokens, device=logits.device)[:, None])[:, 0]


def _nucleus(probabilities: torch.Tensor, top_p: float) -> torch.Tensor:
    """Apply `top_p` to rows of probabilities that are in descending order."""
    kept = probabilities * (probabilities.cumsum(dim=-1) - probabilities < top_p)
    return kept / kept.sum(dim=-1, keepdim=True)
