"""kvops-generate, on a tiny model in a folder."""

import csv
import gc
import gzip
import importlib.metadata
import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest
import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from kvops.hf.command import loading
from kvops.hf.command import main as command
from kvops.hf.command.output import Output
from kvops.hf.engine import sampler
from tests.helpers import GPU
from tests.hf.batch.checks import alone, page_bytes
from tests.hf.checks import fresh
from tests.hf.models import tiny
from tests.processes import Python, torchrun
from tests.released.jobs import by_character

pytestmark = pytest.mark.usefixtures("quick")
SAMPLED = ["--max-new-tokens", "5", "--temperature", "2", "--num-return-sequences", "2", "--seed", "3"]
EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_group": 2,
    "topk_group": 2,
    "moe_intermediate_size": 16,
}
CUT = {"finish_reasons": ["length"], "completion_tokens": [6]}
NAN_AT_LINES_1_AND_4 = "in.jsonl, line 1, line 4: the scores for token 1 of its answer hold a NaN"
RECORDS = [{"id": i, "prompt": f"question {'x' * i}"} for i in range(6)]


@pytest.fixture(scope="module")
def tokenizer():
    return by_character()


@pytest.fixture(scope="module")
def folder(tmp_path_factory, tokenizer):
    path = tmp_path_factory.mktemp("model")
    tiny("llama").save_pretrained(path)
    tokenizer.save_pretrained(path)
    return path


@pytest.fixture
def job(tmp_path, folder):
    class Files:
        model, input, output = folder, tmp_path / "in.jsonl", tmp_path / "out.jsonl"

        def write(self, records):
            self.input.write_text("".join(json.dumps(record) + "\n" for record in records))

        def arguments(self, *options):
            return [str(self.model), str(self.input), str(self.output), *options]

        def run(self, *options):
            command.main(self.arguments(*options))
            return self.results()

        def results(self):
            return sorted(map(json.loads, self.output.read_bytes().splitlines()), key=lambda x: x["line"])

    files = Files()
    files.write(RECORDS)
    return files


def refused(job, capsys, *options):
    before = job.output.read_bytes() if job.output.exists() else b""
    with pytest.raises(SystemExit) as caught:
        job.run(*options)
    assert caught.value.code == 1 and before == (job.output.read_bytes() if job.output.exists() else b"")
    return capsys.readouterr().err


@pytest.mark.skipif(GPU, reason="it may run from a folder there")
def test_it_is_installed():
    (script,) = {*importlib.metadata.entry_points(group="console_scripts", name="kvops-generate")}
    assert script.load() is command.main


def test_prompts_and_chats_as_windows_saves_them(job, tokenizer, capsys):
    chat = '{"messages": [{"role": "user", "content": "hi"}], "prompt": null}'
    job.input.write_bytes(
        f'\ufeff{{"prompt": "caf\u00e9\u2028", "n": 1.10000000000000000001}}\r\n\r\n {chat} '.encode()
    )
    first, second = job.run("--max-new-tokens", "6", "--temperature", "0")
    expected = [
        alone(tiny("llama"), tokenizer(x)["input_ids"], max_new_tokens=6)
        for x in ("caf\u00e9\u2028", "user:hi >")
    ]
    texts = tokenizer.batch_decode(expected)
    assert first == {
        "prompt": "caf\u00e9\u2028",
        "n": 1.1,
        "line": 1,
        "completions": texts[:1],
        "prompt_tokens": 5,
        **CUT,
    }
    assert second == json.loads(chat) | {"line": 3, "completions": texts[1:], "prompt_tokens": 9, **CUT}
    assert b"1.10000000000000000001" in job.output.read_bytes() and "2/2" in capsys.readouterr().err


def test_a_prompt_in_any_field_and_as_a_chat(job, capsys):
    chat, options = [{"role": "user", "content": "hi"}], ["--max-new-tokens", "4"]

    def answer(record, *flags):
        job.output.unlink(missing_ok=True)
        job.write([record])
        (result,) = job.run(*options, *flags)
        assert result.items() >= record.items()
        return result["completions"]

    of_text, of_chat = answer({"prompt": "hi"}), answer({"messages": chat})
    assert of_text != of_chat == answer({"prompt": chat}) == answer({"prompt": "hi"}, "--chat")
    assert of_chat == answer({"prompt": "no", "messages": chat}, "--prompt-field", "messages", "--chat")
    assert of_text == answer({"question": "hi", "prompt": "no"}, "--prompt-field", "question")
    assert "chat was None and is True" in refused(job, capsys, *options, "--prompt-field=question", "--chat")
    assert "prompt_field was 'question'" in refused(job, capsys, *options)
    assert 'line 1: it has no "q". Its' in refused(job, capsys, "--prompt-field", "q")


