"""What each release's command wrote still resumes, and a model that 0.1.0 enabled and pickled still runs."""

import json
import pickle
import re
import shutil
from pathlib import Path

import pytest
import torch

import kvops.hf
from kvops.hf.command.main import main
from kvops.hf.model.internals import CACHE_KEY
from tests.helpers import DEVICE
from tests.released.jobs import JOBS, job_folder, seedless_model

FOLDER = Path(__file__).with_name("0.1.0")


@pytest.mark.parametrize("name", JOBS)
def test_a_job_resumes_with_its_old_lines_and_its_old_draws(graphs, tmp_path, capsys, name):
    output, lines = tmp_path / "out.jsonl", (FOLDER / f"{name}.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(lines[0])
    shutil.copy(FOLDER / f"{name}.jsonl.job", tmp_path / "out.jsonl.job")
    arguments = [*job_folder(tmp_path), str(output), *JOBS[name]]
    if name == "without_a_length":
        with pytest.raises(SystemExit):
            main(arguments)
        assert "pass --max-new-tokens 20" in capsys.readouterr().err and output.read_bytes() == lines[0]
        arguments += ["--max-new-tokens", "20"]
    main(arguments)
    first, *later = output.read_bytes().splitlines(keepends=True)
    assert first == lines[0] and len(later) == 2
    for new, old in zip(*(map(json.loads, sorted(each)) for each in (later, lines[1:])), strict=True):
        # 0.1.0 dropped special tokens, but kept an end token that was not one.
        texts = [text.replace("<pad>", "") for text in new["completions"]]
        assert len(new.pop("finish_reasons")) == len(new.pop("completion_tokens")) == len(texts)
        assert new.pop("prompt_tokens") == len(new["prompt"])
        assert new | {"completions": texts} == old | {
            "completions": [x.rstrip("é") for x in old["completions"]]
        }


def test_a_job_of_format_2_resumes(graphs, tmp_path):
    output, stored = tmp_path / "out.jsonl", FOLDER.with_name("0.2.0")
    lines = (stored / "with_a_length.jsonl").read_bytes().splitlines(keepends=True)
    output.write_bytes(lines[0] + lines[1][:9])
    shutil.copy(stored / "with_a_length.jsonl.job", tmp_path / "out.jsonl.job")
    main([*job_folder(tmp_path), str(output), *JOBS["with_a_length"]])
    first, *later = output.read_bytes().splitlines(keepends=True)
    without_counts = [re.sub(rb', "prompt_tokens".*]', b"", line) for line in later]
    assert first == lines[0] and sorted(without_counts) == sorted(lines[1:])


def test_a_pickled_model_is_still_enabled(graphs):
    model, ids = seedless_model().to(DEVICE), torch.tensor([[5, 6, 7]], device=DEVICE)
    expected = model.generate(ids, max_new_tokens=3)
    with (FOLDER / "enabled.pickle").open("rb") as file:
        unpickler = type("WithTheModel", (pickle.Unpickler,), {"persistent_load": lambda *_: model})
        vars(model).update(unpickler(file).load())
    result = model.generate(ids, max_new_tokens=3, kv_dtype=None, return_dict_in_generate=True)
    assert torch.equal(result.sequences, expected) and type(result[CACHE_KEY]) is kvops.hf.Cache
    (output,) = model.generate_batch(ids.tolist(), max_new_tokens=3, kv_dtype=None).values()
    assert output.generated_tokens == expected[0, 3:].tolist()
    assert not {"generate", "generate_batch"} & vars(kvops.hf.disable(model)).keys()
