"""vLLM on a model's shape, with its defaults and random weights. Set VLLM_ENABLE_V1_MULTIPROCESSING=0."""

import tempfile
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lib.engines import SAMPLING, Generate, Tokens

Pairs = list[tuple[list[int], list[int]]]  # (context, continuation), as token ids
Scorer = Callable[[Pairs], list[list[float]]]  # gives the log-probability of each continuation's tokens

HYBRID_OPTIONS = {
    "language_model_only": True,
    "gdn_prefill_backend": "triton",
    "mamba_ssm_cache_dtype": "float32",  # as transformers and kvops keep the recurrent state
    "enable_prefix_caching": True,
}


def _start_vllm(config: PreTrainedConfig, cache_bytes: int) -> Any:
    """A `vllm.LLM` with a KV cache of `cache_bytes`, and weights drawn as transformers initializes them."""
    from vllm import LLM

    options: dict[str, Any] = {"max_model_len": 4096, "max_num_seqs": 256, "gpu_memory_utilization": 0.05}
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    if config.model_type == "qwen3_5_text":  # vLLM loads only the multimodal model, so add a vision tower
        vision = {"depth": 1, "out_hidden_size": config.hidden_size}
        config = AutoConfig.for_model(
            "qwen3_5", text_config=config, vision_config=vision, tie_word_embeddings=True
        )
        architecture, options = "Qwen3_5ForConditionalGeneration", options | HYBRID_OPTIONS
    config.architectures = [architecture]
    config.save_pretrained(folder := tempfile.mkdtemp())
    llm = LLM(
        folder,
        load_format="dummy",
        dtype="bfloat16",
        skip_tokenizer_init=True,
        kv_cache_memory_bytes=cache_bytes,
        **options,
    )
    llm.apply_model(lambda x: [len(w.data.normal_(1 * (w.dim() == 1), 0.02)) for w in x.parameters()])
    return llm


def via_vllm(config: PreTrainedConfig) -> Generate:
    """Starts vLLM, to sample each answer to its stated length."""
    from vllm import SamplingParams

    llm = _start_vllm(config, 30 << 30)

    def generate(prompts: Tokens, lengths: list[int]) -> Tokens:
        shared = {"temperature": SAMPLING["temperature"], "ignore_eos": True, "detokenize": False}
        params = [SamplingParams(max_tokens=n, **shared) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return generate


def vllm_scorer(config: PreTrainedConfig) -> Scorer:
    """Starts vLLM, to score continuations through `prompt_logprobs`."""
    from vllm import SamplingParams

    llm = _start_vllm(config, 16 << 30)

    def score(pairs: Pairs) -> list[list[float]]:
        prompts = [{"prompt_token_ids": context + choice} for context, choice in pairs]
        params = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        outputs = llm.generate(prompts, params, use_tqdm=False)
        return [
            [output.prompt_logprobs[i][token].logprob for i, token in enumerate(choice, len(context))]
            for output, (context, choice) in zip(outputs, pairs, strict=True)
        ]

    return score