def test_a_record_keeps_counts_of_its_own(job, capsys):
    job.write([{"prompt": "abc", "prompt_tokens": "many"}, {"prompt": "abcd"}])
    results = job.run(*SAMPLED)
    assert [x["prompt_tokens"] for x in results] == ["many", 4] and "completion_tokens" in results[0]
    assert job.output.read_text().count("prompt_tokens") == 2 and job.run(*SAMPLED) == results
    assert "keep their own prompt_tokens" in capsys.readouterr().err


def test_it_resumes_from_any_byte_with_the_same_draws(job):
    expected, whole = job.run(*SAMPLED), job.output.read_bytes()
    assert all(len(set(record["completions"])) == 2 for record in expected)
    ends = [i for i, byte in enumerate(whole) if byte == ord("\n")]
    for size in (0, 5, ends[1], ends[1] + 1, ends[3] + 9, len(whole)):
        job.output.write_bytes(whole[:size])
        assert job.run(*SAMPLED) == expected
    job.write([*RECORDS, {"prompt": "one more"}])
    assert job.run(*SAMPLED, "--max-bytes", "99999")[:-1] == expected


def test_the_output_of_another_job_is_refused(job, capsys, tmp_path, tokenizer):
    job.run(*SAMPLED)
    assert "seed was 3 and is 4" in refused(job, capsys, *SAMPLED[:-1], "4")
    assert "top_p was None and is 0.5" in refused(job, capsys, *SAMPLED, "--top-p", "0.5")
    job.write([RECORDS[0], RECORDS[1] | {"id": 9}, *RECORDS[2:]])
    assert "line 2 of" in refused(job, capsys, *SAMPLED)
    job.write(RECORDS[:4])
    assert "line 5 of" in refused(job, capsys, *SAMPLED)
    job.write(RECORDS)
    writer = Output(job.output)
    assert "another job" in refused(job, capsys, *SAMPLED)
    writer.write(b"{}\n", {})
    writer.close()
    assert "damaged at its line 7" in refused(job, capsys, *SAMPLED)

    model, job.model = fresh(), tmp_path / "trained"
    model.lm_head.weight[5, 5] += 1
    for part in (model, tokenizer):
        part.save_pretrained(job.model)
    assert "model was" in refused(job, capsys, *SAMPLED)
    job.output.with_name("out.jsonl.job").unlink()
    assert "does not say what wrote it" in refused(job, capsys, *SAMPLED)
    job.output = job.input
    assert "another than the input" in refused(job, capsys, *SAMPLED)


@pytest.mark.parametrize("old_format", [False, True], ids=["a new job", "a job of format 2"])
def test_a_checkpoint_whose_buffers_changed_is_refused(job, capsys, tmp_path, tokenizer, old_format):
    model, job.model, options = fresh("deepseek_v3", **EXPERTS), tmp_path / "moe", ["--max-new-tokens", "1"]
    for part in (model, tokenizer):
        part.save_pretrained(job.model)
    job.write(RECORDS[:1])
    expected = job.run(*options)
    if old_format:
        stored = json.loads((path := tmp_path / "out.jsonl.job").read_text())
        del stored["buffers"]
        path.write_text(json.dumps(stored | {"format": 2}))
        assert job.run(*options) == expected
    next(x for name, x in model.named_buffers() if name.endswith("correction_bias"))[1] += 1
    model.save_pretrained(job.model)
    assert "buffers was" in refused(job, capsys, *options)


