"""The half-done jobs and the pickled patches that every release must open. These commands wrote them:

PYTHONPATH=<a checkout of 6e21d3c> python tests/released/jobs.py tests/released/0.1.0
PYTHONPATH=<a checkout of b5ac9da> python tests/released/jobs.py tests/released/0.2.0

Of 0.2.0, only the job with a length is kept.
"""

import pickle
import sys
import tempfile
from pathlib import Path

import tokenizers
import torch
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

import kvops.hf
from kvops.hf.command.main import main

SAMPLED = ["--temperature", "2", "--num-return-sequences", "2", "--seed", "3"]
JOBS = {"with_a_length": [*SAMPLED, "--max-new-tokens", "5"], "without_a_length": SAMPLED}


def by_character():
    characters = ["<pad>", "<s>", "\u00e9", "\u2028", *map(chr, range(32, 127))]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({x: i for i, x in enumerate(characters)}, []))
    core.decoder = tokenizers.decoders.Fuse()
    template = "{% for m in messages %}{{ m.role }}:{{ m.content + ' ' }}{% endfor %}"
    template += "{{ '>' * add_generation_prompt }}"
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", chat_template=template)


def seedless_model():
    sizes = {"vocab_size": 99, "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("llama", num_hidden_layers=1, **sizes))
    for x in model.parameters():
        x.data = (torch.arange(x.numel()).view(x.shape) ** 2 % 61 - 30) / 64
    return model.eval()


def job_folder(folder):
    for part in (seedless_model(), by_character()):
        part.save_pretrained(folder)
    Path(folder, "in.jsonl").write_text("".join(f'{{"prompt": "question {i}"}}\n' for i in range(3)))
    return [str(folder), str(Path(folder, "in.jsonl"))]


class AllButTheModel(pickle.Pickler):
    """The rest of a pickled model is transformers' own, and opens only in the release that wrote it."""

    def persistent_id(self, x):
        return "model" if isinstance(x, torch.nn.Module) else None


if __name__ == "__main__":
    for name, options in JOBS.items():
        main([*job_folder(tempfile.mkdtemp()), str(Path(sys.argv[1], f"{name}.jsonl")), *options])
    enabled = kvops.hf.enable(seedless_model(), kv_dtype=torch.float64)
    with Path(sys.argv[1], "enabled.pickle").open("wb") as file:
        AllButTheModel(file).dump({name: vars(enabled)[name] for name in ("generate", "generate_batch")})
