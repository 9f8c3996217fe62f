"""What the tests of concat, repeat_kv and interleave share."""

import pytest
from hypothesis import strategies as st

from kvops.ops import checks
from tests.helpers import (
    assert_same_bits,
    guard_bytes,
    only_writes,
    placed,
    placements,
    randn,
    unchanged,
)

any_dtype = st.sampled_from(checks.COPYABLE)


def check_with_and_without_out(data, call, expected):
    """`call(out)` gives the bits of `expected`, both as a new tensor and into an `out` with drawn strides."""
    assert_same_bits(call(None), expected)
    out = placed(expected.shape, expected.dtype, data.draw(placements(expected.shape)), guard_bytes)
    with only_writes(out):
        assert call(out) is out
    assert_same_bits(out, expected)


def check_refused_with_nothing_written(call, error, message):
    out = randn(1, 2, 3, 2)
    with unchanged(out), pytest.raises(error, match=message):
        call(out)
