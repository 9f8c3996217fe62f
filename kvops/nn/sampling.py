"""`kvops.nn.sample`: the checked way into the engine's sampling kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvops import splitmix
from kvops.ops import checks
from kvops.ops.forward_only import forward_only
from kvops.ops.library import check_inputs, define, direct
from kvops.ops.sampling import sample as sampling

Integers = int | Sequence[int] | torch.Tensor
Floats = float | Sequence[float] | torch.Tensor

# By setting: whether it is an integer, a test of one value, and what that test expects.
SETTINGS: dict[str, tuple[bool, Callable[[Any], bool], str]] = {
    "seed": (True, lambda x: -(2**63) <= x < 2**64, "an integer of 64 bits"),
    "position": (True, lambda x: 0 <= x < 2**63, "at least 0"),
    "temperature": (False, lambda x: 0 <= x < math.inf, "a finite number from 0, which is greedy"),
    "top_k": (True, lambda x: x >= 0, "at least 1, or 0 for no limit"),
    "top_p": (False, lambda x: 0 < x <= 1, "more than 0, and at most 1, which is no limit"),
    "min_p": (False, lambda x: 0 <= x <= 1, "at most 1, and at least 0, which is no limit"),
}


def sample(
    logits: torch.Tensor,
    *,
    seed: Integers,
    position: Integers = 0,
    temperature: Floats = 1.0,
    top_k: Integers = 0,
    top_p: Floats = 1.0,
    min_p: Floats = 0.0,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Draw a token from each row of `logits`, in one launch and with no sort. It cannot be in a CUDA graph.

    Each setting is one number, or a list or tensor with one for each row. A tensor on a GPU is waited for.

        >>> kvops.nn.sample(torch.tensor([[0.0, 9.0, 1.0]]), seed=0, top_k=1)
        (tensor([1]), tensor([0.]))

    Args:
        logits: `[rows, vocab]`, of any float type.
        seed: with `position`, all that a row's random numbers depend on. With one seed for all rows,
            they also depend on the row.
        position: of the token in its text, so that each step draws anew.
        temperature: divides the logits. 0 is greedy, with log-probabilities as at 1.
        top_k, top_p, min_p: filters, in this order, after the temperature. Ties at an edge all stay.

    Returns:
        int64 tokens `[rows]`, and their fp32 log-probabilities after the temperature and the filters. That is
        NaN for a row with a NaN, or with nothing above -inf.
    """
    check_inputs(logits=logits)
    checks.check_axes("logits", logits, ("rows", "vocab"))
    checks.check_dtype("logits", logits.dtype, checks.FLOATS)
    if not 0 < logits.shape[1] < 2**31:
        raise ValueError(f"logits has {logits.shape[1]} tokens in a row: expected 1 to 2**31 - 1")
    settings = [seed, position, temperature, top_k, top_p, min_p]
    if direct(logits):
        return _run(logits, settings)
    tensors = [
        _as_tensor(x, is_integer) for x, (is_integer, _, _) in zip(settings, SETTINGS.values(), strict=True)
    ]
    tokens, logprobs = _operator(logits.detach(), tensors)
    return tokens, forward_only(logprobs, logits)


def _as_tensor(setting: Any, is_integer: bool) -> torch.Tensor:
    """A setting as the operator takes it, with all its bits. An integer's own type is kept, to be checked."""
    if isinstance(setting, torch.Tensor):
        return setting.detach()
    if not is_integer:
        return torch.tensor(setting, dtype=torch.float64, device="cpu")
    is_list = isinstance(setting, list | tuple | range)
    return torch.tensor([_signed(x) for x in setting] if is_list else _signed(setting), device="cpu")


def _signed(integer: Any) -> Any:
    """The int64 with the same bits, for a seed of 2**63 or more."""
    return integer - 2**64 if isinstance(integer, int) and 2**63 <= integer < 2**64 else integer


def _for_each_row(name: str, setting: Any, rows: int) -> list[Any]:
    """The checked values of one setting: a single one, or one for each row."""
    is_integer, holds, expected = SETTINGS[name]
    setting = setting.tolist() if hasattr(setting, "tolist") else setting
    values = list(setting) if isinstance(setting, list | tuple | range) else [setting]
    if len(values) != rows and isinstance(setting, list | tuple | range):
        raise ValueError(
            f"{name} has {len(values)} entries: expected a number, or one for each of {rows} rows"
        )
    for x in values:
        if isinstance(x, bool) or not isinstance(
            x, (int, np.integer) if is_integer else (int, float, np.number)
        ):
            raise TypeError(
                f"{name} has {x!r}: expected {'an integer' if is_integer else 'a number'}: {expected}"
            )
        if not holds(x):
            raise ValueError(f"{name} has {x}: expected {expected}")
    return values


def _run(logits: torch.Tensor, settings: Sequence[Any]) -> tuple[torch.Tensor, torch.Tensor]:
    """The eager `sample`, which is also the body of its torch.compile operator."""
    rows = len(logits)
    if logits.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError("sample takes its settings from the host, so a CUDA graph would repeat one draw")
    seeds, positions, *filters = (_for_each_row(*each, rows) for each in zip(SETTINGS, settings, strict=True))
    if not rows:
        return logits.new_empty(0, dtype=torch.int64), logits.new_empty(0, dtype=torch.float32)
    streams = splitmix.nth([int(x) % 2**64 for x in seeds], range(rows) if len(seeds) < rows else 0)
    samplings = [
        sampling.Sampling(temperature == 0, float(temperature) or 1.0, int(top_k), float(top_p), float(min_p))
        for temperature, top_k, top_p, min_p in zip(*(x * (rows // len(x)) for x in filters), strict=True)
    ]
    return sampling.sample(logits, range(rows), splitmix.nth(streams, positions), samplings)


_operator = define(
    "sample(Tensor logits, Tensor[] settings) -> (Tensor, Tensor)",
    _run,
    lambda logits, settings: (
        logits.new_empty(logits.shape[:1], dtype=torch.int64),
        logits.new_empty(logits.shape[:1], dtype=torch.float32),
    ),
)
