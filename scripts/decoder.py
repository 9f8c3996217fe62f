"""A whole Llama decoder on kvops' public kernels: pages of its own, a CUDA graph, and sampling.

transformers only loads the checkpoint. Nothing here comes from `kvops.hf`.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import kvops
from kvops import nn

PAGE_SIZE = 32
LOOK_EVERY = 16  # steps between looks for the end token, each of which waits for the GPU


class Decoder:
    """Decodes `rows` texts of up to `max_length` tokens side by side, on a `LlamaForCausalLM`'s weights."""

    def __init__(self, model: Any, rows: int, max_length: int) -> None:
        config, device = model.config, model.device
        is_llama = config.model_type == "llama" and config.hidden_act == "silu"
        if not is_llama or model.model.rotary_emb.rope_type in ("dynamic", "longrope"):
            raise ValueError(f"expected a Llama with SiLU and a fixed RoPE, and got this {config.model_type}")
        self.model, self.max_length, self.ints = model, max_length, partial(torch.tensor, device=device)

        # Pages are never zeroed. A row keeps its own for good, where an engine would hand them out as needed.
        width = math.ceil(max_length / PAGE_SIZE)
        shape = rows * width, PAGE_SIZE, config.num_key_value_heads, config.head_dim
        self.pages = torch.empty(config.num_hidden_layers, 2, *shape, dtype=model.dtype, device=device)
        self.page_table = torch.arange(rows * width, device=device).view(rows, width)
        positions = torch.arange(max_length, device=device)
        self.slots = self.page_table[:, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        self.cos_and_sin = torch.stack(model.model.rotary_emb(self.pages, positions[None]))

        # A decode step reads its inputs from these, so that a graph can replay it.
        self.rows = torch.arange(rows, device=device)
        self.tokens, self.lengths = torch.zeros(2, rows, dtype=torch.int64, device=device)
        self.decode = replayed(self.step) if device.type == "cuda" else self.step

    @torch.no_grad()
    def forward(
        self,
        tokens: torch.Tensor,
        rows: torch.Tensor,
        positions: torch.Tensor,
        firsts: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Each row's next logits, for packed `tokens` at `rows` and `positions`. `firsts` is cu_seqlens_q."""
        body, config = self.model.model, self.model.config
        slots, (cos, sin) = self.slots[rows, positions], self.cos_and_sin[:, :, positions]
        x = body.embed_tokens(tokens)
        normed = nn.rms_norm(x, body.layers[0].input_layernorm.weight, config.rms_norm_eps)
        next_norms = [layer.input_layernorm for layer in body.layers[1:]] + [body.norm]
        for layer, next_norm, (k_pages, v_pages) in zip(body.layers, next_norms, self.pages, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            qkv = project(normed, attention.q_proj, attention.k_proj, attention.v_proj)
            q, k, v = (each.unflatten(1, (-1, config.head_dim)) for each in qkv)  # [tokens, heads, head_dim]
            rotated = nn.rope(q.transpose(0, 1)[None], k.transpose(0, 1)[None], cos, sin)
            q, k = (each[0].transpose(0, 1) for each in rotated)
            kvops.write_pages(k_pages, v_pages, k, v, slots)
            mixed = kvops.paged_attention(
                q, k_pages, v_pages, self.page_table, self.lengths, cu_seqlens_q=firsts
            )

            (branch,) = project(mixed.flatten(1), attention.o_proj)
            normed, x = nn.rms_norm(
                branch, layer.post_attention_layernorm.weight, config.rms_norm_eps, residual=x
            )
            (branch,) = project(nn.swiglu(*project(normed, mlp.gate_proj, mlp.up_proj)), mlp.down_proj)
            normed, x = nn.rms_norm(branch, next_norm.weight, config.rms_norm_eps, residual=x)
        return project(normed if firsts is None else normed[firsts[1:] - 1], self.model.lm_head)[0]

    def prefill(self, prompts: list[list[int]]) -> torch.Tensor:
        """Runs all the prompts in one pass, packed with no padding."""
        self.lengths.copy_(self.ints([len(prompt) for prompt in prompts]))
        packed = [(token, row, i) for row, prompt in enumerate(prompts) for i, token in enumerate(prompt)]
        tokens, rows, positions = self.ints(packed).T
        return self.forward(tokens, rows, positions, torch.nn.functional.pad(self.lengths.cumsum(0), (1, 0)))

    def step(self) -> torch.Tensor:
        """Adds each row's token in `self.tokens` to its text."""
        positions = self.lengths.clone()
        self.lengths += 1
        return self.forward(self.tokens, self.rows, positions)

    def generate(
        self, prompts: list[list[int]], count: int, ends: list[int], **sampling: Any
    ) -> list[list[int]]:
        """Up to `count` tokens for each prompt, as far as one of the `ends`. `sampling` is `nn.sample`'s."""
        if len(prompts) != len(self.rows) or not all(0 < len(x) <= self.max_length - count for x in prompts):
            raise ValueError(f"expected {len(self.rows)} prompts of 1 to {self.max_length - count} tokens")
        drawn, end_tokens = list[torch.Tensor](), self.ints(ends)
        for position in range(count):
            logits = self.decode() if drawn else self.prefill(prompts)
            drawn.append(nn.sample(logits, position=position, **sampling)[0])
            self.tokens.copy_(drawn[-1])
            if len(drawn) % LOOK_EVERY == 0 and torch.isin(torch.stack(drawn), end_tokens).any(0).all():
                break
        answers = torch.stack(drawn, 1).tolist()
        return [x[: next((i + 1 for i, token in enumerate(x) if token in ends), None)] for x in answers]


def project(x: torch.Tensor, *layers: torch.nn.Linear) -> tuple[torch.Tensor, ...]:
    return nn.linear(x, [layer.weight for layer in layers], [layer.bias for layer in layers])


def replayed(step: Callable[[], torch.Tensor]) -> Callable[[], torch.Tensor]:
    """`step` as a CUDA graph. It first runs once, to compile its kernels."""
    step()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        logits = step()

    def replay() -> torch.Tensor:
        graph.replay()
        return logits

    return replay


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", nargs="*", default=["The sky is blue because", "Rivers flow"])
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder"
    )
    parser.add_argument("--max-new-tokens", type=int, default=32, metavar="N")
    parser.add_argument("--temperature", type=float, default=0.0, help="0 is greedy")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.max_new_tokens < 1:
        parser.error("expected --max-new-tokens of at least 1")

    device, dtype = ("cuda", "auto") if torch.cuda.is_available() else ("cpu", torch.float32)
    try:
        tokenizer = AutoTokenizer.from_pretrained(args.model)
        model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(device)
        prompts = tokenizer(args.prompts)["input_ids"]
        end = model.generation_config.eos_token_id
        ends = [end] if isinstance(end, int) else end or []
        decoder = Decoder(model, len(prompts), max(map(len, prompts)) + args.max_new_tokens)
        answers = decoder.generate(
            prompts, args.max_new_tokens, ends, seed=args.seed, temperature=args.temperature
        )
    except (OSError, ValueError) as error:
        raise SystemExit(f"Cannot run {args.model}: {error}") from None
    for prompt, answer in zip(prompts, answers, strict=True):
        print(tokenizer.decode(prompt + answer, skip_special_tokens=True), end="\n\n")


if __name__ == "__main__":
    main()
