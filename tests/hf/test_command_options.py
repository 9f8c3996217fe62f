"""kvops-generate: a record's own options, schemas, images, and what trainers save."""

import json
import re
import shutil
import subprocess
import sys

import peft
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, AutoProcessor, CLIPImageProcessorPil, LlavaProcessor

from kvops.hf.command import main
from scripts.lib.tiny_models import tiny_config, tiny_model
from tests.helpers import DEVICE
from tests.hf.batch.checks import alone
from tests.hf.batch.test_schemas import PET, by_byte
from tests.hf.checks import fresh
from tests.hf.models import tiny
from tests.hf.test_command import RECORDS, SAMPLED, folder, job, refused, tokenizer  # noqa: F401
from tests.hf.test_vision import LLAVA
from tests.processes import ROOT, fresh_python, path_from

# ruff: noqa: F811
pytestmark = pytest.mark.usefixtures("quick")
GREEDY = ["--max-new-tokens", "4"]


def save(job, *parts):
    job.model = job.input.with_name(f"model {len(list(job.input.parent.iterdir()))}")
    for part in parts:
        part.save_pretrained(job.model)


def answer(model, tokenizer, prompt, **options):
    return tokenizer.decode(alone(model, tokenizer(prompt)["input_ids"], **{"max_new_tokens": 4} | options))


def test_4_bits(job, tokenizer):
    job.write([{"prompt": "hi there " * 20}])
    (exact,) = job.run(*GREEDY, "--logprobs")
    job.output = job.output.with_name("rounded.jsonl")
    (rounded,) = job.run(*GREEDY, "--logprobs", "--kv-dtype", "int4")
    assert exact["logprobs"][0][0] == pytest.approx(rounded["logprobs"][0][0], abs=1e-5)
    assert exact["logprobs"][0][1] != pytest.approx(rounded["logprobs"][0][1], abs=1e-4)


def test_host_memory_changes_no_answer(job, monkeypatch, capsys):
    made, make = [], main.PagedCache
    monkeypatch.setattr(
        main, "PagedCache", lambda *args, **sizes: made.append(make(*args, **sizes)) or made[0]
    )
    job.write({"prompt": f"{word} there " * 20} for word in ("hi", "ho", "ha"))
    expected = job.run(*GREEDY)
    job.output = job.output.with_name("hosted.jsonl")
    assert job.run(*GREEDY, "--max-bytes", "70000", "--host-memory", "1.5MiB") == expected
    assert 0 < made[0].host_nbytes <= len(made[0]._host_memory.tensor) == 3 << 19
    with pytest.raises(SystemExit):
        job.run("--host-memory", "lots")
    assert "such as 26GB" in capsys.readouterr().err


def test_a_records_own_options_its_finish_reasons_and_its_logprobs(job, tokenizer, capsys):
    model, ids = tiny("llama"), tokenizer("hi")["input_ids"]
    tokens = alone(model, ids, max_new_tokens=4)
    own = [
        {"max_new_tokens": 2, "top_p": None},
        {"eos_token_id": tokens[2]},
        {"repetition_penalty": 3.0},
        None,
        {"eos_token_id": tokens[0]},
    ]
    job.write({"prompt": "hi", "generation_options": x, "temperature": 9, "n": 2} for x in own)
    results = job.run(*GREEDY, "--logprobs")
    lengths = [2, tokens.index(tokens[2]), 4, 4, 0]
    texts = [tokenizer.decode(tokens[:n]) for n in lengths]
    texts[2] = answer(model, tokenizer, "hi", repetition_penalty=3.0)
    assert [x["completions"] for x in results] == [[each] for each in texts]
    assert [x["finish_reasons"] for x in results] == [["length"], ["stop"], ["length"], ["length"], ["stop"]]
    assert [len(x["logprobs"][0]) for x in results] == [x["completion_tokens"][0] for x in results] == lengths
    logprobs = model(torch.tensor([ids + tokens], device=DEVICE)).logits[0, len(ids) - 1 : -1].log_softmax(1)
    assert results[3]["logprobs"] == [pytest.approx(logprobs[range(4), tokens].tolist(), abs=1e-4)]
    printed = capsys.readouterr().err
    assert printed.count("the fields n, temperature are only copied") == 1 and "tokens/s" in printed
    assert re.fullmatch(
        r"kvops-generate: 3 of 5 answers were cut at their length limit, and 1 were empty; "
        r"\d+% of new tokens from drafts, \d+% of prompt tokens cached",
        printed.splitlines()[-1],
    )

    job.output.write_bytes(job.output.read_bytes()[:-9])
    assert len(job.run(*GREEDY, "--logprobs")) == 5
    assert re.search("3 of 5 .* 1 were empty", capsys.readouterr().err)
    assert "logprobs was True" in refused(job, capsys, *GREEDY)


