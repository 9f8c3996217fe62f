"""The lm-eval back end gives HFLM's results, through lm-eval's own evaluator."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from kvops.hf import Engine
from kvops.hf.engine import scheduler
from tests.helpers import DEVICE
from tests.hf.checks import no_fallback
from tests.hf.models import tiny
from tests.processes import Python
from tests.released.jobs import by_character

pytestmark = [no_fallback, pytest.mark.callers, pytest.mark.usefixtures("quick")]
KINDS = ["loglikelihood", "loglikelihood_rolling", "generate_until"]
FACTS = {
    "The capital of France is": "Paris",
    "Two and two make": "four",
    "Snow is": "white",
    "Cows drink": "water",
}


def small_tokenizer():
    (tokenizer := by_character()).eos_token = "<s>"
    return tokenizer


def tasks_in(folder):
    records = folder / "facts.jsonl"
    rows = [
        {"question": x, "answer": y, "place": i, "story": f"{x} {y}. " * 6}
        for i, (x, y) in enumerate(FACTS.items())
    ]
    records.write_text("".join(json.dumps(row) + "\n" for row in rows))
    data = {"data_files": {"test": str(records)}, "cache_dir": str(folder)}
    kinds = {
        "multiple_choice": {
            "doc_to_target": "place",
            "doc_to_choice": list(FACTS.values()),
            "num_fewshot": 2,
        },
        "loglikelihood_rolling": {"doc_to_text": "", "doc_to_target": "story"},
        "generate_until": {
            "generation_kwargs": {"until": [".", "\n\n"], "max_gen_toks": 6, "do_sample": False}
        },
    }
    common = {
        "dataset_path": "json",
        "dataset_kwargs": data,
        "test_split": "test",
        "doc_to_text": "question",
        "doc_to_target": "answer",
    }
    return [common | {"task": kind, "output_type": kind} | own for kind, own in kinds.items()]


@pytest.mark.hub
def test_simple_evaluate_gives_hflms_results(paged_steps, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    from kvops.hf.lm_eval import KvopsLM

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(DEVICE)

    def responses(kind):
        harness = kind(model, tokenizer=AutoTokenizer.from_pretrained(name), max_length=16)  # cuts contexts
        manager = TaskManager(include_defaults=False)
        results = simple_evaluate(harness, tasks=tasks_in(tmp_path), task_manager=manager, bootstrap_iters=0)
        return {task: [x["filtered_resps"] for x in samples] for task, samples in results["samples"].items()}

    expected, found = responses(HFLM), responses(KvopsLM)
    assert found["generate_until"] == expected["generate_until"] and "Paris" in found["generate_until"][0][0]
    for task in ("multiple_choice", "loglikelihood_rolling"):
        torch.testing.assert_close(
            torch.tensor(found[task]), torch.tensor(expected[task]), rtol=1e-4, atol=1e-4
        )
    assert len(paged_steps) < 16


@pytest.mark.parametrize(
    "options", [{}, {"num_beams": 2}, {"repetition_penalty": 2.0}], ids=["greedy", "beams", "a penalty"]
)
def test_a_stop_string_counts_only_within_the_answer(options):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    from kvops.hf.lm_eval import KvopsLM

    def answers(kind, until):
        each = {"until": until, "max_gen_toks": 9, **options}
        requests = [Instance("generate_until", {}, (text, each), i) for i, text in enumerate(FACTS)]
        return kind(tiny("llama"), tokenizer=small_tokenizer()).generate_until(requests)

    whole = answers(HFLM, [])
    until = ["s" + whole[0][0], whole[1][3:5]]  # the first prompt ends with an s
    assert whole != answers(KvopsLM, until) == answers(HFLM, until)


def harnesses(model, **settings):
    from lm_eval.models.huggingface import HFLM

    from kvops.hf.lm_eval import KvopsLM

    return [kind(model, tokenizer=small_tokenizer(), **settings) for kind in (HFLM, KvopsLM)]


def test_a_kv_dtype_reaches_every_request_or_refuses_it(paged_steps):
    from kvops.hf.lm_eval import KvopsLM

    exact, rounded = (KvopsLM(tiny("llama"), tokenizer=small_tokenizer(), kv_dtype=x) for x in (None, "int8"))
    requests = requests_of("loglikelihood", FACTS)
    assert 0 < abs(exact.loglikelihood(requests)[0][0] - rounded.loglikelihood(requests)[0][0]) < 0.1
    four_bits = KvopsLM(tiny("llama"), tokenizer=small_tokenizer(), kv_dtype="int4")
    requests = requests_of("generate_until", FACTS)
    assert four_bits.generate_until(requests) == exact.generate_until(requests)
    with pytest.raises(ValueError, match="num_beams"):
        four_bits.generate_until(requests_of("generate_until", FACTS, num_beams=2))


def requests_of(kind, texts, **options):
    from lm_eval.api.instance import Instance

    def rest(i):
        generation = {"until": [], "max_gen_toks": 6} | options
        return {"loglikelihood": (" is" * (i + 1),), "generate_until": (generation,)}.get(kind, ())

    return [Instance(kind, {}, (text, *rest(i)), i) for i, text in enumerate(texts)]


def assert_same(found, expected):
    if isinstance(expected[0], str):
        assert found == expected
    else:
        torch.testing.assert_close(torch.tensor(found), torch.tensor(expected), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_results_are_cached_as_they_finish(kind, tmp_path, monkeypatch):
    from lm_eval.api.model import CachingLM, hash_args

    monkeypatch.setattr(scheduler, "MAX_ROWS", 1)  # so that requests finish in turn
    stock, ours = harnesses(tiny("llama"), max_length=32)
    requests = requests_of(kind, [f"{x} " * 2 if "rolling" in kind else x for x in FACTS], max_length=28)
    expected, step, steps = getattr(stock, kind)(requests), Engine._step, []

    def interrupted(engine):
        steps.append(engine.pending)
        if steps[-1] <= steps[0] // 2:
            raise KeyboardInterrupt
        return step(engine)

    cached = CachingLM(ours, str(tmp_path / "requests.db"))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Engine, "_step", interrupted)
        getattr(cached, kind)(requests)
    kept = [request for request in requests if hash_args(kind, request.args) in cached.dbdict]
    assert 0 < len(kept) < len(requests) and ("rolling" in kind or len(kept) == steps[0] - steps[-1])
    assert_same(getattr(cached, kind)(requests), expected)
    cached.dbdict.close()


@pytest.mark.filterwarnings("ignore:.*positions")
@pytest.mark.parametrize("kind", KINDS)
def test_a_rope_model_runs_past_its_stated_positions(kind):
    stock, ours = harnesses(tiny("llama", max_position_embeddings=64), max_length=100)
    requests = requests_of(kind, ["Snow is white. " * n for n in (1, 5, 9)] + [""] * ("rolling" in kind))
    assert_same(getattr(ours, kind)(requests), getattr(stock, kind)(requests))


def test_a_table_of_positions_is_still_a_limit():
    _, ours = harnesses(tiny("gpt2", max_position_embeddings=16), max_length=100)
    with pytest.raises(ValueError, match="has 16 positions"):
        ours.loglikelihood(requests_of("loglikelihood", ["Snow is white. "]))


@pytest.mark.parametrize("think_end", [None, str, int])
def test_each_answer_is_hflms_at_batch_size_1(think_end):
    stock, ours = harnesses(tiny("llama"), max_length=26)
    requests = requests_of("generate_until", FACTS, max_length=23)  # which counts each prompt's own tokens
    requests += requests_of("generate_until", ["<s>Snow", "Ice"], max_gen_toks=3)
    if think_end is not None:
        letter = stock.generate_until(requests[2:3])[0][2]
        token = letter if think_end is str else stock.tok_encode(letter)[0]
        stock.think_end_token = ours.think_end_token = token
    assert ours.generate_until(requests) == stock.generate_until(requests)


@pytest.mark.parametrize("options", [{"max_length": 4}, {"max_gen_toks": 26}], ids=["prompt", "answer"])
def test_a_length_that_leaves_no_room(options):
    _, ours = harnesses(tiny("llama"), max_length=26)
    with pytest.raises(ValueError, match="max_length"):
        ours.generate_until(requests_of("generate_until", ["Snow is"], **options))


def test_model_generate_needs_no_mask():
    ids = torch.tensor([[5, 6, 7]], device=DEVICE)
    expected, found = (each._model_generate(ids, 8, ["."]) for each in harnesses(tiny("llama")))
    assert torch.equal(found, expected)


def test_the_module_is_lm_evals_command(tmp_path):
    for part in (tiny("llama"), small_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "tasks").mkdir()
    (task := tmp_path / "tasks/choices.yaml").write_text(json.dumps(tasks_in(tmp_path)[0]))
    model = ["--model", "kvops", "--model_args", f"pretrained={tmp_path / 'model'}", "--device", "cpu"]
    process = Python("-m", "kvops.hf.lm_eval", *model, "--tasks", str(task)).wait()
    assert process.returncode == 0 and "|acc" in process.stdout, process.stderr
