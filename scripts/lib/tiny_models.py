"""Any architecture of transformers, shrunk from its default config, with random weights."""

import copy
import dataclasses
from typing import Any

import torch
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

VOCAB, MAX_PARAMETERS = 128, 20_000_000
SLOWER_DECAY = 6.0  # taken from the log of a state's rate of decay, so that it lasts for tens of tokens
# The tiny value for each config field that sets a size, whatever an architecture calls the field.
_NAMES_BY_SIZE = {
    1: "n_group topk_group num_expert_group n_groups mamba_n_groups mamba_ngroups first_k_dense_replace "
    "n_shared_experts",
    2: """num_key_value_heads num_kv_heads num_experts_per_tok num_experts_per_token moe_k moe_topk
        linear_num_key_heads num_kv_shared_layers num_query_groups swa_num_key_value_heads attn_layer_period
        zero_expert_num full_attention_interval sliding_window_pattern _sliding_window_pattern depth
        index_n_heads indexer_n_heads o_groups num_dense_layers layer_group_size index_num_heads""",
    4: """num_attention_heads num_heads n_head n_heads attention_heads decoder_attention_heads
        encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts
        linear_num_value_heads linear_num_heads swa_num_attention_heads laurel_rank hc_lowrank
        mamba_dt_rank time_step_rank adapter_rank n_mamba_heads
        num_hidden_layers num_layers n_layer n_layers decoder_layers encoder_layers num_decoder_layers""",
    6: "sliding_window sliding_window_size window_size attention_window_size attention_chunk_size",
    8: """qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_d_state ssm_state_size state_size
        chunk_size mamba_chunk_size hidden_size_per_layer_input local_attention block_multiple_of""",
    16: """head_dim global_head_dim swa_head_dim qk_nope_head_dim v_head_dim kv_channels d_kv linear_head_dim
        linear_key_head_dim linear_value_head_dim mamba_d_head mamba_head_dim index_head_dim indexer_head_dim
        query_pre_attn_scalar""",
    32: """kv_lora_rank q_lora_rank o_lora_rank intermediate_size moe_intermediate_size ffn_dim
        ffn_hidden_size
        shared_expert_intermediate_size shared_experts_intermediate_size shared_intermediate_size d_ff dff
        moe_shared_expert_intermediate_size dense_intermediate_size intermediate_size_mlp decoder_ffn_dim
        encoder_ffn_dim expert_ffn_hidden_size first_dense_intermediate_size mlp_only_intermediate_size""",
    64: """hidden_size d_model n_embd emb_dim embedding_size word_embed_proj_dim lru_width out_hidden_size
        input_embedding_size output_embedding_size ple_embed_dim""",
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size unpadded_vocab_size mamba_d_ssm",
    256: "max_position_embeddings n_positions max_seq_len ngram_vocab_size_base",
}
SIZES = {name: size for size, names in _NAMES_BY_SIZE.items() for name in names.split()}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": None}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_SHARED_KEYS = {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
# More fields for the model types whose shrunk config would be inconsistent, or have no attention layer.
OVERRIDES: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "granitemoehybrid": _HYBRID | {"position_embedding_type": "rope"},
    "jamba": {"attn_layer_offset": 1, "use_mamba_kernels": False},
    "kimi_linear": _HYBRID,
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "olmo_hybrid": _HYBRID,
    "qwen2_vl_text": _MROPE,
    "qwen2_5_vl_text": _MROPE,
    "gemma4_text": _SHARED_KEYS,
    "gemma4_unified_text": _SHARED_KEYS,
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "mamba2": {"num_heads": 8},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
    "zamba": {"attn_layer_offset": 1, "num_hidden_layers": 7, "use_mamba_kernels": False},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "use_mamba_kernels": False},
}


def tiny_config(name: str, **changes: Any) -> PreTrainedConfig:
    """A tiny config for the model type `name`. In `changes`, a sub-config's fields go in a dict."""
    vision: dict[str, Any] = {"vision_config": {}} if name == "gemma4" else {}  # no tower by default
    return _shrunk(CONFIG_MAPPING[name](**vision), changes)


def _shrunk(default: PreTrainedConfig, changes: dict[str, Any]) -> PreTrainedConfig:
    """A config like `default` with every size field made tiny, in sub-configs too, and then `changes` set."""
    config_class = type(default)
    fields = {field.name for field in dataclasses.fields(config_class)}
    values: dict[str, Any] = {
        name: SIZES[name] for name in fields & SIZES.keys() if vars(default).get(name) != 0
    }
    values |= {name: token for name, token in TOKENS.items() if name in fields}
    if "is_decoder" in fields:
        values["is_decoder"] = True
    if "kv_lora_rank" in fields:  # latent attention gives every head its keys, and RoPE its own width
        values["num_key_value_heads"] = SIZES["num_attention_heads"]
        values |= {"head_dim": SIZES["qk_rope_head_dim"]} if "head_dim" in fields else {}
    for name, inner in vars(default).items():
        if isinstance(inner, PreTrainedConfig):
            values[name] = _shrunk(inner, changes.get(name, {}))
    top_level = {name: x for name, x in changes.items() if not isinstance(values.get(name), PreTrainedConfig)}
    return config_class(**values | copy.deepcopy(OVERRIDES.get(default.model_type, {})) | top_level)


def tiny_model(
    config: PreTrainedConfig, auto: Any = AutoModelForCausalLM, attention: str | None = "eager"
) -> PreTrainedModel:
    """A frozen fp32 model with seeded random weights, built by the Auto class `auto`.

    With the stock initialisers a wrong cache would go unnoticed: attention is nearly uniform, and a recurrent
    state may forget within a token. So the matrices are drawn wide, and states decay slowly.
    """
    with torch.device("meta"):
        count = auto.from_config(config, attn_implementation=attention).num_parameters()
    if count > MAX_PARAMETERS:
        raise ValueError(f"it still has {count} parameters")
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        model = auto.from_config(config, attn_implementation=attention, dtype=torch.float32)
        for name, parameter in model.named_parameters():
            noise = torch.randn_like(parameter) * 0.15
            is_matrix = parameter.ndim > 1 and "A_log" not in name
            parameter.data = noise if is_matrix else parameter.data + noise - SLOWER_DECAY * ("A_log" in name)
    return model.eval().requires_grad_(False)
