"""A step with few prompt tokens is a graph, which serves every step of its bucket."""

import pytest

from tests.hf.batch.checks import check_batch, text
from tests.hf.checks import no_fallback
from tests.hf.families import member
from tests.hf.models import tiny

pytestmark = no_fallback


@pytest.mark.parametrize("name", ["llama", "gemma3_text", "qwen3_moe", "deepseek_v3"])
def test_short_prompts_replay_a_graph_for_their_bucket(operations, captures, name):
    for lengths in ([9, 20], [30, 1], [5, 6, 7], [17]):  # all of 17 to 32 tokens
        operations.clear()
        check_batch(tiny(name), [text(n) for n in lengths], 1)
    assert len(captures) == 1 and not operations


def test_a_replay_serves_prompts_that_share_pages_and_ones_beside_decoding_rows(captures, paged_steps):
    for seed in range(3):
        prompts = [text(70, seed) + text(n, seed) for n in (3, 9, 30)] + [text(50 + seed)]
        check_batch(tiny("llama"), prompts, 4, own={"prefill_chunk_size": 60})
    assert captures and any(1 in counts and max(counts) > 1 for counts in paged_steps)


def test_long_prompts_make_no_graph(monkeypatch, captures):
    monkeypatch.setattr("kvops.hf.engine.passes.GRAPHED_ACTIVATIONS", 16 * 32)
    for _ in range(3):
        check_batch(tiny("llama"), [text(17)], 1)
    assert not captures


@pytest.mark.parametrize("name", ["llama", "qwen3_5_text"])
def test_a_short_call_captures_every_decode_graph_that_a_longer_one_needs(monkeypatch, captures, name):
    monkeypatch.setattr("kvops.hf.engine.passes.GRAPHED_ACTIVATIONS", 0)
    prompts, own = (
        [[token % 50 for token in text(9, seed)] for seed in range(6)],
        {"prefill_chunk_size": 18, "drafts": False},
    )
    check_batch(member(name), prompts, 2, own=own)
    assert len(captures) == 4  # of 8, 4, 2 and 1 rows, though no step decoded more than 2
    check_batch(member(name), prompts, [20, 17, 14, 11, 8, 5], own=own)
    assert len(captures) == 4
