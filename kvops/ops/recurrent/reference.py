"""The recurrent layers in plain torch: the back end where Triton cannot run.

Nothing here checks an argument.
"""

import torch

from kvops.formats.recurrent import LOG_TOKENS, ScanSlot, places


def convolve(
    x: torch.Tensor, before: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, silu: bool
) -> torch.Tensor:
    """The causal conv1d of `x` [tokens, channels], after `before` [width - 1, channels], in fp32."""
    inputs = torch.cat([before, x])
    y = (inputs.float().unfold(0, weight.shape[1], 1) * weight).sum(2) + (0 if bias is None else bias)
    return torch.nn.functional.silu(y) if silu else y


def last_inputs(ring: torch.Tensor, length: int, count: int) -> torch.Tensor:
    """A convolution's `count` inputs before position `length`, [count, channels]. Those before 0 are 0."""
    inputs = ring[places(max(length - count, 0), length, len(ring))]
    return torch.nn.functional.pad(inputs, (0, 0, count - len(inputs), 0))


def state_after(slot: ScanSlot, length: int) -> torch.Tensor:
    """A scan's matrices after `length` tokens, [heads, value_dim, key_dim]: those stored, then the log."""
    logged = places(int(slot.folded[0, 0]), length, LOG_TOKENS)
    keys = slot.keys[:, logged].repeat_interleave(len(slot.state) // len(slot.keys), 0).float()
    # How far all after it decays the stored state, and each logged token's update.
    weights = (
        torch.nn.functional.pad(slot.decays[:, logged], (0, 1)).flip(1).cumsum(1).flip(1).exp()[..., None]
    )
    added = (slot.updates[:, logged] * weights[:, 1:])[..., None] * keys[:, :, None]
    return slot.state * weights[:, :1] + added.sum(1)  # a matmul might round to TF32, or under autocast


def selective_scan(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    state: torch.Tensor,
    beta: torch.Tensor | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The recurrence `S = exp(g) * S + u k^T`, `y = S q` over one sequence, a token at a time, in fp32.

    `q` and `k` are [tokens, key_heads, key_dim], `v` and the results y and u [tokens, heads, value_dim], and
    `g` and `beta` [tokens, heads]. `state` [heads, value_dim, key_dim] is updated in place. The update u is
    `v`, as in Mamba 2, or with `beta` the delta rule's `beta * (v - S k)`.
    """
    q, k = (x.repeat_interleave(len(state) // x.shape[1], 1)[:, :, None] for x in (q, k))
    results, updates = [], []
    for i, decay in enumerate(g.exp()):
        state *= decay[:, None, None]
        u = v[i] if beta is None else beta[i, :, None] * (v[i] - (state * k[i]).sum(2))
        state += u[..., None] * k[i]
        results.append((state * q[i]).sum(2))
        updates.append(u)
    return torch.stack(results), torch.stack(updates)


def gated_delta_rule(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    state: torch.Tensor,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The gated delta rule: `selective_scan` with `beta`, on L2-normalized q and k, and q / sqrt(key_dim).

    The updates that it returns go with the keys as they were given.
    """
    q_scale, k_scale = ((x.square().sum(2, keepdim=True) + 1e-6).rsqrt() for x in (q, k))
    y, u = selective_scan(q * q_scale * q.shape[2] ** -0.5, k * k_scale, v, g, state, beta)
    return y, u * k_scale.repeat_interleave(v.shape[1] // k.shape[1], 1)
