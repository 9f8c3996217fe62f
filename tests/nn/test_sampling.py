import pytest
import torch

from kvops import nn
from tests.helpers import DEVICE, randn


def test_each_row_has_its_own_settings(both_backends):
    logits = torch.tensor([0.1, 0.2, 0.3, 0.4], device=DEVICE).log().repeat_interleave(2)[::2].expand(5, 4)
    settings = {
        "temperature": torch.tensor([0, 0.5, 1, 1, 1]),
        "top_k": [0, 0, 2, 0, 0],
        "top_p": [1, 1, 1, 0.75, 1],
        "min_p": [0, 0, 0, 0, 0.9],
    }
    weights = torch.tensor([[1, 2, 3, 4], [1, 4, 9, 16], [0, 0, 3, 4], [0, 2, 3, 4], [0, 0, 0, 1.0]])
    for position in range(4):
        tokens, logprobs = (x.cpu() for x in nn.sample(logits, seed=7, position=position, **settings))
        assert tokens[0] == 3
        torch.testing.assert_close(logprobs.exp(), weights[range(5), tokens] / weights.sum(1))


def test_draws_follow_the_distribution(use_backend):
    use_backend("kernels" if DEVICE.type == "cuda" else "torch")
    chances = torch.tensor([0.1, 0.2, 0.3, 0.4], device=DEVICE)
    for settings in ({"seed": 3}, {"seed": range(4000)}, {"seed": [3] * 4000, "position": range(4000)}):
        tokens, _ = nn.sample(chances.log().expand(4000, 4), **settings)
        torch.testing.assert_close(tokens.bincount() / 4000, chances, rtol=0, atol=0.03)


def test_a_row_with_its_own_seed_does_not_depend_on_its_place(both_backends):
    logits, seeds, positions = randn(3, 500), [5, -1, 2**64 - 2], [0, 9, 2]
    together, _ = nn.sample(logits, seed=seeds, position=positions)
    alone = [nn.sample(logits[i : i + 1], seed=seeds[i], position=positions[i])[0] for i in range(3)]
    assert torch.equal(together, torch.cat(alone))


def test_no_rows():
    assert [x.shape for x in nn.sample(randn(0, 5), seed=0)] == [(0,), (0,)]


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"logits": randn(5)}, ValueError, r"expected \[rows, vocab\]"),
        ({"logits": randn(2, 0)}, ValueError, "0 tokens in a row"),
        ({"logits": randn(2, 5).long()}, TypeError, "logits has dtype"),
        ({"seed": None}, TypeError, "seed has None"),
        ({"seed": [1, 2, 3]}, ValueError, "seed has 3 entries"),
        ({"position": -1}, ValueError, "position has -1"),
        ({"temperature": float("nan")}, ValueError, "temperature has nan"),
        ({"top_k": -1}, ValueError, "top_k has -1: .*0 for no limit"),
        ({"top_k": None}, TypeError, "top_k has None: .*0 for no limit"),
        ({"top_p": [1, 0]}, ValueError, "top_p has 0"),
        ({"min_p": 2}, ValueError, "min_p has 2"),
    ],
)
def test_bad_input_is_named(launches, changes, error, message):
    with pytest.raises(error, match=message):
        nn.sample(**{"logits": randn(2, 5), "seed": 0} | changes)
    assert not launches


def test_under_torch_compile(on_kernels):
    def draw(logits, position):
        return nn.sample(logits * 2, seed=2**63 + 1, position=position, temperature=0.7, top_k=40)

    compiled = torch.compile(draw, fullgraph=True, dynamic=True, backend="aot_eager")
    for rows, position in ((2, 3), (3, 4), (3, torch.tensor([5, 6, 7]))):
        logits = randn(rows, 99)
        torch.testing.assert_close(compiled(logits, position), draw(logits, position), rtol=0, atol=0)


@pytest.mark.gpu
def test_a_graph_is_refused():
    logits = randn(2, 5)
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="repeat one draw"):
        nn.sample(logits * 2, seed=0)
