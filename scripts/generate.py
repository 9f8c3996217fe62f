"""Stream a model's answer through kvops."""

import argparse
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, TextStreamer

import kvops.hf

QUESTIONS = ["What is the capital of Peru?", "Name a large animal.", "What is 2 + 3?", "Who wrote Hamlet?"]


def answer_a_batch(model: PreTrainedModel, tokenizer: Any, max_new_tokens: int) -> None:
    """Answers all QUESTIONS with continuous batching, and prints each answer as it finishes."""
    prompts = [encode(tokenizer, question)["input_ids"][0] for question in QUESTIONS]
    print(f"\n{len(prompts)} requests at once, as they finish:")
    answers = kvops.hf.generate_as_completed(model, prompts, max_new_tokens=max_new_tokens, do_sample=False)
    for output in answers:
        question = QUESTIONS[int(output.request_id.removeprefix("req_"))]
        print(f"> {question}\n{tokenizer.decode(output.generated_tokens, skip_special_tokens=True)}")


def encode(tokenizer: Any, prompt: str) -> Any:
    """A prompt's input_ids and attention_mask, [1, tokens], through the chat template if there is one."""
    if not tokenizer.chat_template:
        return tokenizer(prompt, return_tensors="pt")
    chat = [{"role": "user", "content": prompt}]
    return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--prompt", default="In two sentences, why is the sky blue?")
    parser.add_argument("--max-new-tokens", type=int, default=100, metavar="N")
    parser.add_argument("--batch", action="store_true", help="then answer several questions at once")
    parser.add_argument(
        "--check", action="store_true", help="run in fp32 and compare with DynamicCache's tokens"
    )
    args = parser.parse_args()
    if args.max_new_tokens < 1 or not args.prompt:
        parser.error("expected a prompt, and --max-new-tokens of at least 1")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        dtype = "auto" if device == "cuda" and not args.check else torch.float32
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot load {args.model}: {error}") from None
    inputs = encode(tokenizer, args.prompt)
    settings = {**inputs.to(device), "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
    if device == "cuda":
        kvops.hf.generate(model, **settings, max_new_tokens=3)  # compiles the kernels, outside the timing

    print(f"> {args.prompt}")
    cache = kvops.hf.Cache(model.config)
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    start = time.perf_counter()
    tokens = kvops.hf.generate(
        model, **settings, max_new_tokens=args.max_new_tokens, cache=cache, streamer=streamer
    )
    speed = (tokens.shape[1] - inputs["input_ids"].shape[1]) / (time.perf_counter() - start)

    if args.check:
        if not torch.equal(tokens, model.generate(**settings, max_new_tokens=args.max_new_tokens)):
            raise SystemExit("The tokens differ from DynamicCache's.")
        print("\nThe tokens are DynamicCache's.", end="")
    size = f"{cache.get_seq_length()} tokens in {cache.nbytes / 2**20:.1f} MiB"
    print(f"\nback end: {kvops.backend(device)} | {speed:.1f} tokens/s | cache: {size}")
    if args.batch:
        answer_a_batch(model, tokenizer, min(args.max_new_tokens, 32))


if __name__ == "__main__":
    main()
