"""scripts/decoder.py, the decoder on public kernels alone."""

import re

import pytest
import torch

from scripts.decoder import Decoder
from tests.hf.batch.checks import alone, text
from tests.hf.models import tiny
from tests.processes import ROOT, output_of

LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA_3 |= {"original_max_position_embeddings": 16, "rope_theta": 1e4}


@pytest.mark.parametrize(
    "options", [{}, {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA_3}]
)
def test_it_gives_stocks_tokens(on_kernels, launches, options):
    model, prompts = tiny.__wrapped__("llama", **options), [text(31), text(1)]
    expected = [alone(model, prompt, max_new_tokens=3) for prompt in prompts]
    decoder = Decoder(model, 2, 40)
    decoder.pages.fill_(torch.nan)
    assert decoder.generate(prompts, 3, [], seed=0, temperature=0) == expected
    assert {"append_to_pages", "attend_rows", "rms_norm", "rope", "gated"} <= set(launches)


def test_each_answer_stops_at_its_end_token(use_backend):
    use_backend("kernels" if torch.cuda.is_available() else "torch")
    model, prompts = tiny("llama"), [text(5), text(9)]
    ends = [alone(model, prompt, max_new_tokens=n)[-1] for prompt, n in zip(prompts, (3, 18), strict=True)]
    expected = [alone(model, prompt, max_new_tokens=60, eos_token_id=ends) for prompt in prompts]
    assert Decoder(model, 2, 70).generate(prompts, 60, ends, seed=0, temperature=0) == expected


def test_what_it_cannot_run_is_refused():
    with pytest.raises(ValueError, match="expected a Llama"):
        Decoder(tiny("qwen3"), 1, 9)
    with pytest.raises(ValueError, match="1 to 6 tokens"):
        Decoder(tiny("llama"), 1, 9).generate([text(7)], 3, [], seed=0)


def test_it_imports_only_public_names():
    imports = re.findall(
        r"^\s*((?:from|import) (?:kvops|lib).*)", (ROOT / "scripts/decoder.py").read_text(), re.M
    )
    assert imports == ["import kvops", "from kvops import nn"]


@pytest.mark.hub
def test_the_script_answers():
    assert "Paris" in output_of("scripts/decoder.py", "The capital of France is", "--max-new-tokens", "3")
