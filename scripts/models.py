"""Real models' shapes with random weights, for the benchmarks. Without a GPU they are tiny."""

import functools
from typing import Any

import torch
from harness import DEVICE, GPU
from transformers import AutoConfig, AutoModelForCausalLM

LLAMA_8B, QWEN_06B, LORA_1B = "Llama-3.1-8B", "Qwen3-0.6B", "Llama-3.2-1B with LoRA"
QWEN_8B = "Qwen3-8B"

FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
SHAPES = {
    LLAMA_8B: ("llama", (128256, 4096, 14336, 32, 32, 128)),
    QWEN_06B: ("qwen3", (151936, 1024, 3072, 28, 16, 128)),
    QWEN_8B: ("qwen3", (151936, 4096, 12288, 36, 32, 128)),
    LORA_1B: ("llama", (128256, 2048, 8192, 16, 32, 64)),
}
TINY = (256, 128, 64, 1, 16, 8)


@functools.lru_cache(maxsize=1)
def make_model(name: str) -> Any:
    kind, sizes = SHAPES[name]
    config = AutoConfig.for_model(
        kind,
        **dict(zip(FIELDS.split(), sizes if GPU else TINY, strict=True)),
        num_key_value_heads=8,
        max_position_embeddings=131072,
        eos_token_id=None,
        tie_word_embeddings=False,  # or the floor would leave out the output matrix
    )
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    if name == LORA_1B:
        from peft import LoraConfig, get_peft_model

        adapter = LoraConfig(
            r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM"
        )
        model = get_peft_model(model, adapter)
    return model.eval()
