"""The recurrent layers in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import torch


def convolve(
    x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, silu: bool
) -> torch.Tensor:
    """The causal depthwise conv1d of one sequence, `x` [tokens, channels], in fp32.

    `state` [width - 1, channels] holds the inputs before `x`, and is updated in place.
    """
    inputs = torch.cat([state, x])
    state.copy_(inputs[len(x) :])
    y = (inputs.float().unfold(0, weight.shape[1], 1) * weight).sum(2) + (0 if bias is None else bias)
    return torch.nn.functional.silu(y) if silu else y


def selective_scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    state: torch.Tensor,
    beta: torch.Tensor | None = None,
) -> torch.Tensor:
    """The recurrence `S = exp(g) * S + u k^T`, `y = S q` over one sequence, a token at a time, in fp32.

    `q` and `k` are [tokens, key_heads, key_dim], `v` and the result [tokens, heads, value_dim], and `g` and
    `beta` [tokens, heads]. `state` [heads, value_dim, key_dim] is updated in place. The update u is `v`, as
    in Mamba 2, or with `beta` the delta rule's `beta * (v - S k)`.
    """
    q, k = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    results = []
    for i, decay in enumerate(g.exp()):
        state *= decay[:, None, None]
        u = v[i] if beta is None else beta[i, :, None] * (v[i] - (state * k[i]).sum(2))
        state += u[..., None] * k[i]
        results.append((state * q[i]).sum(2))
    return torch.stack(results)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> torch.Tensor:
    """The gated delta rule: `selective_scan` with `beta`, on L2-normalized q and k, and q / sqrt(key_dim)."""
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return selective_scan(q * q.shape[2] ** -0.5, k, v, g, state, beta)