def test_a_records_number_of_samples_changes_no_others_draws(job):
    usual = job.run(*SAMPLED)
    job.output.unlink()
    counts = [5, 2, 1, 2, 3, 2]
    job.write(
        x | {"generation_options": {"num_return_sequences": n}} for x, n in zip(RECORDS, counts, strict=True)
    )
    expected = job.run(*SAMPLED)
    assert [len(set(x["completions"])) for x in expected] == counts
    assert [x["completions"] for x in expected[1::2]] == [x["completions"] for x in usual[1::2]]
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[:2]))
    assert job.run(*SAMPLED) == expected


def test_a_templates_arguments(job, tokenizer, capsys):
    (
        tokenizer := type(tokenizer).from_pretrained(job.model)
    ).chat_template = "{{ mood }} {{ messages[0].content }}"
    save(job, tiny("llama"), tokenizer)
    chat = {"messages": [{"role": "user", "content": "hi"}]}
    job.write([chat, chat | {"chat_template_kwargs": {"mood": "Sad"}}])
    results = job.run(*GREEDY, "--chat-template-kwargs", '{"mood": "glad"}')
    assert [x["completions"] for x in results] == [
        [answer(tiny("llama"), tokenizer, x)] for x in ("glad hi", "Sad hi")
    ]
    assert "chat_template_kwargs was {'mood': 'glad'}" in refused(job, capsys, *GREEDY)


def test_schemas(job, capsys):
    pytest.importorskip("llguidance")
    save(job, tiny("llama"), by_byte())
    (schema := job.input.with_name("pet.json")).write_text(json.dumps(PET), encoding="utf-8-sig")
    records = [{"prompt": "a"}, {"prompt": "b", "generation_options": {"json_schema": {"enum": [7]}}}]
    job.write([*records, {"prompt": "c", "generation_options": {"json_schema": {"type": "colour"}}}])
    assert "line 3: json_schema cannot be used" in refused(job, capsys, "--json-schema", str(schema))
    job.write(records)
    pet, seven = (json.loads(x["completions"][0]) for x in job.run("--json-schema", str(schema)))
    assert pet.keys() == {"name", "legs"} and seven == 7
    assert "json_schema was" in refused(job, capsys)


def test_a_checkpoint_that_defaults_to_beams(job, tokenizer, capsys):
    (model := fresh()).generation_config.update(num_beams=3, num_return_sequences=2, length_penalty=2.0)
    save(job, model, tokenizer)
    assert job.run(*GREEDY)[0]["completions"] == [answer(tiny("llama"), tokenizer, RECORDS[0]["prompt"])]
    assert "running without num_beams," in capsys.readouterr().err


def with_lora(model, base, **settings):
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False, **settings)
    )
    model.peft_config["default"].base_model_name_or_path = str(base)
    return model.eval()


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_adapters_folder(job, tokenizer, capsys):
    model = with_lora(fresh(), base := job.model)
    save(job, model)
    expected = answer(model, tokenizer, RECORDS[0]["prompt"])
    assert (
        job.run(*GREEDY)[0]["completions"]
        == [expected]
        != [answer(tiny("llama"), tokenizer, RECORDS[0]["prompt"])]
    )
    config = job.model / "adapter_config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"lora_alpha": 99}))
    assert "model was" in refused(job, capsys, *GREEDY)

    job.output.unlink()
    (model := fresh()).resize_token_embeddings(104)
    save(job, model := with_lora(model, base))
    assert job.run(*GREEDY)[0]["completions"] == [answer(model, tokenizer, RECORDS[0]["prompt"])]
    save(job, with_lora(fresh(num_hidden_layers=3), base))
    assert "has no place for the adapter's" in refused(job, capsys, *GREEDY)


