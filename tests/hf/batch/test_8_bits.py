"""int8 pages against the model's own forward pass on keys and values that are rounded the same way."""

import pytest
import torch
from transformers import DynamicCache

import kvops.hf
from kvops.formats.codec import CENTER_RUN
from kvops.hf.model.internals import CACHE_KEY
from kvops.ops import codec_reference
from tests.helpers import DEVICE, INT8
from tests.hf.batch.checks import text
from tests.hf.checks import no_fallback
from tests.hf.families import member

pytestmark = no_fallback
# In nats. fp32's own rounding now and then tips an element to the next of the 255 levels.
TOLERANCE = 0.02


class RoundingCache(DynamicCache):
    """For one pass over a whole text."""

    def update(self, keys, values, *args, **kwargs):
        centers = codec_reference.as_center(
            keys[:, :, torch.arange(keys.shape[2]) // CENTER_RUN * CENTER_RUN]
        )
        keys = codec_reference.dequantize(*codec_reference.quantize(keys, INT8, centers), centers)
        values = codec_reference.dequantize(*codec_reference.quantize(values, INT8), None)
        return super().update(keys, values, *args, **kwargs)


def stock_pass(model, tokens, cache):
    """The log-probabilities of `tokens[1:]`, and the experts that were chosen: [layers, tokens, top_k]."""
    ids = torch.tensor(tokens, device=DEVICE)
    output = model(ids[None, :-1], output_router_logits=True, **{CACHE_KEY: cache})
    logprobs = output.logits[0].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    experts = torch.stack(output.router_logits).topk(model.config.num_experts_per_tok).indices
    return logprobs.cpu(), experts.sort().values.cpu()


def test_8_bits_alone_move_a_score_by_a_nat_where_they_tip_a_router(paged_steps):
    model, tokens = member("gpt_oss"), text(40, 43)
    exact, exact_experts = stock_pass(model, tokens, DynamicCache())
    rounded, rounded_experts = stock_pass(model, tokens, RoundingCache())
    worst = (rounded - exact).abs().argmax()
    assert abs(rounded[worst] - exact[worst]) > 1
    assert not torch.equal(exact_experts[:, worst], rounded_experts[:, worst])

    (score,) = kvops.hf.score(model, [(tokens[:1], tokens[1:])], kv_dtype=INT8)
    torch.testing.assert_close(torch.tensor(score.logprobs), rounded, rtol=0, atol=TOLERANCE)
    assert paged_steps


@pytest.mark.parametrize("backend", ["torch", pytest.param("kernels", marks=pytest.mark.slow)])
def test_chunks_and_decoding_across_a_page_round_as_one_pass_does(use_backend, paged_steps, backend):
    use_backend(backend)
    model, prompt = member("gpt_oss", num_experts_per_tok=4), text(30)  # every expert, so no router is tipped
    options = {"max_new_tokens": 5, "prefill_chunk_size": 17, "return_logprobs": "raw", "kv_dtype": INT8}
    output = kvops.hf.generate_batch(model, [prompt], **options)["req_0"]
    rounded, _ = stock_pass(model, prompt + output.generated_tokens, RoundingCache())
    torch.testing.assert_close(torch.tensor(output.logprobs), rounded[-5:], rtol=0, atol=TOLERANCE)
    assert paged_steps
