"""Real models' shapes with random weights, and a widened SmolLM2. Without a GPU the models are tiny."""

import copy
import functools
import tempfile
from typing import TYPE_CHECKING, Any, TypeAlias, Union

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedConfig, PreTrainedModel

from lib.harness import DEVICE, GPU

if TYPE_CHECKING:
    from peft import PeftModel

# A transformers model, or one wrapped with LoRA adapters.
Model: TypeAlias = Union[PreTrainedModel, "PeftModel"]

LLAMA_8B, QWEN_06B, LORA_1B = "Llama-3.1-8B", "Qwen3-0.6B", "Llama-3.2-1B with LoRA"
QWEN_8B, LLAMA_1B, DRAFT = "Qwen3-8B", "Llama-3.2-1B", "a 4-layer Llama"
LATENT, EXPERTS = "deepseek_v3", "qwen3_moe"
LLAMA_06B = "a Llama of Qwen3-0.6B's shape"
HYBRID_4B, EXPERTS_30B = "Qwen3.5-4B", "half of Qwen3-30B-A3B"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"  # the one model with trained weights

SIZE_FIELDS = "vocab_size hidden_size intermediate_size num_hidden_layers num_attention_heads head_dim"
# Each model's `model_type`, and its values for SIZE_FIELDS.
SHAPES = {
    LLAMA_8B: ("llama", (128256, 4096, 14336, 32, 32, 128)),
    QWEN_06B: ("qwen3", (151936, 1024, 3072, 28, 16, 128)),
    LLAMA_06B: ("llama", (151936, 1024, 3072, 28, 16, 128)),
    QWEN_8B: ("qwen3", (151936, 4096, 12288, 36, 32, 128)),
    LORA_1B: ("llama", (128256, 2048, 8192, 16, 32, 64)),
    LLAMA_1B: ("llama", (128256, 2048, 8192, 16, 32, 64)),
    DRAFT: ("llama", (128256, 1024, 4096, 4, 16, 64)),
    LATENT: ("deepseek_v3", (102400, 2048, 6144, 16, 16, 64)),
    EXPERTS: ("qwen3_moe", (50304, 2048, 8192, 8, 16, 128)),
    HYBRID_4B: ("qwen3_5_text", (248320, 2560, 9216, 32, 16, 256)),
    EXPERTS_30B: ("qwen3_moe", (151936, 2048, 6144, 24, 32, 128)),
}
TINY_SIZES = (256, 128, 64, 1, 16, 8)
_TINY_HYBRID = {} if GPU else {"num_hidden_layers": 2, "full_attention_interval": 2, "linear_key_head_dim": 8}
_MROPE = {
    "rope_theta": 1e7,
    "partial_rotary_factor": 0.25,
    "mrope_section": [11, 11, 10],
    "mrope_interleaved": True,
}
OVERRIDES: dict[str, dict[str, Any]] = {
    HYBRID_4B: {"num_key_value_heads": 4, "tie_word_embeddings": True, "rope_parameters": _MROPE}
    | _TINY_HYBRID,
    EXPERTS_30B: {"num_key_value_heads": 4, "num_experts": 128, "moe_intermediate_size": 768 if GPU else 8},
    LATENT: {"num_key_value_heads": 16, "q_lora_rank": None, "first_k_dense_replace": 16, "head_dim": 64},
    EXPERTS: {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 1024 if GPU else 8},
}


def size_fields(sizes: tuple[int, ...]) -> dict[str, Any]:
    """A decoder config's keyword arguments, from values for SIZE_FIELDS."""
    return dict(zip(SIZE_FIELDS.split(), sizes if GPU else TINY_SIZES, strict=True), num_key_value_heads=8)


def make_config(name: str) -> PreTrainedConfig:
    model_type, sizes = SHAPES[name]
    untied = {"tie_word_embeddings": False}  # or a floor would leave out the output matrix
    fields = copy.deepcopy(size_fields(sizes) | untied | OVERRIDES.get(name, {}))
    return AutoConfig.for_model(model_type, **fields, max_position_embeddings=131072, eos_token_id=None)


def make_model(name: str, dtype: torch.dtype = torch.bfloat16) -> Model:
    """A new model on the device, with the shape that SHAPES gives for `name` and seeded random weights."""
    torch.manual_seed(0)
    with DEVICE:
        model = AutoModelForCausalLM.from_config(make_config(name), dtype=dtype)
    return (with_lora(model) if name == LORA_1B else model).eval()


# Consecutive cases share one model.
cached_model = functools.lru_cache(maxsize=1)(make_model)


@torch.no_grad()
def widened_smollm2(times: int) -> PreTrainedModel:
    """A model that writes SmolLM2's text at a larger one's cost: 7.2 billion weights if `times` is 8.

    Each channel, head and neuron stands `times` times, and a linear layer averages over its copied inputs. A
    power of two divides exactly. Without a GPU the model is not widened, and keeps one layer.
    """
    options, times = ({}, times) if GPU else ({"num_hidden_layers": 1}, 1)
    small = AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.bfloat16, **options).to(DEVICE)
    config = copy.deepcopy(small.config)
    for name in ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"):
        setattr(config, name, times * getattr(config, name))
    config.tie_word_embeddings = False  # the head averages, and the embedding does not
    with DEVICE:
        wide = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    for name, module in wide.named_modules():
        for weight in module.parameters(recurse=False):
            source = small.get_submodule(name).weight
            weight.copy_(source.tile([a // b for a, b in zip(weight.shape, source.shape, strict=True)]))
            weight /= times if isinstance(module, torch.nn.Linear) else 1
    wide.generation_config = small.generation_config
    return wide


def kv_bytes_per_token(model: Model) -> int:
    """Bytes of one token's keys and values, over all layers of a model that has only full attention."""
    config = model.config
    return 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * model.dtype.itemsize


@torch.no_grad()
def stock_logits(model: Model, input_ids: list[int], answer: list[int], **inputs: Any) -> torch.Tensor:
    """The fp32 logits that predict each token of `answer`, [len(answer), vocab], from a plain forward pass.

    `input_ids` is the prompt, and `inputs` are its other inputs, such as pixel values.
    """
    ids = torch.tensor([input_ids + answer[:-1]], device=DEVICE)
    return model(input_ids=ids, **inputs, use_cache=False, logits_to_keep=len(answer)).logits[0].float()


def with_lora(model: PreTrainedModel) -> Model:
    """Adds unmerged adapters of rank 16 to every linear layer. They are random, so they change the output."""
    from peft import LoraConfig, get_peft_model

    adapter = LoraConfig(r=16, target_modules="all-linear", init_lora_weights=False, task_type="CAUSAL_LM")
    return get_peft_model(model, adapter).eval()


def in_nf4(model: PreTrainedModel) -> PreTrainedModel:
    """A copy in bitsandbytes' NF4. It goes through disk, since transformers quantizes only as it loads."""
    config = transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype=model.dtype,
    )
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map=DEVICE)
