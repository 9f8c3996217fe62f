"""The lm-eval back end gives HFLM's results, through lm-eval's own evaluator."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.helpers import DEVICE
from tests.hf.checks import no_fallback
from tests.hf.models import tiny
from tests.processes import Python
from tests.released.jobs import by_character

pytestmark = [no_fallback, pytest.mark.callers, pytest.mark.usefixtures("quick")]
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
        harness = kind(
            model, tokenizer=AutoTokenizer.from_pretrained(name), max_length=16
        )  # which cuts contexts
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


def test_the_module_is_lm_evals_command(tmp_path):
    for part in (tiny("llama"), small_tokenizer()):
        part.save_pretrained(tmp_path / "model")
    (tmp_path / "tasks").mkdir()
    (task := tmp_path / "tasks/choices.yaml").write_text(json.dumps(tasks_in(tmp_path)[0]))
    model = ["--model", "kvops", "--model_args", f"pretrained={tmp_path / 'model'}", "--device", "cpu"]
    process = Python("-m", "kvops.hf.lm_eval", *model, "--tasks", str(task)).wait()
    assert process.returncode == 0 and "|acc" in process.stdout, process.stderr
