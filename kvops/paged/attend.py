"""A step's attention over one paged layer: which pools it reads, its plan, and the torch back end."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import NamedTuple

import torch

from kvops.devices import backend, refuse_capture
from kvops.formats.codec import pays_to_widen
from kvops.formats.descriptor import MAX_LENGTH
from kvops.formats.layout import Layout, Signature, signature
from kvops.formats.pages import PageFormat
from kvops.ops.attention import reference
from kvops.ops.attention.attention import OptionalTensor, check_operands, latent_query_part
from kvops.ops.attention.paged_call import Call, Reading
from kvops.ops.attention.paged_plan import PagedLaunch, Schedules
from kvops.ops.codec import check_attention_reads
from kvops.ops.copy.transfer import cached_plan
from kvops.paged.four_bits.rounding import with_rounded
from kvops.paged.four_bits.step import RoundingStep
from kvops.paged.four_bits.tables import ROUNDED
from kvops.paged.layers import check_tokens, read
from kvops.paged.metadata import Metadata, worst_case_bounds
from kvops.paged.pool import Layer
from kvops.paged.segments import Segment
from kvops.paged.step import Step
from kvops.paged.widened import Widened, widen

Sources = Sequence[tuple[Layer | Widened, Metadata]]  # a layer's pages, and then any rounded ones


class Options(NamedTuple):
    """Attention's arguments that a plan is made for."""

    scale: float | None
    softcap: float | None
    latent: bool


def attend(
    step: Step,
    layer: Layer,
    table: int,
    q: torch.Tensor,
    sinks: OptionalTensor,
    options: Options,
    schedules: Schedules | None,
) -> torch.Tensor:
    """Attention of `q`, [1, heads, tokens, head_dim], over a layer of table number `table`.

    In a graph there are `schedules` to share, and the launches must serve every step of this size. Returns
    [tokens, heads, v_head_dim].
    """
    in_graph, pools = schedules is not None, [(layer, step.metadata[table])]
    if layer.rounded is not None and (in_graph or step.metadata[ROUNDED].entries):
        pools.append((layer.rounded, step.metadata[ROUNDED]))
    sources: Sources = pools
    launch = _launch_for(sources, q, sinks, options)
    if launch is None:
        if step.tokens:
            refuse_capture(q.device, "PagedCache")
        return attend_with_torch(step, layer, table, q, sinks, options)

    last, metadata = pools[-1]
    if not (in_graph or options.latent) and pays_to_widen(last.format.codecs, q, metadata.readers):
        with contextlib.suppress(torch.OutOfMemoryError):  # reading in place takes no memory
            sources = [*pools[:-1], (widen(last, metadata), metadata)]
            launch = _launch_for(sources, q, sinks, options)
    assert launch is not None
    readings = [
        Reading.of_cache(worst_case_bounds(x.tokens) if in_graph else x.bounds, pages.descriptor)
        for pages, x in sources
    ]
    return launch(readings, q.data_ptr(), 0 if sinks is None else sinks.data_ptr(), schedules)


def _launch_for(
    sources: Sources, q: torch.Tensor, sinks: OptionalTensor, options: Options
) -> PagedLaunch | None:
    pools = tuple([(pages.format, metadata.long_keys) for pages, metadata in sources])
    metadata, sinks_signature = sources[0][1], None if sinks is None else signature(sinks)
    return _plan(pools, signature(q), sinks_signature, options, metadata.sequences, metadata.tokens)


@cached_plan
def _plan(
    pools: tuple[tuple[PageFormat, bool], ...],
    q_signature: Signature,
    sinks_signature: Signature | None,
    options: Options,
    sequences: int,
    tokens: int,
) -> PagedLaunch | None:
    """Check attention over a layer's pages, and plan its launches. None on the torch back end, or for no `q`.

    `pools` has each source's format and `long_keys`. The plan depends on no length and no sharing.
    """
    (scale, softcap, latent), format = options, pools[0][0]
    q, sinks = Layout(*q_signature), None if sinks_signature is None else Layout(*sinks_signature)
    k, v = format.layout(0), format.layout(1)
    check_tokens("q", q, tokens)
    if latent and len(pools) > 1:
        raise ValueError("4 bits do not hold latent attention: use int8")
    check_operands(
        latent_query_part(q, k, v) if latent else q, k.narrow(0, 0, 1), v.narrow(0, 0, 1), None, None, sinks
    )
    check_attention_reads(format.codecs)
    if backend(format.device) == "torch" or not q.numel:
        return None
    calls = [
        Call(q, each.layout(0), each.layout(1), each.codecs, sinks, scale, softcap, sequences, long_keys)
        for each, long_keys in pools
    ]
    return PagedLaunch(calls)


def attend_with_torch(
    step: Step, layer: Layer, table: int, q: torch.Tensor, sinks: OptionalTensor, options: Options
) -> torch.Tensor:
    """The torch back end's attention, a segment at a time."""
    scale, softcap, latent = options
    rounded = step.pages_read()[1] if layer.rounded and isinstance(step, RoundingStep) else []
    out, first = q.new_zeros(q.shape[2], q.shape[1], layer.format.codecs[0 if latent else 1].dim), 0
    for row, count, pages in zip_longest(*step.segments[table], rounded):
        floor, is_block = (row.floor, row.is_block) if isinstance(row, Segment) else (0, False)
        start = floor if layer.window is None else max(row.length - layer.window + 1, floor)
        k, v = read(layer, row, start, row.length - row.left_out + count)
        if layer.rounded is not None:
            k, v = with_rounded([k, v], layer.rounded, pages)
        if latent:
            k, v = reference.as_latent(k, v)
        for i, size in [(i, 1) for i in range(count)] if is_block else [(0, count)]:
            # A block's query sees all the keys from its window's start on, as a last query would.
            seen = max(row.length + i + 1 - (layer.window or MAX_LENGTH) - start, 0)
            operands = q.narrow(2, first + i, size), k[:, :, seen:], v[:, :, seen:]
            result = reference.attention(
                *operands, None, None, sinks, None if is_block else layer.window, scale, softcap
            )
            out[first + i : first + i + size] = result[0].transpose(0, 1)
        first += count
    return out
