"""Holds any `RecurrentKernels` to the formulas, in float64 and a sequence at a time."""

import numpy as np
import torch

from omni_core import StateSlots

# Key heads, heads, key size, value size, decays for each head, and whether there is a beta.
CASES = {
    "gated delta": (1, 2, 24, 20, 1, True),
    "kimi": (2, 2, 8, 16, 8, True),
    "mamba-2": (1, 3, 16, 8, 1, False),
    "mamba": (1, 3, 4, 1, 4, False),
}


def check_recurrent_kernels(make_kernels, case, lengths, value_size=None):
    """Span `i` reads slot `i`. The states after its third token and its last are kept."""
    torch.manual_seed(0)
    key_heads, heads, key_size, own_value_size, decays, has_beta = CASES[case]
    value_size = value_size or own_value_size
    count = sum(lengths)
    spans = np.repeat(np.arange(len(lengths)), lengths)
    places = np.concatenate([np.arange(length) for length in lengths])
    is_kept = (places == 2) | (places == np.array(lengths)[spans] - 1)
    nowhere = len(lengths) + count
    targets = np.where(is_kept, len(lengths) + np.arange(count), nowhere)
    columns = np.stack([spans, places, np.array(lengths)[spans] * (places == 0), targets])
    kernels, slots = make_kernels(columns), StateSlots(*torch.from_numpy(columns))

    def compare(op, inputs, shape, step):
        before = torch.randn(nowhere + 1, *shape)
        states, expected_states, expected = before.clone(), before.double(), []
        for token in range(count):
            if not places[token]:
                state = before[spans[token]].double()
            output, state = step(token, state)
            expected.append(output)
            expected_states[targets[token]] = state
        torch.testing.assert_close(op(*inputs, states, slots), torch.stack(expected).float(), rtol=1e-4, atol=1e-4)
        torch.testing.assert_close(states[:-1], expected_states[:-1].float(), rtol=1e-4, atol=1e-4)

    def convolve(token, state):
        window = torch.cat([state, x[token, None]])
        return (window * weight.T).sum(0), window[1:]

    def recur(token, state):
        own_query, own_key = (each[token].double().repeat_interleave(heads // key_heads, 0) for each in (query, key))
        state = state * decay[token, :, :, None].exp()
        change = value[token].double()
        if has_beta:
            change = beta[token, :, None] * (change - torch.einsum("hk,hkv->hv", own_key, state))
        state = state + torch.einsum("hk,hv->hkv", own_key, change)
        return torch.einsum("hk,hkv->hv", own_query, state), state

    x, weight = torch.randn(70, count).T, torch.randn(70, heads + 1)
    compare(kernels.convolve, [x, weight], (heads, 70), convolve)
    query, key = torch.nn.functional.normalize(torch.randn(2, count, key_heads, key_size), dim=-1)
    value, decay = torch.randn(count, heads, value_size), -3 * torch.rand(count, heads, decays) ** 4
    beta = torch.rand(count, heads) if has_beta else None
    compare(kernels.recur, [query, key, value, decay, beta], (heads, key_size, value_size), recur)
