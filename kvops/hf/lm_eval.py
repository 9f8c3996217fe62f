"""An lm-eval back end, registered as "kvops". `python -m kvops.hf.lm_eval` is lm-eval's command with it."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from tqdm.auto import tqdm

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
except ModuleNotFoundError as error:
    raise ImportError(
        f"kvops.hf.lm_eval needs {error.name}: install kvops with its `lm-eval` extra"
    ) from error

import kvops.hf

LOOK_BACK = 2  # tokens beyond a stop string's own in which lm-eval looks for it


@register_model("kvops")
class KvopsLM(HFLM):
    """`HFLM`, whose requests all go to kvops' engine at once. Only an encoder-decoder reads `batch_size`."""

    @property
    def batch_size(self) -> Any:
        return sys.maxsize if self.backend == "causal" else super().batch_size

    def _loglikelihood_tokens(self, requests: Any, disable_tqdm: bool = False, **options: Any) -> list[Any]:
        if self.backend != "causal":
            return super()._loglikelihood_tokens(requests, disable_tqdm, **options)
        room = self.max_length + 1  # the last token is never an input
        pairs = [(context[max(len(context) + len(rest) - room, 0) :], rest) for _, context, rest in requests]
        with self._autocast():
            scores = kvops.hf.score(self.model, pairs, progress_bar=not (disable_tqdm or self.rank))
        answers = [(sum(each.logprobs), each.is_greedy) for each in scores]
        for (texts, _, _), answer in zip(requests, answers, strict=True):
            if texts is not None:  # a rolling window is cached with its whole text
                self.cache_hook.add_partial("loglikelihood", texts, answer)
        return answers

    def _model_generate(self, context: torch.Tensor, max_length: int, stop: list[str], **options: Any) -> Any:
        """`context` is left-padded, and has all the requests that share these options."""
        if self.backend != "causal":
            return super()._model_generate(context, max_length, stop, **options)
        mask, new_tokens = options.pop("attention_mask").bool(), max_length - context.shape[1]
        prompts = [ids[real].tolist() for ids, real in zip(context.cpu(), mask.cpu(), strict=True)]
        with self._autocast():
            answers = self._answers(prompts, new_tokens, stop, options)
        width, pad = max(map(len, answers)), self.tokenizer.pad_token_id
        return torch.cat([context, context.new_tensor([x + [pad] * (width - len(x)) for x in answers])], 1)

    def _answers(
        self, prompts: list[list[int]], new_tokens: int, stop: list[str], options: Any
    ) -> list[list[int]]:
        given = {name: x for name, x in options.items() if name != "temperature" or options.get("do_sample")}
        try:
            engine = kvops.hf.Engine(self.model, max_new_tokens=new_tokens, tokenizer=self.tokenizer, **given)
        except ValueError:  # beams, say, which only `generate` has
            return [self._alone(prompt, new_tokens, stop, options) for prompt in prompts]
        has_stopped, ended = self._stop_test(stop), dict[str, list[int]]()
        with (
            engine,
            tqdm(total=len(prompts), unit="answer", leave=False, disable=bool(self.rank)) as progress,
        ):
            names = [engine.add(prompt, num_return_sequences=1)[0] for prompt in prompts]
            while engine.pending:
                for output in engine.step():
                    if output.error is not None:
                        raise RuntimeError(output.error)
                    if output.finish_reason:
                        ended[output.request_id] = output.generated_tokens
                        progress.update()
                    elif has_stopped(output.generated_tokens):
                        engine.cancel(output.request_id)
        return [ended[name] for name in names]

    def _alone(self, prompt: list[int], new_tokens: int, stop: list[str], options: Any) -> list[int]:
        ids = torch.tensor([prompt], device=self.device)
        whole = super()._model_generate(
            ids, len(prompt) + new_tokens, stop, attention_mask=torch.ones_like(ids), **options
        )
        return whole[0, len(prompt) :].tolist()

    def _stop_test(self, stop: list[str]) -> Callable[[list[int]], bool]:
        """As lm-eval's, which reads only the answer. The engine's `stop_strings` may begin in the prompt."""
        spans = {x: len(self.tokenizer.encode(x, add_special_tokens=False)) + LOOK_BACK for x in stop if x}

        @functools.cache
        def may_complete_one(token: int) -> bool:
            # Alone, it may lose a first space or be part of a character.
            text = self.tokenizer.decode([token])
            return "\ufffd" in text or any(x[-1] in f" {text}" for x in spans)

        def has_stopped(answer: list[int]) -> bool:
            tails = (x in self.tokenizer.decode(answer[-span:]) for x, span in spans.items())
            return may_complete_one(answer[-1]) and any(tails)

        return has_stopped

    def _autocast(self) -> torch.autocast:
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


if __name__ == "__main__":
    cli_evaluate()
