"""vLLM on a model's shape, with its defaults and random weights. Set VLLM_ENABLE_V1_MULTIPROCESSING=0."""

import tempfile
from collections.abc import Callable
from typing import Any

from bench_batch import SAMPLING
from transformers import AutoConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

Tokens = list[list[int]]
Answer = Callable[[Tokens, list[int]], Tokens]  # from prompts and lengths, the answers
Pairs = list[tuple[list[int], list[int]]]
Scorer = Callable[[Pairs], list[list[float]]]

FLAG_HELP = "run it too. Set VLLM_ENABLE_V1_MULTIPROCESSING=0"
HYBRID = {
    "language_model_only": True,
    "gdn_prefill_backend": "triton",
    "mamba_ssm_cache_dtype": "float32",  # as transformers and kvops keep it
    "enable_prefix_caching": True,
}


def _started(config: Any, cache_bytes: int) -> Any:
    from vllm import LLM

    options: dict[str, Any] = {"max_model_len": 4096, "max_num_seqs": 256, "gpu_memory_utilization": 0.05}
    architecture = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
    if config.model_type == "qwen3_5_text":  # vLLM loads only the whole model
        vision = {"depth": 1, "out_hidden_size": config.hidden_size}
        config = AutoConfig.for_model(
            "qwen3_5", text_config=config, vision_config=vision, tie_word_embeddings=True
        )
        architecture, options = "Qwen3_5ForConditionalGeneration", options | HYBRID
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


def by_vllm(config: Any, cache_bytes: int) -> Answer:
    from vllm import SamplingParams

    llm = _started(config, cache_bytes)

    def answer(prompts: Tokens, lengths: list[int]) -> Tokens:
        shared = {"temperature": SAMPLING["temperature"], "ignore_eos": True, "detokenize": False}
        each = [SamplingParams(max_tokens=n, **shared) for n in lengths]
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], each, use_tqdm=False)
        return [list(output.outputs[0].token_ids) for output in outputs]

    return answer


def scored_by_vllm(config: Any, cache_bytes: int) -> Scorer:
    from vllm import SamplingParams

    llm = _started(config, cache_bytes)

    def scores(pairs: Pairs) -> list[list[float]]:
        prompts = [{"prompt_token_ids": context + choice} for context, choice in pairs]
        options = SamplingParams(max_tokens=1, prompt_logprobs=0, detokenize=False)
        return [
            [output.prompt_logprobs[i][token].logprob for i, token in enumerate(choice, len(context))]
            for output, (context, choice) in zip(
                llm.generate(prompts, options, use_tqdm=False), pairs, strict=True
            )
        ]

    return scores
