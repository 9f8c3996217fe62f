"""Rollouts with an image, as TRL asks for them, on Qwen3-VL-2B's shape with random weights.

8 prompts each have an image of 448 x 448 pixels and 100 other tokens. Each gets 8 samples of 256 tokens.
"""

from functools import partial
from typing import Any

import torch
from bench_batch import SAMPLING, timed
from lib.harness import DEVICE, GPU, bars, chosen, parser, randn, report
from lib.models import FIELDS, TINY
from transformers import AutoConfig, AutoModelForImageTextToText

import kvops.hf

PROMPTS, SAMPLES, SIDE, WORDS, NEW_TOKENS = (
    (8, 8, 28, 100, 256) if GPU else (2, 2, 4, 4, 3)
)  # SIDE is in patches
IMAGE = 7


def make_model() -> Any:
    text = dict(zip(FIELDS.split(), (151936, 2048, 6144, 28, 16, 128) if GPU else TINY, strict=True))
    rope = {"rope_theta": 5e6, "mrope_section": [24, 20, 20] if GPU else [2, 1, 1], "mrope_interleaved": True}
    sizes = (24, 1024, 4096, 16, [5, 11, 17]) if GPU else (1, 16, 16, 2, [0])
    names = ["depth", "hidden_size", "intermediate_size", "num_heads", "deepstack_visual_indexes"]
    config = AutoConfig.for_model(
        "qwen3_vl",
        text_config=text | {"num_key_value_heads": 8, "rope_parameters": rope},
        vision_config=dict(zip(names, sizes, strict=True), out_hidden_size=text["hidden_size"]),
        image_token_id=IMAGE,
    )
    torch.manual_seed(0)
    with DEVICE:
        return AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16).eval()


def make_inputs(model: Any) -> dict[str, Any]:
    ids = torch.randint(
        IMAGE + 1, model.config.text_config.vocab_size, (PROMPTS, WORDS + SIDE**2 // 4), device=DEVICE
    )
    ids[:, WORDS // 2 : -WORDS // 2] = IMAGE
    inputs = {
        "input_ids": ids,
        "attention_mask": torch.ones_like(ids),
        "mm_token_type_ids": (ids == IMAGE).long(),
        "image_grid_thw": ids.new_tensor([[1, SIDE, SIDE]] * PROMPTS),
        "pixel_values": randn(PROMPTS, SIDE**2, 3 * 2 * 16 * 16, dtype=torch.float32),
    }
    inputs = {name: x.repeat_interleave(SAMPLES, 0) for name, x in inputs.items()}
    return inputs | {"pixel_values": inputs["pixel_values"].flatten(0, 1)}


def logits_of(generate: Any) -> torch.Tensor:
    """After three forced tokens. Random weights leave near ties, so none is chosen."""
    found = []

    def force(ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        found.append(scores.clone())
        return torch.zeros_like(scores).index_fill_(1, ids.new_ones(1), 1)

    generate(max_new_tokens=4, do_sample=False, pad_token_id=0, logits_processor=[force])
    return found[-1]


def main() -> None:
    args, model = parser(__doc__).parse_args(), make_model()
    inputs = make_inputs(model)
    calls = {
        "kvops": partial(kvops.hf.generate, model, **inputs),
        "stock generate": partial(model.generate, **inputs),
    }
    torch.backends.cuda.enable_cudnn_sdp(False)  # it plans anew for each length
    ours, expected = map(logits_of, calls.values())
    assert (ours - expected).norm() < 0.1 * expected.norm(), "kvops disagrees with the model"
    rows = [
        {"case": method, "s": timed(partial(call, max_new_tokens=NEW_TOKENS, **SAMPLING))[0]}
        for method, call in chosen(calls, args.filter)
    ]
    report(
        args, {"rollouts with an image": rows}, lambda x: bars(x, rows, ["s"], "seconds", dict.__getitem__)
    )


if __name__ == "__main__":
    main()
