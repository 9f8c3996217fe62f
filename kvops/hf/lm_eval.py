"""An lm-eval back end, registered as "kvops". `python -m kvops.hf.lm_eval` is lm-eval's command with it."""

import contextlib
import functools
import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

import torch
from tqdm.auto import tqdm

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.registry import register_model
    from lm_eval.models.huggingface import HFLM
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ImportError(
        f"kvops.hf.lm_eval needs {error.name}: install kvops with its `lm-eval` extra"
    ) from error

from kvops.hf.api.engine import Engine
from kvops.hf.api.score import Score, scores_as_completed
from kvops.hf.model.facts import position_limit
from kvops.interrupts import finishing
from kvops.ops.codec import StoredType, stored_dtype

Pair = tuple[list[int], list[int]]  # a context and its continuation
LOOK_BACK = 2  # lm-eval looks for a stop string in its own number of tokens plus this many


@register_model("kvops")
class KvopsLM(HFLM):
    """lm-eval's `HFLM`, with the results of batch size 1, but with all requests batched by kvops' engine.

    Each result enters lm-eval's request cache as it finishes. An encoder-decoder runs on `HFLM`'s own code,
    and only then is `batch_size` used.

    With a `kv_dtype`, what would run on `HFLM`'s own code is refused, since that would not use the type.
    """

    def __init__(self, *args: Any, kv_dtype: StoredType = None, **kwargs: Any) -> None:
        self._kv_dtype = stored_dtype(kv_dtype, "kv_dtype")
        super().__init__(*args, **kwargs)
        if self._kv_dtype is not None and self.backend != "causal":
            raise ValueError(
                "kv_dtype is for decoder-only models: an encoder-decoder runs on HFLM's own code"
            )

    @property
    def batch_size(self) -> Any:
        return 1 if self.backend == "causal" else super().batch_size

    def _loglikelihood_tokens(self, requests: Any, disable_tqdm: bool = False, **options: Any) -> list[Any]:
        """For each (texts, context ids, continuation ids): its log-probability, and whether it is greedy."""
        if self.backend != "causal":
            return super()._loglikelihood_tokens(requests, disable_tqdm, **options)
        results: list[Any] = [None] * len(requests)

        def save(index: int, score: Score) -> None:
            """Stores one request's result, and adds it to lm-eval's request cache."""
            results[index] = sum(score.logprobs), score.is_greedy
            if (texts := requests[index][0]) is not None:
                self.cache_hook.add_partial("loglikelihood", texts, results[index])

        self._score([(context, rest) for _, context, rest in requests], save, disable_tqdm)
        return results

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        """Each request's whole text's log-probability, summed over windows of at most `max_length` tokens."""
        if self.backend != "causal":
            return super().loglikelihood_rolling(requests, disable_tqdm)
        windows, owners = list[Pair](), list[int]()  # `owners` has each window's request
        for owner, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                windows.append(make_disjoint_window(window))
                owners.append(owner)
        counts, sums = Counter(owners), [list[float]() for _ in requests]

        def save(index: int, score: Score) -> None:
            """Stores one window's score, and caches its request's total once all its windows are in."""
            sums[owner := owners[index]].append(sum(score.logprobs))
            if len(sums[owner]) == counts[owner]:
                total = math.fsum(sums[owner])  # the same in whatever order the windows finish
                self.cache_hook.add_partial("loglikelihood_rolling", requests[owner].args, total)

        self._score(windows, save, disable_tqdm)
        return list(map(math.fsum, sums))

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        """Each request's answer. Requests with equal options share an engine, and `HFLM` runs any it refuses.

        Each answer is cached as it finishes, where `HFLM` would cache none until its whole batch had.
        """
        if self.backend != "causal":
            return super().generate_until(requests, disable_tqdm)
        texts, by_options = dict[int, str](), defaultdict[str, dict[int, str]](dict)
        for index, request in enumerate(requests):
            by_options[repr(request.args[1])][index] = request.args[0]
        with tqdm(total=len(requests), unit="answer", disable=bool(disable_tqdm or self.rank)) as progress:

            def save(index: int, text: str) -> None:
                texts[index] = text
                self.cache_hook.add_partial("generate_until", requests[index].args, text)
                progress.update()

            for contexts in by_options.values():
                self._generate(contexts, requests[min(contexts)].args[1], save)
                for index in sorted(contexts.keys() - texts.keys()):
                    save(index, *super().generate_until([requests[index]], disable_tqdm=True))
        return [texts[index] for index in range(len(requests))]

    def _score(self, pairs: list[Pair], save: Callable[[int, Score], None], disable_tqdm: bool) -> None:
        """Scores the pairs, and calls `save(index, score)` as each finishes.

        Contexts are cut on the left to fit `max_length`. As in `HFLM`, a RoPE model may run past the
        positions that its config states.
        """
        room = self.max_length + 1  # the last token is never an input
        pairs = [(context[max(len(context) + len(rest) - room, 0) :], rest) for context, rest in pairs]
        options, shows = {"kv_dtype": self._kv_dtype}, not (disable_tqdm or self.rank)
        scores = scores_as_completed(self.model, pairs, options, position_limit, shows)
        with self._autocast(), finishing(scores.close):
            for index, score in scores:
                save(index, score)

    def _generate(self, contexts: dict[int, str], gen_kwargs: Any, save: Callable[[int, str], None]) -> None:
        """Generates for `contexts`, which are keyed by index, and calls `save(index, text)` as each finishes.

        Requests that the engine refuses, such as beam search, are skipped: the caller runs them on `HFLM`.
        """
        options = normalize_gen_kwargs(gen_kwargs, self.max_gen_toks)
        eos = self.tok_decode(self.eot_token_id, skip_special_tokens=False)
        stop = handle_stop_sequences(options.pop("until"), eos=eos)
        new_tokens, max_length = options.pop("max_gen_toks"), options.pop("max_length", None)
        if (room := self.max_length - new_tokens) < 1:
            raise ValueError(
                f"max_gen_toks is {new_tokens}: expected less than max_length, {self.max_length}"
            )
        if not options["do_sample"]:
            options.pop("temperature", None)
        options |= {"num_return_sequences": 1, "kv_dtype": self._kv_dtype}
        left_to_hflm = (ValueError,) if self._kv_dtype is None else ()
        try:
            engine = Engine(self.model, tokenizer=self.tokenizer, **options)
        except left_to_hflm:
            return
        has_stopped, indices = self._stop_test(stop), dict[str, int]()
        with self._autocast(), engine:
            for index, context in contexts.items():
                ids, _ = self.tok_batch_encode([context], left_truncate_len=room, truncation=self.truncation)
                length = new_tokens if max_length is None else max_length - ids.shape[1]
                with contextlib.suppress(*left_to_hflm):
                    indices[engine.add(ids[0].tolist(), max_new_tokens=length)[0]] = index
            while engine.pending:
                for output in sorted(engine.step(), key=lambda output: output.error is not None):
                    if output.error is not None:
                        raise RuntimeError(output.error)
                    name, tokens = output.request_id, output.generated_tokens
                    if name in indices and (output.finish_reason or has_stopped(tokens)):
                        save(indices.pop(name), self._answer_text(tokens, stop))
                        engine.cancel(name)  # the same step may have given it further tokens

    def _answer_text(self, tokens: list[int], stop: list[str]) -> str:
        """Decodes an answer, and cuts it as `HFLM` does: after any reasoning, and before a stop string."""
        think_end = self.think_end_token
        if not isinstance(think_end, int):
            return postprocess_generated_text(self.tok_decode(tokens), stop, think_end)
        start = max((i + 1 for i, token in enumerate(tokens) if token == think_end), default=0)
        return postprocess_generated_text(self.tok_decode(tokens[start:]).lstrip(), stop, None)

    def _stop_test(self, stop: list[str]) -> Callable[[list[int]], bool]:
        """Returns a test of whether an answer's tokens have just completed one of the `stop` strings.

        Like lm-eval's test, it reads only the answer. The engine's `stop_strings` would also match a string
        that begins in the prompt.
        """
        spans = {x: len(self.tokenizer.encode(x, add_special_tokens=False)) + LOOK_BACK for x in stop if x}

        @functools.cache
        def may_complete_one(token: int) -> bool:
            """A cheap filter: whether this token could be the last of a stop string."""
            # Decoded alone, a token may lose its leading space, or be only part of a character.
            text = self.tokenizer.decode([token])
            return "\ufffd" in text or any(x[-1] in f" {text}" for x in spans)

        def has_stopped(answer: list[int]) -> bool:
            tails = (x in self.tokenizer.decode(answer[-span:]) for x, span in spans.items())
            return may_complete_one(answer[-1]) and any(tails)

        return has_stopped

    def _autocast(self) -> torch.autocast:
        """The autocast context for `HFLM`'s `mixed_precision_dtype`, disabled if that is None."""
        dtype = self.mixed_precision_dtype
        return torch.autocast(self.device.type, dtype, enabled=dtype is not None)


if __name__ == "__main__":
    cli_evaluate()
