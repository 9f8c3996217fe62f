"""bench_jobs.py's measurements of single `generate` calls beside stock: beams, drafts, prefixes, images."""

import copy
import statistics
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from transformers import AutoConfig, AutoModelForImageTextToText, DynamicCache, PreTrainedModel

import kvops.hf
from kvops.hf.model.internals import CACHE_KEY
from lib.engines import SAMPLING, STOCK, Results
from lib.harness import DEVICE, GPU, check_close, free_memory, randn, timed
from lib.models import LLAMA_1B, Model, cached_model, size_fields

Inputs = dict[str, Any]  # keyword arguments of `generate`
GREEDY: Inputs = {"do_sample": False, "pad_token_id": 0}
NEW_TOKENS, PROMPT_TOKENS, CYCLE = (64, 1024, 256) if GPU else (4, 24, 8)
FORCED_TOKENS = 5
IMAGE_TOKEN = 7
IMAGE_PROMPTS, SAMPLES, PATCHES_A_SIDE, TEXT_TOKENS = (8, 8, 28, 100) if GPU else (2, 2, 4, 4)


def random_prompts(model: Model, rows: int = 1, tokens: int = PROMPT_TOKENS) -> Inputs:
    """Seeded input_ids and a full attention_mask, each [rows, tokens]."""
    generator = torch.Generator().manual_seed(0)
    ids = torch.randint(1, model.config.vocab_size, (rows, tokens), generator=generator).to(DEVICE)
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}


def repeating_prompt(model: Model) -> Inputs:
    """A prompt that counts in a cycle. The model's weights are edited to continue it, so drafts are kept."""
    embeddings = model.get_input_embeddings().weight.data[1 : CYCLE + 1].normal_(std=30)
    model.lm_head.weight.data[1 : CYCLE + 1] = embeddings.roll(1, 0) / 1000
    return random_prompts(model) | {"input_ids": torch.arange(PROMPT_TOKENS, device=DEVICE)[None] % CYCLE + 1}


def questions_after_prefix(model: Model) -> Inputs:
    """32 questions of 33 to 64 tokens after one shared prefix, with the padding between the two."""
    rows = 32 if GPU else 3
    inputs = random_prompts(model, rows, PROMPT_TOKENS + 2 * rows)
    inputs["input_ids"][:, :PROMPT_TOKENS] = inputs["input_ids"][0, :PROMPT_TOKENS].clone()
    for row, mask in enumerate(inputs["attention_mask"]):
        mask[PROMPT_TOKENS : PROMPT_TOKENS + row] = 0
    return inputs


class Call(NamedTuple):
    """A greedy `generate` call to time."""

    model: str = LLAMA_1B
    make_inputs: Callable[[Model], Inputs] = random_prompts
    make_options: Callable[[], Inputs] = dict
    dtype: torch.dtype = torch.bfloat16
    prefix_is_cached: bool = False  # whether the call is given a cache of the first PROMPT_TOKENS


def _disable_cudnn(ids: torch.Tensor, scores: Any) -> bool:
    """A stopping criterion that never stops. cuDNN is best for the prefill, but replans each decode step."""
    torch.backends.cuda.enable_cudnn_sdp(False)
    return False


def _cached_prefix(model: Model, inputs: Inputs, cache_class: Any) -> Inputs:
    """`generate`'s cache argument, holding the shared prefix once for each row of the inputs."""
    cache = cache_class(config=model.config)
    model(inputs["input_ids"][:1, :PROMPT_TOKENS], **{CACHE_KEY: cache}, logits_to_keep=1)
    cache.batch_repeat_interleave(len(inputs["input_ids"]))
    return {CACHE_KEY: cache}


def _time_call(generate: Callable[..., Any], cache: Inputs, new_tokens: int) -> tuple[float, float, Any]:
    """Runs `generate` on a copy of `cache`. Returns the milliseconds, the peak GiB, and the sequences."""
    torch.backends.cuda.enable_cudnn_sdp(True)
    seconds, result = timed(partial(generate, **copy.deepcopy(cache), **GREEDY, max_new_tokens=new_tokens))
    mapped = getattr(getattr(result, CACHE_KEY, None), "nbytes", 0)  # kvops' cache may lie outside torch
    peak = torch.cuda.max_memory_reserved() + mapped if GPU else 0
    return 1000 * seconds, peak / 2**30, getattr(result, "sequences", result)


@torch.no_grad()
def padded_logits(model: Model, ids: torch.Tensor, prompt_mask: torch.Tensor, keep: int) -> torch.Tensor:
    """The stock model's fp32 logits at the last `keep` positions, [rows, keep, vocab], with no cache.

    `ids` is [rows, prompt + new tokens], and `prompt_mask` is the attention mask of the prompt alone.
    """
    mask = torch.nn.functional.pad(prompt_mask, (0, ids.shape[1] - prompt_mask.shape[1]), value=1)
    padding = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    return model(ids, **padding, logits_to_keep=keep, use_cache=False).logits.float()


