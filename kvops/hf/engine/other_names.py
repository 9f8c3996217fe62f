"""vLLM's and OpenAI's names for kvops' options, so that a refusal can say which to use."""

from collections.abc import Iterable

OURS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "max_output_tokens": "max_new_tokens",
    "max_model_len": "max_length",
    "min_tokens": "min_new_tokens",
    "n": "num_return_sequences",
    "stop": "stop_strings",
    "stop_token_ids": "eos_token_id",
    "ignore_eos": "eos_token_id=-1",
    "logprobs": "return_logprobs or top_logprobs",
    "prompt_logprobs": "kvops.hf.score",
    "logit_bias": "sequence_bias",
    "bad_words": "bad_words_ids",
    "allowed_token_ids": "prefix_allowed_tokens_fn",
    "logits_processors": "logits_processor",
    "response_format": "json_schema",
    "structured_outputs": "json_schema",
    "guided_json": "json_schema",
    "guided_decoding": "json_schema",
    "sampling_params": "generation_config",
    "use_tqdm": "progress_bar",
    "kv_cache_dtype": "kv_dtype",
    "gpu_memory_utilization": "max_bytes",
    "kv_cache_memory_bytes": "max_bytes",
    "kv_offloading_size": "a PagedCache's host_bytes",
    "speculative_config": "drafts",
}


def with_ours(names: Iterable[str]) -> str:
    """Unknown options as a list in a message, each with kvops' own name if it has one."""
    return ", ".join(f"{name} (use {OURS[name]})" if name in OURS else name for name in names)
