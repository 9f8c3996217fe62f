"""Helpers for trials, which run a few tokens in several arrangements that should give the same logits.

packing.py decides a model's route by such trials.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from kvops.hf.model import internals
from kvops.hf.model.facts import has_active_dropout, vocabulary_size
from kvops.hf.model.types import UserModel
from kvops.hf.route.warning import quietly

Generate = Callable[..., Any]

# Limits on the logits' RMS difference divided by their standard deviation. Unrelated logits give 1.4.
FP32_TOLERANCE = 1e-3
ROUNDING_TOLERANCE = 1 / 3  # in 16 bits, pythia's differ from kernel to kernel by a tenth
_KEPT_OPTIONS = ("bos_token_id", "decoder_start_token_id", "pad_token_id", "transformers_version")


def some_tokens(model: UserModel, count: int) -> list[int]:
    """Token ids from the middle of the vocabulary, since special tokens lie at either end."""
    vocab = vocabulary_size(model)
    return [(vocab // 3 + 3 * i) % vocab for i in range(count)]


def tolerance(model: UserModel) -> float:
    """How far the logits of passes with different shapes may differ from rounding or dropout alone."""
    device = model.device
    rounds = torch.is_autocast_enabled(device.type) or any(x.itemsize < 4 for x in model.parameters())
    # torch may be set to round the operands of fp32 products: to TF32, or on a CPU with AMX to bf16.
    backend: Any = torch.backends.cuda if device.type == "cuda" else torch.backends.mkldnn
    rounds |= backend.matmul.fp32_precision in ("tf32", "bf16")
    return ROUNDING_TOLERANCE if rounds or has_active_dropout(model) else FP32_TOLERANCE


def agree(logits: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether the RMS difference of two logits tensors is within `tolerance` times `expected`'s deviation.

    Tokens that the model always masks do not count. A NaN where none is expected is a difference.
    """
    counted = expected.float().abs() < 1e4
    logits, expected = logits.float()[counted], expected.float()[counted]
    return not len(expected) or bool((logits - expected).square().mean().sqrt() <= tolerance * expected.std())


def generate_plainly(
    model: UserModel, generate: Generate, prompts: Sequence[Sequence[int]], **options: Any
) -> Any:
    """Call `generate` on `prompts` as a left-padded batch: greedy, unless `options` say otherwise.

    Of the model's generation config, only a few special token ids apply. No `FallbackWarning` is shown.
    """
    config, defaults = model.generation_config, internals.default_options(model)
    unset = [name for name, x in vars(config).items() if x is not None and not name.startswith("_")]
    plain = {name: defaults.get(name) for name in unset if name not in _KEPT_OPTIONS} | {"max_length": None}
    width, pad = max(map(len, prompts)), config.pad_token_id
    pad = pad if isinstance(pad, int) and 0 <= pad < vocabulary_size(model) else 0
    ids = torch.tensor([[pad] * (width - len(each)) + list(each) for each in prompts], device=model.device)
    mask = torch.tensor(
        [[0] * (width - len(each)) + [1] * len(each) for each in prompts], device=model.device
    )
    return quietly(generate, input_ids=ids, attention_mask=mask, **plain | options)


def stock_logits(
    model: UserModel, generate: Generate, prompts: Sequence[Sequence[int]], token: int
) -> torch.Tensor:
    """The logits, [2, vocab], that `generate` computes after the last of `prompts`, then after `token`."""
    found = []

    def record(input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found.append(scores[-1].clone())
        return torch.zeros_like(scores).index_fill_(1, input_ids.new_tensor([token % scores.shape[1]]), 1)

    generate_plainly(model, generate, prompts, max_new_tokens=2, logits_processor=[record])
    return torch.stack(found[:2])