def test_a_buffer_that_no_checkpoint_stores_does_not_count(folder):
    loaded = loading.load(str(folder), None, torch.device("cpu"), with_images=False)
    before = loaded.digest(), loaded.buffers_digest()
    loaded.model.model.rotary_emb.inv_freq += 1
    assert (loaded.digest(), loaded.buffers_digest()) == before


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', "JSON list"),
        (b'{"text": "a", "id": 1}', 'fields are "text", "id": name the prompt'),
        (b'{"prompt": "a", "messages": []}', 'both "prompt" and "messages"'),
        (b'{"prompt": 5}', "text"),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": "\\n"}', "is empty"),  # to this tokenizer
        (b'{"prompt": "caf\xe9"}', "UTF-8"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "a", "line": 1}', "overwrite"),
        (b'{"messages": [{"role": "user"}]}', "content"),
        (b'{"messages": [{"role": "user", "content": [1]}]}', "cannot be made a prompt"),
        (b'{"prompt": "%s"}' % (b"x" * 400), "max_bytes is 99999"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image", "path": "a.png"}]}]}', "a.png"),
        (
            b'{"messages": [{"role": "user", "content": [{"type": "image", "url": "https://example.com/a"}]}]}',
            "URL",
        ),
        (
            b'{"messages": [{"role": "user", "content": [{"type": "image", "path": "in.jsonl"}]}]}',
            "only text",
        ),
        (
            b'{"prompt": "a", "generation_options": {"max_tokens": 3}}',
            "called max_tokens (use max_new_tokens)",
        ),
        (b'{"prompt": "a", "generation_options": {"input_ids": [3]}}', "no option called input_ids"),
        (b'{"prompt": "a", "generation_options": {"temperature": "hot"}}', "expected a number"),
        (b'{"prompt": "a", "generation_options": {"num_beams": 2}}', "num_beams"),
        (b'{"prompt": "a", "generation_options": [1]}', "an object"),
        (b'{"prompt": "a", "chat_template_kwargs": {"x": 1}}', "no template"),
        (b'{"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]}', "only text"),
        (b'{"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}', "only text"),
    ],
    ids=range(24),
)
def test_a_bad_record_is_named_by_its_line(job, capsys, line, cause):
    """Before any work, though it is far beyond the first batch."""
    job.input.write_bytes(b'{"prompt": "a"}\n' * 599 + b"\n" + line)
    message = refused(job, capsys, "--max-bytes", "99999").splitlines()[-1]
    assert "in.jsonl, line 601: " in message and cause in message


@pytest.mark.parametrize("flag, ours", [("--max-tokens", "--max-new-tokens"), ("--n", "--num-return")])
def test_a_flag_by_another_engines_name_is_told_ours(job, capsys, flag, ours):
    with pytest.raises(SystemExit):
        job.run(flag, "3")
    assert f"argument {flag}: use {ours}" in capsys.readouterr().err


def test_nothing_is_printed_below_an_error(job, capsys):
    job.write([{"prompt": "a", "generation_options": {"n": 2}}])
    refused(job, capsys)
    gc.collect()
    assert not capsys.readouterr().err


def as_parquet(path, records):
    table = pytest.importorskip("pyarrow").Table.from_pylist(records)
    pytest.importorskip("pyarrow.parquet").write_table(table, path)


