"""LongRoPE (Phi-3) for a packed batch, in which short and long sequences need different frequencies.

transformers picks one set of frequencies for the whole batch, by its longest row. Here each token picks its
own: a token of a sequence that is past the threshold is given the position `~p`, which is negative.
"""

import functools

import torch
from torch.nn import Module
from transformers import PreTrainedModel

from kvops.hf.layers import probes
from kvops.hf.layers.forwards import AnyModule, Forward
from kvops.hf.layers.tracing import in_full_precision
from kvops.hf.model import facts
from kvops.hf.model.unsupported import Unsupported

Frequencies = tuple[tuple[float, ...], ...]  # the inverse frequencies for short sequences, and for long ones


def long_rope_forwards(model: PreTrainedModel) -> dict[Module, Forward]:
    """A per-token forward for each LongRoPE rotary embedding. Empty if the model has none."""
    if (limit := facts.long_rope_threshold(model)) is None:
        return {}
    rotaries = [x for x in model.modules() if vars(x).get("rope_type") == "longrope"]
    return {rotary: _checked_forward(rotary, limit) for rotary in rotaries}


@in_full_precision
def _checked_forward(rotary: AnyModule, limit: int) -> Forward:
    """Builds the per-token forward for `rotary`, whose frequencies change past `limit` tokens.

    A CPU copy of the module runs just below and just above the limit, which gives both sets of frequencies.
    Raises `Unsupported` if the module is patched, or if the new forward does not give the same cos and sin.
    """
    x, short = torch.zeros(1, device="cpu"), torch.arange(limit, device="cpu")[None, -4:]
    frequencies, expected = [], []
    for positions in (short, short + 1):
        buffers = {name: y.to("cpu", copy=True) for name, y in rotary._buffers.items()}
        on_cpu = probes.probe_copy(rotary, _buffers=buffers)
        vars(on_cpu).pop("long_inv_freq", None)
        expected.append(torch.cat(type(rotary).forward(on_cpu, x, positions)))
        frequencies.append(tuple(on_cpu.inv_freq.tolist()))
    forward = functools.partial(_per_token_cos_sin, tuple(frequencies))
    found = [torch.cat(forward(rotary, x, positions)) for positions in (short, ~(short + 1))]
    if "forward" in vars(rotary) or not torch.allclose(torch.cat(found), torch.cat(expected), atol=1e-3):
        raise Unsupported("the model's RoPE follows the longest row")
    _frequency_table(tuple(frequencies), rotary.inv_freq.device)  # before any capture
    return forward


@functools.cache
def _frequency_table(frequencies: Frequencies, device: torch.device) -> torch.Tensor:
    """The frequencies as a [2, rotary / 2] tensor. It is cached for good, since CUDA graphs point to it."""
    with torch.inference_mode(False):
        return torch.tensor(frequencies, dtype=torch.float32, device=device)


def _per_token_cos_sin(
    frequencies: Frequencies, rotary: AnyModule, x: torch.Tensor, position_ids: torch.Tensor
) -> tuple[torch.Tensor, ...]:
    """The rotary embedding's forward: cos and sin, [batch, tokens, rotary], in the dtype of `x`.

    `position_ids` is [batch, tokens]. A negative `~p` means position `p` with the long frequencies.
    """
    (short, long), position = _frequency_table(frequencies, x.device), position_ids[..., None]
    angles = torch.where(position < 0, ~position * long, position * short).repeat(1, 1, 2)
    return tuple((y * rotary.attention_scaling).to(x.dtype) for y in (angles.cos(), angles.sin()))