def _mean_logit(model: Model, inputs: Inputs, ids: torch.Tensor) -> float:
    """The mean logit, in standard deviations, of the new tokens in `ids`: [rows, prompt + NEW_TOKENS].

    Random weights leave near ties, so two right answers may differ in tokens. They agree in this figure.
    """
    logits = padded_logits(model, ids[:, :-1], inputs["attention_mask"], NEW_TOKENS)
    return float(logits.gather(2, ids[:, -NEW_TOKENS:, None]).mean() / logits.std())


@torch.no_grad()
def measure_call(call: Call) -> Results:
    """Times a call on kvops (the median of five) and on stock `generate`, and compares their answers."""
    warnings.simplefilter("error", kvops.hf.FallbackWarning)  # a fallback would time stock twice
    model = cached_model(call.model, call.dtype)
    inputs = call.make_inputs(model)
    arguments = inputs | call.make_options()
    peers = {
        "kvops": (partial(kvops.hf.generate, model, **arguments), kvops.hf.Cache),
        STOCK: (partial(model.generate, **arguments, stopping_criteria=[_disable_cudnn]), DynamicCache),
    }
    ms, peak, mean_logits = {}, {}, []
    for peer, (generate, cache_class) in peers.items():
        cache = _cached_prefix(model, inputs, cache_class) if call.prefix_is_cached else {}
        free_memory()
        if GPU:
            torch.cuda.reset_peak_memory_stats()
        for new_tokens in [3] if peer == STOCK else [NEW_TOKENS] * 2:  # warm-ups, which capture kvops' graphs
            _time_call(generate, cache, new_tokens)
        runs = [_time_call(generate, cache, NEW_TOKENS) for _ in range(5 if peer != STOCK and GPU else 1)]
        ms[peer] = statistics.median(run[0] for run in runs)
        _, peak[peer], ids = runs[-1]
        mean_logits.append(_mean_logit(model, inputs, ids))
    assert min(mean_logits) > 0.9 * max(mean_logits), f"the answers differ: {mean_logits}"
    return {"ms": ms, "peak GiB": peak}


def forced_logits(generate: Callable[..., Any], new_tokens: int = FORCED_TOKENS + 1) -> torch.Tensor:
    """The logits [rows, vocab] after FORCED_TOKENS tokens of id 0, to compare two `generate` functions.

    Random weights leave near ties, so two functions that chose their own tokens could rightly diverge.
    """
    logits: list[torch.Tensor] = []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if len(logits) <= FORCED_TOKENS:  # keeping later steps' would add to the measured memory
            logits.append(scores.clone())
        return torch.zeros_like(scores).index_fill_(1, ids.new_zeros(1), 1)

    generate(**GREEDY, max_new_tokens=new_tokens, logits_processor=[force])
    return logits[FORCED_TOKENS]


def _make_vision_model() -> PreTrainedModel:
    """Qwen3-VL-2B's shape, with random weights."""
    text = size_fields((151936, 2048, 6144, 28, 16, 128))
    rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20] if GPU else [2, 1, 1], "mrope_interleaved": True}
    sizes = (24, 1024, 4096, 16, [5, 11, 17]) if GPU else (1, 16, 16, 2, [0])
    names = ["depth", "hidden_size", "intermediate_size", "num_heads", "deepstack_visual_indexes"]
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"rope_parameters": rope},
        vision_config=dict(zip(names, sizes, strict=True), out_hidden_size=text["hidden_size"]),
        image_token_id=IMAGE_TOKEN,
    )
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def _image_prompts(vocab: int) -> Inputs:
    """Prompts with an image of 448 x 448 in the middle, each repeated SAMPLES times, as TRL passes them."""
    patches = PATCHES_A_SIDE**2  # four patches merge into one token
    ids = torch.randint(IMAGE_TOKEN + 1, vocab, (IMAGE_PROMPTS, TEXT_TOKENS + patches // 4), device=DEVICE)
    ids[:, TEXT_TOKENS // 2 : -TEXT_TOKENS // 2] = IMAGE_TOKEN
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE_TOKEN).long(),
        "image_grid_thw": ids.new_tensor([[1, PATCHES_A_SIDE, PATCHES_A_SIDE]] * IMAGE_PROMPTS),
        "pixel_values": randn(IMAGE_PROMPTS, patches, 3 * 2 * 16 * 16, dtype=torch.float32),
    }
    inputs = {name: x.repeat_interleave(SAMPLES, 0) for name, x in inputs.items()}
    return inputs | {"pixel_values": inputs["pixel_values"].flatten(0, 1)}


def measure_images() -> Results:
    """Times rollouts of 256 tokens from prompts with an image, on kvops and on stock `generate`."""
    model = _make_vision_model()
    inputs = _image_prompts(model.config.text_config.vocab_size)
    peers = {"kvops": partial(kvops.hf.generate, model, **inputs), STOCK: partial(model.generate, **inputs)}
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans anew for each length
    check_close(forced_logits(peers["kvops"]), forced_logits(peers[STOCK]), 0.1)
    options = SAMPLING | {"max_new_tokens": 256 if GPU else 3}
    return {"s": {peer: timed(partial(generate, **options))[0] for peer, generate in peers.items()}}