def as_csv(path, records, delimiter=","):
    with path.open("w", encoding="utf-8-sig", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([records[0], *(x.values() for x in records)])


@pytest.mark.parametrize(
    "name, kind, write",
    [
        ("in.jsonl", "parquet", as_parquet),
        (
            "in.jsonl",
            "gzip",
            lambda path, x: path.write_bytes(gzip.compress("\n".join(map(json.dumps, x)).encode())),
        ),
        ("my prompts.json", "JSON array", lambda path, x: path.write_text(json.dumps(x))),
        ("in.json", "JSON array", lambda path, x: path.write_text(json.dumps(x, indent=1), "utf-8-sig")),
        ("in.CSV", "CSV", lambda path, x: as_csv(path, x, ";")),
        ("in.txt", "CSV", lambda path, x: as_csv(path, x, "\t")),
    ],
    ids=range(6),
)
def test_another_kind_of_file_is_told_a_command_that_converts_it(job, capsys, name, kind, write):
    records = [{"prompt": 'caf\u00e9, "a";\nb', "id": "007"}, {"prompt": "c", "id": ""}]
    job.input = job.input.with_name(name)
    write(job.input, records)
    cause, _, converter = refused(job, capsys).partition("To convert it: ")
    assert kind in cause and "expected JSONL" in cause
    subprocess.run(re.sub("^python", sys.executable, converter), shell=True, check=True)
    (converted,) = job.input.parent.glob("*.converted.jsonl")
    assert list(map(json.loads, converted.read_text().splitlines())) == records


@pytest.mark.parametrize("text, cause", [('["a"]\n["b"]', "JSON list"), ("Hello, you\nWhy, me", "not JSON")])
def test_lines_that_only_look_like_another_kind(job, capsys, text, cause):
    job.input.write_text(text)
    assert re.search(f"line 1: .*{cause}", refused(job, capsys))


@pytest.mark.parametrize(
    "options",
    [
        {"bad_words_ids": [[999]]},
        {"sequence_bias": [[[5, 999], 1.0]]},
        {"forced_eos_token_id": 999},
        {"watermarking_config": {"bias": 2.0}},
        {"do_sample": "false"},
        {"do_sample": "false", "temperature": 0},
        {"num_return_sequences": 16385},
        {"top_k": "many"},
    ],
    ids=" ".join,
)
def test_a_bad_option_is_found_before_any_work(job, capsys, options):
    job.write([*RECORDS[:2], {"prompt": "a", "generation_options": options}])
    message = refused(job, capsys, "--max-new-tokens", "2").splitlines()[-1]
    assert "in.jsonl, line 3: " in message and next(iter(options)) in message and ": it:" not in message


def break_records(job, tokenizer, lines):
    """The model gives NaN after a "!", which the records at `lines` get."""
    model, job.model = fresh(), job.input.with_name("broken")
    model.model.embed_tokens.weight[tokenizer("!")["input_ids"]] = torch.nan
    model.generation_config.suppress_tokens = tokenizer("!")["input_ids"]
    for part in (model, tokenizer):
        part.save_pretrained(job.model)
    job.write({"prompt": "no!"} if line in lines else x for line, x in enumerate(RECORDS, 1))


def test_a_failed_record_costs_no_other(job, tokenizer, capsys):
    break_records(job, tokenizer, [1, 4])
    with pytest.raises(SystemExit, match="1"):
        job.run(*SAMPLED)
    assert NAN_AT_LINES_1_AND_4 in capsys.readouterr().err.splitlines()[-1]
    assert [x["line"] for x in job.results()] == [2, 3, 5, 6]
    assert NAN_AT_LINES_1_AND_4 in refused(job, capsys, *SAMPLED)
    job.write(RECORDS)
    written, mended = job.output.read_bytes(), job.run(*SAMPLED)
    assert job.output.read_bytes().startswith(written)
    job.output.unlink()
    assert mended == job.run(*SAMPLED)


def test_one_failed_sequence_fails_its_record(job, capsys, monkeypatch):
    draw = sampler.draw

    def spoiled(logits, rows, requests, drafts):
        for row, request in zip(rows, requests, strict=True):
            if request.index % 2 and request.prompt_index < 3 and request.num_tokens > request.prompt_len:
                logits[row] = torch.nan
        return draw(logits, rows, requests, drafts)

    monkeypatch.setattr(sampler, "draw", spoiled)
    monkeypatch.setattr(command, "MAX_FAILURES_NAMED", 2)
    with pytest.raises(SystemExit, match="1"):
        job.run(*SAMPLED, "--min-new-tokens", "2")
    message = capsys.readouterr().err.splitlines()[-1]
    assert "line 1, line 2: the scores" in message and "; and 1 more" in message
    assert [x["line"] for x in job.results()] == [4, 5, 6]


def test_with_no_length_answers_are_whole(job):
    job.write(RECORDS[:1])
    assert len(job.run("--max-bytes", str(2 * page_bytes(tiny("llama"))))[0]["completions"][0]) > 50


PIECES = ["<pad>", "<s>", "</s>", "<turn>", "<call>", "<unk>", *["▁Snow", "▁melts", "▁user", "▁.", "ow"]]
TEMPLATE = """{{ bos_token }}{% for m in messages %}{{ m.content }}<turn>{% endfor %}\
{{ 'user' * add_generation_prompt }}"""


@pytest.fixture
def scripted(job, tmp_path, monkeypatch):
    """Runs one record on a SentencePiece tokenizer and a model that writes `pieces`.

    Returns the prompt's pieces, and the completion.
    """
    core = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in PIECES], unk_id=5))
    core.pre_tokenizer, core.decoder = tokenizers.pre_tokenizers.Metaspace(), tokenizers.decoders.Metaspace()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    core.add_special_tokens(PIECES[:6])
    options = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    job.model, prompts, draw = tmp_path / "scripted", [], sampler.draw
    for part in (tiny("llama"), PreTrainedTokenizerFast(tokenizer_object=core, **options)):
        part.save_pretrained(job.model)

    def run(record, pieces):
        def forced(logits, rows, samples, drafts):
            for sample in samples:
                prompts.append(sample.prompt)
                logits[0, PIECES.index([*pieces, "<pad>"][sample.num_tokens - sample.prompt_len])] = 1e4
            return draw(logits, rows, samples)

        monkeypatch.setattr(sampler, "draw", forced)
        job.write([record])
        (completion,) = job.run("--max-new-tokens", str(len(pieces)), "--drafts", "false")[0]["completions"]
        return " ".join(PIECES[i] for i in prompts[0]).replace("\u2581", "_"), completion

    return run


