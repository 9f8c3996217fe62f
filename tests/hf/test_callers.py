"""Libraries that call `model.generate` themselves, on an enabled SmolLM2."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer, pipeline

import kvops.hf
from kvops.hf.runner.runner import Runner
from scripts.lib.tiny_models import tiny_config, tiny_model
from tests.helpers import DEVICE
from tests.hf.checks import no_fallback
from tests.hf.test_vision import MODELS

pytestmark = [no_fallback, pytest.mark.hub, pytest.mark.callers, pytest.mark.usefixtures("quick")]

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTIONS = [
    "The capital of France is",
    "Two and two make",
    "On a clear day, the colour of the sky is",
    "Ice is",
]


@pytest.fixture
def model():
    return AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32).to(DEVICE)


@pytest.fixture
def tokenizer():
    return AutoTokenizer.from_pretrained(NAME, padding_side="left")


@pytest.fixture
def steps(monkeypatch):
    """For each step of kvops' loop, what its graph would be kept under; None if it would not be kept."""
    taken, step = [], Runner.step

    def counted(runner, **inputs):
        outputs = step(runner, **inputs)
        taken.append(runner.snapshot.facts if runner.snapshot.complete else None)
        return outputs

    monkeypatch.setattr(Runner, "step", counted)
    return taken


def test_pipeline(model, tokenizer, steps):
    def answers():
        writer = pipeline("text-generation", model=model, tokenizer=tokenizer)
        return writer(QUESTIONS, batch_size=4, max_new_tokens=5, do_sample=False)

    expected = answers()
    kvops.hf.enable(model)
    assert answers() == expected and len(steps) >= 4


def test_lm_eval(model, tokenizer, paged_steps, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    records = tmp_path / "questions.jsonl"
    records.write_text(
        "".join(json.dumps({"question": each, "answer": "Paris"}) + "\n" for each in QUESTIONS)
    )
    task = {
        "task": "questions",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(records)}, "cache_dir": str(tmp_path)},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "question",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [".", "\n"], "max_gen_toks": 8, "do_sample": False},
        "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    }

    def answers():
        harness = HFLM(model, tokenizer=tokenizer, batch_size=4)
        manager = TaskManager(include_defaults=False)
        results = simple_evaluate(harness, tasks=[dict(task)], task_manager=manager, bootstrap_iters=0)
        return [sample["resps"][0][0] for sample in results["samples"]["questions"]]

    expected = answers()
    kvops.hf.enable(model)
    assert answers() == expected and "Paris" in expected[0] and paged_steps


@pytest.mark.parametrize(
    "adapter, batching, drafts",
    [(False, False, None), (True, False, None), (True, True, False), (True, False, "self")],
    ids=["all weights", "LoRA", "generate_batch", "drafts"],
)
def test_grpo(model, tokenizer, steps, paged_steps, tmp_path, adapter, batching, drafts):
    from datasets import Dataset
    from peft import LoraConfig
    from trl import GRPOConfig, GRPOTrainer

    config = GRPOConfig(
        tmp_path,
        max_steps=3,
        per_device_train_batch_size=4,
        num_generations=2,
        max_completion_length=5,
        learning_rate=1e-4,
        optim="sgd",
        bf16=DEVICE.type == "cuda",
        use_cpu=DEVICE.type == "cpu",
        save_strategy="no",
        report_to=[],
        use_transformers_continuous_batching=batching,
    )
    trainer = GRPOTrainer(
        kvops.hf.enable(model, drafts=drafts),
        lambda completions, **kwargs: [float(len(text)) for text in completions],
        config,
        train_dataset=Dataset.from_dict({"prompt": QUESTIONS}),
        processing_class=tokenizer,
        peft_config=LoraConfig(r=4, task_type="CAUSAL_LM") if adapter else None,
    )
    trained = [x for x in trainer.model.parameters() if x.requires_grad][-1]
    before = trained.detach().clone()
    trainer.train()
    assert len(steps) == 12 and None not in steps and steps[-1] == steps[4]  # or three drafts and their check
    assert paged_steps.count([4] * 4) == (3 if drafts else 0)
    assert len(paged_steps[0]) == 2 and not torch.equal(trained, before)  # a prefill of each distinct prompt


@pytest.mark.parametrize("with_images", [False, True], ids=["text", "images"])
def test_grpo_on_a_hybrid(tokenizer, paged_steps, tmp_path, with_images):
    from datasets import Dataset
    from PIL import Image
    from transformers import Qwen2VLImageProcessorPil, Qwen3VLProcessor
    from trl import GRPOConfig, GRPOTrainer

    class Processor(Qwen3VLProcessor):
        """With no video processor, which needs torchvision."""

        def check_argument_for_proper_class(self, name, argument):
            return type(argument)

    marks = ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>", "<|video_pad|>"]
    tokenizer.add_special_tokens({"extra_special_tokens": marks})
    names = ["image_token_id", "vision_start_token_id", "vision_end_token_id", "video_token_id"]
    changes = MODELS["qwen3_5"][0] | dict(zip(names, tokenizer.convert_tokens_to_ids(marks), strict=True))
    config = tiny_config(
        "qwen3_5", **changes | {"text_config": changes["text_config"] | {"vocab_size": len(tokenizer)}}
    )
    model = tiny_model(config, AutoModelForImageTextToText).to(DEVICE).requires_grad_()
    template = (
        "{% for part in messages[0].content %}"
        "{{ '<|vision_start|><|image_pad|><|vision_end|>' if part.type == 'image' else part.text }}"
        "{% endfor %}:"
    )
    pictures = Qwen2VLImageProcessorPil(patch_size=config.vision_config.patch_size, min_pixels=64**2)
    records = {
        "prompt": [
            [{"role": "user", "content": [{"type": "image"}] * with_images + [{"type": "text", "text": x}]}]
            for x in QUESTIONS
        ]
    }
    if with_images:
        records["image"] = [Image.new("RGB", (64, 96), (60 * i, 9, 9)) for i in range(4)]
    settings = {"per_device_train_batch_size": 4, "num_generations": 2, "max_completion_length": 5}
    trainer = GRPOTrainer(
        kvops.hf.enable(model),
        lambda completions, **kwargs: [float(len(each[0]["content"])) for each in completions],
        GRPOConfig(
            tmp_path,
            max_steps=2,
            **settings,
            bf16=False,
            use_cpu=DEVICE.type == "cpu",
            save_strategy="no",
            report_to=[],
        ),
        train_dataset=Dataset.from_dict(records),
        processing_class=Processor(pictures, tokenizer, None, chat_template=template),
    )
    before = model.lm_head.weight.detach().clone()
    trainer.train()
    assert list(map(len, paged_steps)) == [2, 4, 4, 4, 4] * 2 and not torch.equal(
        model.lm_head.weight, before
    )
