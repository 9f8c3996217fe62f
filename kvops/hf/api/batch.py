"""The public functions `generate_batch` and `generate_as_completed`: loops over an engine of their own."""

from collections.abc import Generator, Iterable, Iterator, Sized
from typing import Any, Literal

from transformers import GenerationConfig

from kvops.hf.api import loop
from kvops.hf.api.engine import Engine, Mode, Prompt
from kvops.hf.api.outputs import Output, output_of
from kvops.hf.engine.drafts.setting import Setting
from kvops.hf.engine.pages import PagedCache
from kvops.hf.model.types import UserModel
from kvops.interrupts import finishing
from kvops.ops.checks import integer
from kvops.ops.codec import StoredType

# No code of the user's runs between the steps of a batch call.
BATCH = Mode(watched=False, caches_answers=False)


def generate_batch(
    model: UserModel,
    inputs: Iterable[Prompt],
    generation_config: GenerationConfig | None = None,
    *,
    seed: int | None = None,
    return_logprobs: bool | Literal["raw"] = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: StoredType = None,
    compile: bool = False,
    fuse: bool = True,
    drafts: Setting = True,
    **generation_options: Any,
) -> dict[str, Output]:
    """Continue each prompt as `model.generate` would on it alone, by continuous batching.

    The keys "req_0", "req_1", ... count requests in input order, a prompt's `num_return_sequences` together.
    Options are `generate`'s, and `max_new_tokens` may be a list, with one for each prompt.

    Args:
        inputs: the prompts, or a tokenizer's batch with "input_ids" and "attention_mask", [prompts, tokens].
            A prompt is a flat list of token ids, or a mapping with "input_ids" and its own options.
        seed: with a request's place and position, it decides its random numbers. By default torch draws one.
        return_logprobs: fill `logprobs`, from the distribution that each token was drawn from, or if "raw"
            from the model's own.
        tokenizer: for `stop_strings` and `json_schema`.
        cache: keeps prefixes from call to call. Without one, the call gives all its memory back.
        max_bytes: the most that keys and values may take. Requests that do not fit yet wait.
        kv_dtype, compile, fuse: as in `kvops.hf.generate`.
        drafts: whether a step may check several guessed tokens for a request, which changes no token. True is
            where that pays; "lookup" always guesses from earlier text, and "self" always by the model itself.
    """
    storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype, "compile": compile, "fuse": fuse}
    options = {"seed": seed, "return_logprobs": return_logprobs, "tokenizer": tokenizer, "drafts": drafts}
    options |= generation_options
    by_prompt = all_outputs(model, inputs, generation_config, progress_bar, _mode=BATCH, **storage, **options)
    return {output.request_id: output for outputs in by_prompt for output in outputs}


def generate_as_completed(
    model: UserModel,
    inputs: Iterable[Prompt],
    generation_config: GenerationConfig | None = None,
    *,
    seed: int | None = None,
    return_logprobs: bool | Literal["raw"] = False,
    tokenizer: Any = None,
    progress_bar: bool = False,
    cache: PagedCache | None = None,
    max_bytes: int | None = None,
    kv_dtype: StoredType = None,
    compile: bool = False,
    fuse: bool = True,
    drafts: Setting = True,
    **generation_options: Any,
) -> Generator[Output, None, None]:
    """`generate_batch`'s outputs, each when it is finished. `inputs` is read as rows become free.

    Closing the iterator, or dropping it, gives the memory back.
    """
    storage = {"cache": cache, "max_bytes": max_bytes, "kv_dtype": kv_dtype, "compile": compile, "fuse": fuse}
    options = {"seed": seed, "return_logprobs": return_logprobs, "tokenizer": tokenizer, "drafts": drafts}
    options |= generation_options
    mode = BATCH._replace(watched=True)
    engine, prompts, count = _open(model, inputs, generation_config, _mode=mode, **storage, **options)

    def outputs() -> Generator[Output, None, None]:
        requests = loop.run(engine, loop.read(engine, prompts), lazy=True)
        with finishing(requests.close):
            yield from map(output_of, loop.succeeded(requests, count, progress_bar))

    return outputs()


def all_outputs(
    model: UserModel, inputs: Any, config: Any, progress_bar: bool, /, **options: Any
) -> list[list[Output]]:
    """Each prompt's outputs, in input order. Every prompt is checked before any work."""
    engine, prompts, _ = _open(model, inputs, config, **options)
    if not (groups := list(loop.read(engine, prompts))):
        return []
    requests = loop.run(engine, iter(groups), lazy=False)
    with finishing(requests.close):
        ended = {
            request: output_of(request)
            for request in loop.succeeded(requests, sum(map(len, groups)), progress_bar)
        }
    return [[ended[request] for request in group] for group in groups]


def _open(
    model: UserModel, inputs: Any, config: Any, /, **options: Any
) -> tuple[Engine, Iterator[loop.Numbered], int | None]:
    """The call's engine, its prompts, and how many requests they make by default, if that is known."""
    lengths: Any = options.get("max_new_tokens")
    lengths = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    lengths = list(lengths) if isinstance(lengths, Iterable) else None
    options |= {} if lengths is None else {"max_new_tokens": 1}  # a placeholder: each prompt gets its own
    engine = Engine(model, config, **options)
    inputs = engine._reader.prompts_of(inputs)
    count = len(inputs) if isinstance(inputs, Sized) else None
    if lengths is not None and count not in (None, len(lengths)):
        raise ValueError(
            f"max_new_tokens has {len(lengths)} entries: expected one for each of {count} prompts"
        )
    return engine, _numbered(engine, inputs, lengths), count and count * engine._defaults.num_sequences


def _numbered(
    engine: Engine, prompts: Iterable[Prompt], lengths: list[Any] | None
) -> Iterator[loop.Numbered]:
    """Each prompt with its index, its label, and any entry of a list of `max_new_tokens`."""
    index = -1
    for index, prompt in enumerate(prompts):
        label, own = f"inputs[{index}] (req_{engine._reader.next_index(index)})", {}
        if lengths is not None:
            if index >= len(lengths):
                raise ValueError(f"max_new_tokens has {len(lengths)} entries, and none for {label}")
            own["max_new_tokens"] = integer(f"max_new_tokens[{index}]", lengths[index], 1)
        yield index, prompt, label, own
    if lengths is not None and index + 1 < len(lengths):
        raise ValueError(f"max_new_tokens has {len(lengths)} entries, but there were {index + 1} prompts")
