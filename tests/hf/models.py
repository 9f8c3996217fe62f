"""Tiny models with random weights, large enough that attention is far from uniform."""

import functools

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.helpers import DEVICE

VOCAB = 99
BASE = {
    "vocab_size": VOCAB,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 512,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": None,
}
GQA = {"num_key_value_heads": 2}
WIDE = GQA | {"head_dim": 16}
SLIDING = {"sliding_window": 4}
MIXED = SLIDING | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}

CONFIGS = {
    "llama": GQA,
    "qwen2": GQA,
    "qwen3": WIDE,
    "mistral": GQA | SLIDING,
    "mixtral": GQA | EXPERTS,
    "gemma": WIDE,
    "gemma2": WIDE | SLIDING | {"attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": WIDE | MIXED | {"query_pre_attn_scalar": 8},
    "gpt_oss": WIDE | SLIDING | EXPERTS,
    "gpt2": {},
    "gpt_neox": {},
    "smollm3": GQA,
    "phi": GQA,
    "phi3": GQA,
    "olmo2": GQA,
    "granite": GQA | {"attention_multiplier": 0.6},
    "exaone4": GQA | MIXED,  # its full layers have norms of q and k, but no RoPE
    "cohere2": GQA | MIXED,
    "starcoder2": GQA | SLIDING,
    "phimoe": GQA | SLIDING | EXPERTS,
    "qwen3_moe": WIDE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gemma3n_text": WIDE
    | SLIDING
    | {
        "num_hidden_layers": 4,
        "layer_types": MIXED["layer_types"] * 2,
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": VOCAB,
        "hidden_size_per_layer_input": 8,
        "laurel_rank": 4,
        "activation_sparsity_pattern": [0.5, 0.0, 0.0, 0.0],
    },
    "deepseek_v3": {
        "num_key_value_heads": 4,
        "kv_lora_rank": 16,
        "q_lora_rank": 16,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 16,
        "v_head_dim": 12,
        "first_k_dense_replace": 2,
    },
    "lfm2": GQA | {"layer_types": ["conv", "full_attention"]},
    "llama4_text": WIDE
    | EXPERTS
    | {"attention_chunk_size": 4, "intermediate_size_mlp": 48, "no_rope_layers": [1, 0]},
    "diffllama": GQA,
    "bloom": {},
    "openai-gpt": {},
}
FALL_BACK = ["diffllama", "llama4_text", "bloom"]
NO_GRAPH = [*FALL_BACK, "lfm2", "openai-gpt", "phimoe"]


def randomized(model, norms=True):
    generator, for_norms = torch.Generator().manual_seed(0), torch.Generator().manual_seed(1)
    for name, parameter in model.named_parameters():
        if "norm" not in name and "ln_" not in name:
            parameter.data = torch.randn(parameter.shape, generator=generator) * (
                0.15 if "sinks" not in name else 1
            )
        elif norms:
            parameter.data += torch.randn(parameter.shape, generator=for_norms) * 0.15
    return model.eval().requires_grad_(False).to(DEVICE)


@functools.cache
def tiny(name, attention="eager", **changes):
    config = AutoConfig.for_model(name, **BASE | CONFIGS[name] | changes)
    return randomized(AutoModelForCausalLM.from_config(config, attn_implementation=attention))


def prompt(padded=False, batch=2, tokens=7):
    ids = torch.randint(2, VOCAB, (batch, tokens), generator=torch.Generator().manual_seed(tokens))
    mask = torch.ones_like(ids)
    if padded:
        ids[-1, :3] = mask[-1, :3] = 0
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}
