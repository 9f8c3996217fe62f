"""vLLM with its defaults, on random weights or on real text. Set VLLM_ENABLE_V1_MULTIPROCESSING=0."""

import functools
import tempfile
from collections.abc import Callable
from typing import Any

from transformers import AutoConfig, AutoTokenizer, PreTrainedConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from lib.engines import SAMPLING, Generate, Tokens
from lib.harness import free_memory
from lib.models import SMOLLM2, widened_smollm2
from lib.real_text import TextJob

Pairs = list[tuple[list[int], list[int]]]  # (context, continuation), as token ids
Scorer = Callable[[Pairs], list[list[float]]]  # gives the log-probability of each continuation's tokens

OPTIONS: dict[str, Any] = {"max_model_len": 32768, "max_num_seqs": 256, "gpu_memory_utilization": 0.05}
NGRAM_DRAFTS = {
    "method": "ngram_gpu",
    "num_speculative_tokens": 5,
    "prompt_lookup_min": 2,
    "prompt_lookup_max": 6,
}
OFFLOADING = {"kv_offloading_backend": "native", "disable_hybrid_kv_cache_manager": True}
HYBRID_OPTIONS = {
    "language_model_only": True,
    "gdn_prefill_backend": "triton",
    "mamba_ssm_cache_dtype": "float32",  # as transformers and kvops keep the recurrent state
    "enable_prefix_caching": True,
}


def _start_vllm(config: PreTrainedConfig, cache_bytes: int, **more: Any) -> Any:
    """A `vllm.LLM` with a KV cache of `cache_bytes`, and weights drawn as transformers initializes them."""
    from vllm import LLM

    options, architecture = OPTIONS, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[config.model_type]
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
        **options | more,
    )
    llm.apply_model(lambda x: [len(w.data.normal_(1 * (w.dim() == 1), 0.02)) for w in x.parameters()])
    return llm


def _generate(llm: Any, prompts: Tokens, lengths: list[int]) -> Tokens:
    from vllm import SamplingParams

    shared = {"temperature": SAMPLING["temperature"], "ignore_eos": True, "detokenize": False}
    params = [SamplingParams(max_tokens=n, **shared) for n in lengths]
    outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
    return [list(output.outputs[0].token_ids) for output in outputs]


def via_vllm(config: PreTrainedConfig) -> Generate:
    """Starts vLLM, to sample each answer to its stated length."""
    return functools.partial(_generate, _start_vllm(config, 30 << 30))


def vllm_with_offloading(
    config: PreTrainedConfig, cache_bytes: int, host_bytes: int
) -> tuple[Generate, Callable[[], None]]:
    """As `via_vllm`, with prefixes in host memory too. Also returns a call that forgets them all."""
    llm = _start_vllm(config, cache_bytes, kv_offloading_size=host_bytes / 2**30, **OFFLOADING)

    def forget() -> None:
        assert llm.reset_prefix_cache(reset_connector=True), "vLLM kept its prefixes"

    return functools.partial(_generate, llm), forget


@functools.lru_cache(maxsize=1)
def vllm_on_text(times: int, *, drafts: bool) -> Callable[[Tokens, TextJob], Tokens]:
    """Starts vLLM on SmolLM2 widened so many `times`, with or without its own n-gram drafts."""
    from vllm import LLM, SamplingParams

    with tempfile.TemporaryDirectory() as folder:
        widened_smollm2(times).save_pretrained(folder)
        AutoTokenizer.from_pretrained(SMOLLM2).save_pretrained(folder)
        free_memory()
        options = OPTIONS | {"max_model_len": 4096}
        speculation = dict(NGRAM_DRAFTS) if drafts else None
        llm = LLM(folder, kv_cache_memory_bytes=8 << 30, speculative_config=speculation, **options)

    def generate(prompts: Tokens, job: TextJob) -> Tokens:
        params = SamplingParams(
            n=job.samples, temperature=job.temperature, max_tokens=job.new_tokens, detokenize=False
        )
        outputs = llm.generate([{"prompt_token_ids": x} for x in prompts], params, use_tqdm=False)
        return [list(answer.token_ids) for output in outputs for answer in output.outputs]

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