def chat(*roles):
    return {"messages": [{"role": role, "content": "Snow"} for role in roles]}


@pytest.mark.parametrize(
    "record, pieces, prompt, completion",
    [
        ({"prompt": "Snow"}, "_melts _.", "<s> _Snow", " melts ."),
        ({"prompt": "Snow"}, "ow </s> _melts", "<s> _Snow", "ow"),
        ({"prompt": "<s>Snow"}, "_melts", "<s> _Snow", " melts"),
        (chat("user"), "<call> _melts <call> <turn> _Snow", "<s> _Snow <turn> _user", "<call> melts<call>"),
        (chat("user"), "_melts </s> _Snow", "<s> _Snow <turn> _user", "melts"),
        (chat("user", "assistant"), "_melts <turn>", "<s> _Snow <turn> _Snow", " melts"),
    ],
    ids=["a space", "the tokenizer's end", "one start", "special tokens", "a new turn", "a turn goes on"],
)
def test_the_text(scripted, record, pieces, prompt, completion):
    assert scripted(record, pieces.replace("_", "\u2581").split()) == (prompt, completion)


def test_a_template_that_would_print_a_list_of_parts(scripted, capsys):
    with pytest.raises(SystemExit):
        scripted({"messages": [{"role": "tool", "content": [{"snow": 1}]}]}, ["ow"])
    assert "no list of parts" in capsys.readouterr().err
    parts = [{"type": "text", "text": "Snow"}]
    assert scripted({"messages": [{"role": "user", "content": parts}]}, ["ow"])[0] == "<s> _Snow <turn> _user"


def test_other_mistakes(job, capsys):
    assert "top_p" in refused(job, capsys, "--top-p", "-1")
    job.model = job.input.parent
    assert "cannot load" in refused(job, capsys)
    job.input.unlink()
    assert "is not a file" in refused(job, capsys)


@pytest.mark.slow
def test_ctrl_c_and_a_kill_lose_and_double_nothing(job):
    job.write({"prompt": f"question {i}"} for i in range(1200))
    options = ["--max-new-tokens", "2", "--temperature", "2", "--seed", "1", "--max-bytes", "500000"]
    for stop, status in ((signal.SIGINT, 130), (signal.SIGKILL, -9)):
        size = job.output.stat().st_size if job.output.exists() else 0
        arguments = job.arguments(*options)
        python = Python(
            "-c",
            "import signal, kvops.hf.command.main as command\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # a background shell ignores it
            f"command.main({arguments})",
        )
        while python.process.is_alive() and not (job.output.exists() and job.output.stat().st_size > size):
            time.sleep(0.005)
        os.kill(python.process.pid, stop)
        ended = python.wait()
        assert "Traceback" not in ended.stderr and ended.returncode == status
    resumed = job.run(*options)
    job.output.unlink()
    assert resumed == job.run(*options) and len(resumed) == 1200


@pytest.mark.slow
def test_two_ranks_share_a_job_and_draw_as_one_does(job):
    expected = job.run(*SAMPLED)
    job.output.write_bytes(job.output.read_bytes()[:150])
    process = torchrun("-m", "kvops.hf.command", *job.arguments(*SAMPLED))
    assert process.returncode == 0, process.stderr
    assert job.results() == expected


@pytest.mark.slow
def test_a_record_that_fails_on_either_rank_costs_no_other(job, tokenizer):
    break_records(job, tokenizer, [1, 4])
    process = torchrun("-m", "kvops.hf.command", *job.arguments(*SAMPLED))
    said = [line for line in process.stderr.splitlines() if line.startswith("kvops-generate: ")]
    assert process.returncode != 0 and NAN_AT_LINES_1_AND_4 in said[-1], process.stderr
    assert [x["line"] for x in job.results()] == [2, 3, 5, 6]


def test_drafts_change_no_line_and_are_no_part_of_the_job(job, capsys):
    expected = job.run(*SAMPLED, "--drafts", "False")
    assert "; 0% of new tokens from drafts, 50% of prompt tokens cached" in capsys.readouterr().err
    job.output.write_bytes(b"".join(job.output.read_bytes().splitlines(keepends=True)[:2]))
    assert job.run(*SAMPLED, "--drafts", "self") == expected
    assert "; 60% of new tokens from drafts" in capsys.readouterr().err
