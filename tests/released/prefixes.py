"""The files of prefixes that every release must open. Run with a release's kvops, this writes its fixtures:

PYTHONPATH=<a checkout of that release> python tests/released/prefixes.py tests/released/prefixes_<n>
"""

import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import kvops.hf

DTYPES, WINDOWS, TEXT = (
    ["bfloat16", "float8_e4m3fn", "int8", "int4"],
    [None, 8],
    [i * 7 % 50 for i in range(161)],
)
SIZES = {"vocab_size": 50, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "head_dim": 8}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 1, "eos_token_id": None, "bos_token_id": 1}
LINEAR = {f"linear_{name}": 8 for name in ("key_head_dim", "value_head_dim")}
LINEAR |= {"linear_num_key_heads": 1, "linear_num_value_heads": 2}
MODELS = {"llama": {}, "qwen3_5_text": LINEAR | {"layer_types": ["linear_attention", "full_attention"]}}


def numbers(count, salt):
    """Numbers that differ everywhere, and need no seed."""
    return (torch.arange(count) ** 2 * 37 + salt * 11) % 101 / 128 - 0.375


def filled(dtype, device="cpu"):
    cache = kvops.PagedCache(2, window=WINDOWS, dtype=dtype, device=device)
    with cache.step([sequence := cache.sequence()], len(TEXT)):
        for layer in range(2):
            x = numbers(len(TEXT) * 12, layer).view(1, 1, -1, 12).to(device, torch.bfloat16)
            cache.append(layer, *x.split([8, 4], 3))
    sequence.remember(TEXT)
    return cache


def model_of(name):
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(name, **SIZES | MODELS[name])).eval()
    for key, x in model.named_parameters():
        x.data = numbers(x.numel(), len(key)).view(x.shape) + (x.ndim == 1)
    return model


if __name__ == "__main__":
    for dtype in DTYPES:
        filled(dtype).save(Path(sys.argv[1], f"{dtype}.kv"))
    for name in MODELS:
        cache = kvops.hf.PagedCache(model := model_of(name))
        kvops.hf.generate_batch(model, [TEXT[:40]], max_new_tokens=5, cache=cache, drafts=False)
        cache.save(Path(sys.argv[1], f"{name}.kv"))
