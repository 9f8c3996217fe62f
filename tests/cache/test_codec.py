"""A codec owns its format: the caches and attention ask it, and tell no stored dtypes apart themselves."""

import ast

import pytest
import torch

import kvops
from kvops.formats.codec import arrays_of, codecs_for
from kvops.formats.layout import Layout, signature
from tests.helpers import DEVICE, EIGHT_BITS, randn
from tests.processes import ROOT

FORMAT_NAMES = {"stored", "LARGEST", "QUANTIZED", "CENTER_DTYPE", "FP8", "int8", "float8_e4m3fn"}


@pytest.mark.parametrize("folder", ["cache", "paged", "ops/attention"])
def test_only_the_codec_names_a_stored_format(folder):
    for path in (ROOT / "kvops" / folder).glob("*.py"):
        nodes = list(ast.walk(ast.parse(path.read_text())))
        names = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
        names |= {node.name for node in nodes if isinstance(node, ast.alias)}
        assert not names & FORMAT_NAMES, path


@pytest.mark.parametrize("dtype", [None, torch.float16, *EIGHT_BITS], ids=str)
def test_both_caches_take_the_bytes_of_the_codecs_arrays(dtype):
    k, v = randn(1, 2, 64, 16), randn(1, 2, 64, 8)
    codecs = codecs_for(Layout(*signature(k)), Layout(*signature(v)), dtype)
    dense, paged = kvops.KVCache(capacity=64, dtype=dtype), kvops.PagedCache(1, device=DEVICE, dtype=dtype)
    dense.append(k, v)
    with paged.step([sequence := paged.sequence()], 64):
        paged.append(0, k, v)
    assert dense.nbytes == paged.used_bytes == sum(array.nbytes(64) for array in arrays_of(codecs) if array)
    assert sequence.read(0)[0].dtype == dense.keys.dtype == codecs[0].read_dtype