def save_llava(job):
    tokenizer = by_byte()
    tokenizer.add_special_tokens({"extra_special_tokens": ["<image>"]})
    config = tiny_config("llava", **LLAVA | {"image_token_index": len(tokenizer) - 1})
    template = (
        "{% for m in messages %}{% for x in m.content %}{{ '<image>' if x.type == 'image' else x.text }}"
        "{% endfor %}</s>{% endfor %}"
    )
    pictures = CLIPImageProcessorPil(size={"shortest_edge": 8}, crop_size={"height": 8, "width": 8})
    processor = LlavaProcessor(pictures, tokenizer, 4, "default", template, num_additional_image_tokens=1)
    save(job, model := tiny_model(config, AutoModelForImageTextToText), processor)
    return model.to(DEVICE)


def picture(job, name, colour):
    (path := job.input.parent / "pictures" / name).parent.mkdir(exist_ok=True)
    Image.new("RGB", (12, 9), colour).save(path)
    parts = [{"type": "image", "path": f"pictures/{name}"}, {"type": "text", "text": "What?"}]
    return {"messages": [{"role": "user", "content": parts}]}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("adapted", [False, True], ids=["a checkpoint", "an adapter"])
def test_images(job, capsys, monkeypatch, adapted):
    model = save_llava(job)
    processor = AutoProcessor.from_pretrained(job.model)
    if adapted:
        save(job, model := with_lora(model, job.model))

    def expected(record):
        monkeypatch.chdir(job.input.parent)
        chat = [
            {
                "role": "user",
                "content": x["content"]
                if isinstance(x["content"], list)
                else [{"type": "text", "text": x["content"]}],
            }
            for x in record["messages"]
        ]
        inputs = processor.apply_chat_template(chat, tokenize=True, return_dict=True, return_tensors="pt").to(
            DEVICE
        )
        monkeypatch.chdir(ROOT)
        first = model(**inputs).logits[0, -1].log_softmax(0)
        return pytest.approx(float(first.max()), abs=1e-4)

    records = [
        picture(job, "a.png", "red"),
        picture(job, "b.jpg", "blue"),
        {"messages": [{"role": "user", "content": "Hi"}]},
    ]
    job.write(records[:2])
    job.run(*GREEDY, "--logprobs")
    job.write(records := [*records, picture(job, "c.png", "green")])
    found = [x["logprobs"][0][0] for x in job.run(*GREEDY, "--logprobs")]
    assert found == list(map(expected, records)) and len(set(found)) == 4

    picture(job, "c.png", "white")
    assert "line 4 of" in refused(job, capsys, *GREEDY, "--logprobs")
    job.output.unlink()
    (job.input.parent / "pictures/c.png").write_text("not a picture")
    assert "line 4: it cannot be made a prompt" in refused(job, capsys, *GREEDY)


@pytest.mark.slow
def test_from_an_installed_wheel(job, tmp_path):
    shutil.copytree(ROOT / "kvops", tmp_path / "source/kvops")
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, tmp_path / "source")
    site, pip = tmp_path / "site", [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    offline = ["--no-index", "--no-build-isolation"]
    subprocess.run([*pip, *offline, "--target", site, tmp_path / "source"], check=True)  # through a wheel
    model = save_llava(job)
    save(job, with_lora(model, job.model))
    options = {"json_schema": PET, "temperature": 2.0, "num_return_sequences": 2}
    job.write([picture(job, "a.png", "red") | {"generation_options": options}])
    command = site / "bin/kvops-generate", *job.arguments("--logprobs", "--chat-template-kwargs", "{}")
    process = fresh_python(*command, PYTHONPATH=path_from(site))
    assert process.returncode == 0 and "0 of 2 answers were cut" in process.stderr, process.stderr
    (result,) = job.results()
    assert [json.loads(x).keys() for x in result["completions"]] == [{"name", "legs"}] * 2 and all(
        result["logprobs"]
    )
