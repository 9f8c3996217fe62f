"""Every causal or multimodal LM of the installed transformers that builds tiny, and the paths that it takes.

Each runs on text in fp32, beside stock `generate`: through `kvops.hf.generate`, padded and not, and for a
second turn on the returned cache; and through `generate_batch`, which is on pages or in padded batches.
Without a GPU nothing is captured, so a step that waits for the device is listed on the graph path too.
"""

import collections
import copy
import json
import multiprocessing
import warnings
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from lib.cli import Row, console, make_parser
from lib.harness import DEVICE
from lib.tiny_models import VOCAB, tiny_config, tiny_model
from rich import box
from rich.progress import track
from rich.table import Table
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedModel
from transformers.models.auto import modeling_auto

import kvops.hf
from kvops.hf.model import vision
from kvops.hf.model.internals import CACHE_KEY

# Each model type, and the class that builds it. A type that has both kinds of model is built multimodal.
ARCHITECTURES = {
    **dict.fromkeys(modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, AutoModelForCausalLM),
    **dict.fromkeys(modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES, AutoModelForImageTextToText),
}
GRAPH, FALLBACK, NOT_BUILT = "graph", "fallback", "not built"
OPTIONS: dict[str, Any] = {"max_new_tokens": 5, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}


def conversations(generate: Callable[..., Any], *, second_turn: bool) -> list[list[list[int]]]:
    """The sequences from a padded call, an unpadded call, and a padded second turn on the latter's cache."""
    ids = torch.randint(3, VOCAB // 2, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    prompt, turn, mask = ids[:, :8], ids[:, 8:], torch.ones_like(ids)
    mask[1, :3] = mask[0, 8:10] = 0
    padded = generate(prompt, attention_mask=mask[:, :8], **OPTIONS)
    first = generate(prompt, attention_mask=torch.ones_like(prompt), **OPTIONS, return_dict_in_generate=True)
    results = [padded, first.sequences]
    if second_turn:
        mask = torch.cat([torch.ones_like(first.sequences), mask[:, 8:]], 1)
        cache = {CACHE_KEY: first[CACHE_KEY]}
        ids = torch.cat([first.sequences, turn], 1)
        results.append(generate(ids, attention_mask=mask, **cache, **OPTIONS))
    return [result.tolist() for result in results]


def stock_conversations(model: PreTrainedModel) -> list[list[list[int]]]:
    """`conversations` by stock `generate`, without the second turn if the model cannot continue a cache."""
    try:
        return conversations(copy.deepcopy(model).generate, second_turn=True)
    except Exception:
        return conversations(copy.deepcopy(model).generate, second_turn=False)


def examine(name: str) -> Row:
    """Builds a model type tiny. Its row says which paths kvops takes, and whether the tokens are stock's."""
    transformers.logging.set_verbosity_error()
    row = {"architecture": name, "path": NOT_BUILT, "pages": "", "tokens": "", "reason": ""}
    with warnings.catch_warnings(action="ignore"):
        try:
            model = tiny_model(tiny_config(name), ARCHITECTURES[name]).to(DEVICE)
            expected = stock_conversations(model)
            prompts = [tokens[:length] for tokens, length in zip(expected[0], (8, 5), strict=True)]
            answers = [stock_answer(copy.deepcopy(model), prompt) for prompt in prompts]
        except Exception as error:
            return row | {"reason": repr(error)[:100]}
        try:
            found = conversations(partial(kvops.hf.generate, model), second_turn=len(expected) > 2)
            outputs = kvops.hf.generate_batch(model, prompts, **OPTIONS).values()
            single, batch = kvops.hf.explain(model).values()
        except Exception as error:
            return row | {"path": FALLBACK, "tokens": "none", "reason": repr(error)[:100]}
    is_stock = found == expected and [x.generated_tokens for x in outputs] == answers
    pages = "text and images" if vision.family_of(model) else "text"
    return row | {
        "path": FALLBACK if single.why else GRAPH,
        "pages": "no" if batch.why else pages,
        "tokens": "stock's" if is_stock else "other",
        "reason": (single.why or batch.why or "").partition(":")[0],
    }


def stock_answer(model: PreTrainedModel, prompt: list[int]) -> list[int]:
    """Stock `generate`'s new tokens for one unpadded prompt."""
    ids = torch.tensor([prompt], device=DEVICE)
    (text,) = model.generate(ids, attention_mask=torch.ones_like(ids), **OPTIONS)
    return text[-OPTIONS["max_new_tokens"] :].tolist()


def main() -> None:
    parser = make_parser(__doc__, reports=False)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write a row for each there")
    parser.add_argument("--jobs", type=int, default=2, metavar="N", help="processes")
    args = parser.parse_args()
    names = sorted(filter(args.filter.search, ARCHITECTURES))
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(args.jobs, spawn, torch.set_num_threads, (1,)) as pool:
        rows = list(track(pool.map(examine, names), "Running", len(names), transient=True))
    if args.json:
        args.json.write_text(json.dumps(rows, indent=1))

    groups = collections.defaultdict(list)
    for row in rows:
        reason = "" if row["path"] == NOT_BUILT else row["reason"]
        groups[row["path"], row["pages"], row["tokens"], reason].append(row["architecture"])
    title = f"transformers {transformers.__version__} on {DEVICE}"
    table = Table(
        "path", "pages", "tokens", "reason", "count", "architectures", title=title, box=box.MARKDOWN
    )
    for key, members in sorted(groups.items(), key=lambda group: -len(group[1])):
        table.add_row(*key, str(len(members)), ", ".join(members))
    console.print(table)
    if wrong := [row["architecture"] for row in rows if row["tokens"] in ("other", "none")]:
        raise SystemExit(f"Not stock's tokens: {', '.join(wrong)}")


if __name__ == "__main__":
    main()
