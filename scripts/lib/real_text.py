"""The prompts of the jobs on real text, by which drafts are timed. Random weights would write noise."""

import calendar
import colorsys
import difflib
import inspect
import shlex
import statistics
import sysconfig
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoTokenizer, PreTrainedTokenizerBase

from lib.engines import Tokens
from lib.harness import GPU
from lib.models import SMOLLM2

NEW_TOKENS, SAMPLES = (400, 8) if GPU else (4, 2)
SOURCE_TOKENS, NEW_SOURCE_TOKENS = (6144, 256) if GPU else (48, 4)

CODE: list[Any] = [colorsys.rgb_to_hsv, shlex.quote, calendar.monthrange, statistics.median, difflib.restore]
ARITHMETIC = [
    "A farm has 14 hens, and each lays 5 eggs a week. It sells 42 eggs. How many are left after 3 weeks?",
    "A train goes 60 km in 45 minutes. How far does it go in 2 hours and 15 minutes?",
    "Pens cost $3 and books $12. Mia buys 7 pens and 4 books, and pays with $100. What is her change?",
    "A tank holds 480 litres. One pipe adds 12 a minute, and another drains 4. When is it full?",
    "A class of 32 has 6 more girls than boys. How many boys are there?",
    "A coat costs $80. It is cut by 25%, and then a tax of 10% is added. What does it cost?",
    "A garden is 18 m by 11 m. Fence costs $7 a metre. What does a fence around it cost?",
    "Tom is 3 times as old as his son. In 12 years he will be twice as old. How old is each?",
]
FUNCTIONS = [
    "merges two sorted lists",
    "counts the words in a text file",
    "checks whether a string is a palindrome",
    "returns all primes below n",
    "finds the longest common prefix of a list of strings",
    "flattens a nested list",
    "converts a Roman numeral to an integer",
    "transposes a matrix",
]
STORIES = [
    "a lighthouse keeper",
    "a robot who learns to paint",
    "two sisters on a night train",
    "a dragon who is afraid of heights",
    "the last bookshop in town",
    "a lost dog in winter",
    "a baker and a thief",
    "a voyage to Mars",
]


class TextJob(NamedTuple):
    """Calls that run one after another. Each prompt gets `samples` answers of up to `new_tokens` tokens."""

    calls: list[Tokens]
    temperature: float  # 0 is greedy
    samples: int = SAMPLES
    new_tokens: int = NEW_TOKENS
    is_prefilled: bool = False  # whether the prompts are in the cache beforehand, and no answer ends early


@cache
def _tokenizer() -> PreTrainedTokenizerBase:
    return AutoTokenizer.from_pretrained(SMOLLM2)


def _chats(questions: list[str], in_a_call: int) -> list[Tokens]:
    chats = [[{"role": "user", "content": x}] for x in questions[: None if GPU else in_a_call]]
    prompts = _tokenizer().apply_chat_template(chats, add_generation_prompt=True)["input_ids"]
    return [prompts[i : i + in_a_call] for i in range(0, len(prompts), in_a_call)]


def repeat() -> TextJob:
    questions = [f"Repeat this code, and add type annotations:\n\n{inspect.getsource(x)}" for x in CODE]
    return TextJob(_chats(questions, 1), 0, samples=1)


def arithmetic() -> TextJob:
    return TextJob(_chats([f"{x} Solve it step by step." for x in ARITHMETIC], 2), 0.6)


def functions(temperature: float) -> TextJob:
    return TextJob(_chats([f"Write a Python function that {x}." for x in FUNCTIONS], 2), temperature)


def stories() -> TextJob:
    return TextJob(_chats([f"Write a story about {x}." for x in STORIES], 2), 1.0)


def long_source(rows: int) -> TextJob:
    """One call, which continues `rows` different stretches of Python's standard library."""
    rows, ids = rows if GPU else 2, list[int]()
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        if len(ids) < rows * SOURCE_TOKENS:
            ids += _tokenizer()(path.read_text("utf-8"), verbose=False)["input_ids"]
    prompts = [ids[i * SOURCE_TOKENS :][:SOURCE_TOKENS] for i in range(rows)]
    return TextJob([prompts], 1.0, samples=1, new_tokens=NEW_SOURCE_TOKENS, is_prefilled=True)
