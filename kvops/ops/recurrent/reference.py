"""The recurrent layers in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import torch


def convolve(
    x: torch.Tensor, state: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, silu: bool
) -> torch.Tensor:
    """Of one sequence, [tokens, channels], in fp32. It updates `state`, the `width - 1` inputs before."""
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
    """Of one sequence, [tokens, heads, dim], in fp32. It updates `state`, [heads, value_dim, key_dim].

    With `beta`, a token writes that share of the state's error for its key, in place of its value.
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
    q, k = (x * (x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    return selective_scan(q * q.shape[2] ** -0.5, k, v, g, state, beta)
