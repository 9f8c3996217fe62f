"""What makes two models the same for a file of prefixes, in any process and on any device.

A `Snapshot` cannot say, since it holds addresses. Files store an identity, so its formulas are fixed.
"""

import importlib.metadata
import types
import zlib
from collections.abc import Iterator
from typing import Any

import torch
from transformers import PreTrainedConfig, PreTrainedModel

from kvops import torch_internals
from kvops.hf.model.internals import NOT_FOR_KEYS
from kvops.hf.model.snapshot import are_plain
from kvops.hf.model.weights import checksum

COLUMNS = 509  # in which a computed buffer is summed
TOLERANCE = 1e-5  # for such a buffer, such as `inv_freq`: devices round `pow` and `cos` differently


def identity_of(model: PreTrainedModel) -> dict[str, Any]:
    """JSON that describes the model's weights, buffers, adapters and configuration."""
    stored, settings, computed = model.state_dict(keep_vars=True), dict[str, str](), dict[str, Any]()
    in_checkpoint = set(map(id, stored.values()))
    for prefix, module in model.named_modules(prefix="model"):
        settings[prefix] = type(module).__name__
        for name, x in [*_attributes(module, prefix), *module.named_buffers(prefix, recurse=False)]:
            if not isinstance(x, torch.Tensor):
                settings[name] = x
            elif id(x) not in in_checkpoint:
                computed[name] = _column_means(x)
    weights = {name: _digest(x) for name, x in stored.items() if isinstance(x, torch.Tensor)}
    versions = [
        importlib.metadata.version(name)
        for name in ("transformers", *["peft"] * hasattr(model, "peft_config"))
    ]
    return {"weights": weights, "computed": computed, "settings": settings, "versions": versions}


def difference(saved: dict[str, Any], ours: dict[str, Any]) -> str | None:
    """The first way in which the model of the identity `saved` was not that of `ours`, or None.

    Across versions of the libraries, a setting that only one has is taken as new or gone, and not as changed.
    """
    for name in [
        x for x in ours["weights"] | saved["weights"] if saved["weights"].get(x) != ours["weights"].get(x)
    ]:
        return f"other weights or adapters ({name})"
    for kind in ("settings", "computed"):
        for name in ours[kind] | saved[kind]:
            before, now = saved[kind].get(name), ours[kind].get(name)
            if before is None or now is None:
                differs = saved["versions"] == ours["versions"]
            else:
                differs = before != now if kind == "settings" else not _are_close(before, now)
            if differs and kind == "settings":
                return f"another configuration ({name} was {before} and is {now})"
            if differs:
                return f"other buffers ({name})"
    return None


def _attributes(owner: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """A module's or a config's tensors, and as text its settings, each by its full name."""
    is_model = isinstance(owner, PreTrainedModel)  # whose flags, names and lists say how it was loaded
    for name, x in vars(owner).items():
        if name in NOT_FOR_KEYS or name in torch_internals.MODULE_STATE:
            continue
        if isinstance(x, PreTrainedConfig):
            if not isinstance(owner, torch.nn.Module) or is_model:  # layers share their model's
                yield from _attributes(x, f"{prefix}.{name}")
        elif isinstance(x, torch.Tensor):
            yield f"{prefix}.{name}", x
        elif (text := _as_text(x)) is not None and (type(x) in (int, float) or not is_model):
            yield f"{prefix}.{name}", text


def _as_text(x: Any) -> str | None:
    """A setting as text, in which a tuple is a list and 2.0 is 2. None if `x` is no setting."""
    if isinstance(x, types.FunctionType | types.BuiltinFunctionType):
        return x.__name__
    if isinstance(x, list | tuple | set | dict):
        parts = [
            _as_text(each) for each in ([(str(k), v) for k, v in x.items()] if isinstance(x, dict) else x)
        ]
        texts = [part for part in parts if part is not None]
        return f"[{', '.join(sorted(texts) if isinstance(x, set | dict) else texts)}]"
    return str(x).removesuffix(".0") if are_plain([x]) and not isinstance(x, torch.device) else None


def _digest(x: torch.Tensor) -> str:
    """Of a stored tensor's type, shape and bits. A quantized or distributed one is its inner tensors."""
    if inner := [each for each in torch_internals.wrapped_tensors(x) if isinstance(each, torch.Tensor)]:
        return " ".join(map(_digest, inner))
    with torch_internals.as_plain_tensors():
        plain = x.detach().as_subclass(torch.Tensor).contiguous()
    # `checksum` sums an unaligned tensor by bytes, and not by words.
    aligned = plain.clone() if plain.storage_offset() else plain
    return f"{zlib.crc32(f'{x.dtype} {list(x.shape)}'.encode()):08x}{checksum([aligned]) % 2**64:016x}"


def _column_means(x: torch.Tensor) -> list[float]:
    flat = x.detach().cpu().flatten().double().nan_to_num(0, 1e30, -1e30)
    padded = torch.nn.functional.pad(flat, (0, -len(flat) % COLUMNS))
    return (flat if len(flat) <= COLUMNS else padded.view(-1, COLUMNS).mean(0)).tolist()


def _are_close(a: list[float], b: list[float]) -> bool:
    """A small buffer is compared element by element. In a large one's means, signs may have cancelled."""
    floor = TOLERANCE * (len(a) == COLUMNS)
    return len(a) == len(b) and all(
        abs(x - y) <= TOLERANCE * abs(x) + floor for x, y in zip(a, b, strict=True)
    )
