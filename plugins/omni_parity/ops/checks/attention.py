"""Attention as a correct device without a fused kernel computes it. Its error is the yardstick for that op."""

import torch
from torch import Tensor


def unfused_attention(
    dtype: torch.dtype,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`scaled_dot_product_attention` on tensors of higher precision, with each part's result rounded to `dtype`."""

    def rounded(tensor: Tensor) -> Tensor:
        return tensor.to(dtype).to(query.dtype)

    if enable_gqa:
        key = key.repeat_interleave(query.shape[-3] // key.shape[-3], -3)
        value = value.repeat_interleave(query.shape[-3] // value.shape[-3], -3)
    if scale is None:
        scale = query.shape[-1] ** -0.5
    scores = rounded(rounded(query @ key.mT) * scale)
    if is_causal:
        attn_mask = torch.ones(scores.shape[-2:], dtype=torch.bool).tril()
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        scores = scores.masked_fill(~attn_mask, -torch.inf)
    elif attn_mask is not None:
        scores = rounded(scores + attn_mask)
    weights = scores.softmax(-1).nan_to_num()  # a row that is masked whole gives zeros
    return rounded(rounded(weights) @ value)
