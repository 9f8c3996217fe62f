"""Run as a module under torchrun, this file is also each rank's program."""

import os
import subprocess
import sys
from pathlib import Path


def test_two_gloo_ranks_give_the_same_tokens(tmp_path):
    from tests.hf.models import tiny

    tiny("llama", vocab_size=100).save_pretrained(tmp_path)
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    environment = os.environ | {
        "CUDA_VISIBLE_DEVICES": "",
        "TRITON_INTERPRET": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    process = subprocess.run(
        [*launcher, "-m", __name__, tmp_path],
        env=environment,
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout.count("same tokens") == 2


def rank_main(folder):
    import pytest
    import torch
    from torch.distributed.fsdp import fully_shard
    from transformers import AutoModelForCausalLM

    import kvops.hf
    from kvops.hf.internals import CACHE_KEY
    from tests.hf.models import prompt

    expected = AutoModelForCausalLM.from_pretrained(folder).generate(**prompt(padded=True), max_new_tokens=6)
    sharded = AutoModelForCausalLM.from_pretrained(folder, tp_plan="auto")
    cache = kvops.hf.Cache(sharded.config)
    assert torch.equal(
        sharded.generate(**prompt(padded=True), max_new_tokens=6, **{CACHE_KEY: cache}), expected
    )
    assert cache.layers[0].keys.shape[1] == sharded.config.num_key_value_heads // 2

    # Each rank holds a part of every weight, so one that stops early must go on taking part.
    model, inputs = AutoModelForCausalLM.from_pretrained(folder), prompt(padded=True)
    for module in (*model.model.layers, model):
        fully_shard(module)
    length = 9 + 4 * torch.distributed.get_rank()
    with pytest.warns(kvops.hf.FallbackWarning, match="spread over several devices"):
        assert torch.equal(kvops.hf.generate(model, **inputs, max_length=length), expected[:, :length])
    print("same tokens", flush=True)
    torch.distributed.barrier()
    os._exit(0)  # gloo's threads can abort a process whose interpreter is shutting down


if __name__ == "__main__":
    rank_main(sys.argv[1])
