"""`attend_wide` for prompts on Hopper, in Gluon: Triton's lower-level language, which has no interpreter.

Plain Triton runs a tile's softmax and its products in turn, and reaches two thirds of the speed of this. Here
one warp group, the loader, works through the schedule and copies tiles into shared memory. Two more take 64
rows each, and run a tile's softmax while the tensor cores multiply the last tile's weights by its values, as
in FlashAttention-3. They know nothing of spans or pages. A program stays on its processor for many jobs, so
the loader fetches the next job's tiles while this one ends.

This is the one second copy of the online softmax. It takes only 16-bit keys and values, and no softcap.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from kvops.kernels.attention.key_ranges import KeyRange, causal_range, split_range
from kvops.kernels.attention.paged_attention import head_of, scheduled, token_of
from kvops.kernels.attention.results import normalize, partial_at, result_at, store_lse
from kvops.kernels.attention.schedule import WIDE_END, column, is_whole, read_header
from kvops.kernels.attention.softmax import LOG2_E, NO_SCORE
from kvops.kernels.elements import pointer
from kvops.kernels.launch import chain
from kvops.kernels.vectors import offset

STAGES = gl.constexpr(2)  # tiles of keys in shared memory, and as many of values
GROUP_ROWS, GROUP_THREADS = gl.constexpr(64), gl.constexpr(128)  # of one warp group
MULTIPLIER_REGISTERS, LOADER_REGISTERS = gl.constexpr(224), gl.constexpr(56)
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Ring(NamedTuple):
    """Buffers in shared memory, each with one barrier that says it is `full`, and one for `free`."""

    buffers: Any
    full: Any
    free: Any


class Shared(NamedTuple):
    """What the loader hands to the multipliers. A job's `rows` and `scalars` come and go with its queries."""

    q: Ring
    k: Ring
    v: Ring
    rows: Any  # int32 [4, rows]: a `Rows`
    scalars: Any  # int32 [4, 1]: a `Job`


class Rows(NamedTuple):
    """For each row of a job: the keys that it sees, counted from the job's first, and its result's place."""

    oldest: Any
    newest: Any
    place: Any  # its token, or its partial result; -1 for a row that does not exist
    head: Any


class Job(NamedTuple):
    tiles: Any  # of keys, at least 1
    common_low: Any  # every row sees the keys `common_low <= key < common_high`
    common_high: Any
    is_whole: Any


@gluon.jit
def make_ring(SIZE: gl.constexpr, ROWS: gl.constexpr, ARRIVALS: gl.constexpr, C: gl.constexpr):
    """SIZE buffers of ROWS vectors. One is full after ARRIVALS, and free once both multipliers say so."""
    buffers = gl.allocate_shared_memory(C.q.dtype, [SIZE, ROWS, C.q.dim], gl.NVMMASharedLayout(128, 16, 2))
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SIZE):
        mbarrier.init(full.index(i), ARRIVALS)
        mbarrier.init(free.index(i), 2)
    return Ring(buffers, full, free)


@gluon.jit
def fill(ring, turn, pointers, live):
    """Waits for this `turn`'s buffer to be free, and queues a copy into it, with 0 where not `live`."""
    SIZE: gl.constexpr = ring.full.shape[0]
    mbarrier.wait(ring.free.index(turn % SIZE), (turn // SIZE & 1) ^ 1)
    async_copy.async_copy_global_to_shared(buffer(ring, turn), pointers, live)
    async_copy.mbarrier_arrive(ring.full.index(turn % SIZE), increment_count=False)


@gluon.jit
def wait_for(ring, turn):
    """Waits for the ring's buffer of this `turn` to be full."""
    mbarrier.wait(ring.full.index(turn % ring.full.shape[0]), turn // ring.full.shape[0] & 1)


@gluon.jit
def buffer(ring, turn):
    return ring.buffers.index(turn % ring.full.shape[0])


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(ring.free.index(turn % ring.full.shape[0]))


@gluon.jit
def take_keys(shared, tile):
    """Waits for a tile of keys, and returns it as a product's right operand, [head_dim, keys]."""
    wait_for(shared.k, tile)
    hopper.fence_async_shared()  # the tensor cores read all that was waited for through another proxy
    return buffer(shared.k, tile).permute((1, 0))


@gluon.jit
def release_keys(shared, tile, turn, is_last):
    """Releases a tile of keys, and after a job's last tile its queries."""
    release(shared.k, tile)
    if is_last:
        release(shared.q, turn)


@gluon.jit
def job_at(turn):
    """This program's job in a turn. Jobs come longest first, so every other turn deals them out backwards."""
    program, programs = gl.program_id(0), gl.num_programs(0)
    return turn * programs + gl.where(turn % 2 == 0, program, programs - 1 - program)


@gluon.jit
def span_of(ends, count, piece):
    """`schedule.find`, as a binary search: the loader is ahead of the work, and has few registers."""
    low, high = gl.to_tensor(0), count - 1
    while low < high:
        middle = (low + high) // 2
        passed = gl.load(ends + middle) <= piece
        low, high = gl.where(passed, middle + 1, low), gl.where(passed, high, middle)
    return low


@gluon.jit
def rows_of(row_tile, kv_head, queries, LAYOUT: gl.constexpr, C: gl.constexpr):
    """`key_ranges.rows_of`, in a LAYOUT."""
    pair = row_tile * C.rows + gl.arange(0, C.rows, LAYOUT)
    return pair // C.group, kv_head * C.group + pair % C.group, pair < queries * C.group


@gluon.jit
def load_keys(shared, turn, source, first_key, key_range, C: gl.constexpr):
    """Queues the copies of a tile of keys and of values. A thread looks up a page for each RUN of keys."""
    LANES: gl.constexpr = C.k.dim // 8  # that share a vector
    RUN: gl.constexpr = min(C.keys * LANES // GROUP_THREADS, C.page_size & -C.page_size)
    LAYOUT: gl.constexpr = gl.BlockedLayout([RUN, 8], [32 // LANES, LANES], [4, 1], [1, 0])
    run = first_key + gl.arange(0, C.keys, gl.SliceLayout(1, LAYOUT)) // RUN * RUN
    within = gl.arange(0, C.keys, gl.SliceLayout(1, LAYOUT)) % RUN
    seen = (run + RUN > key_range.low) & (run < key_range.high)
    entry = source.table + (run.to(gl.uint32) // C.page_size).to(gl.int64) * C.entry_stride
    page = gl.load(entry, seen, other=0).to(gl.uint32)
    page = (page if C.cached else gl.minimum(page, source.last_page)).to(gl.int64)
    slot = (run.to(gl.uint32) % C.page_size).to(gl.int64)

    live = ((run + within >= key_range.low) & (run + within < key_range.high))[:, None]
    dim = gl.arange(0, C.k.dim, gl.SliceLayout(0, LAYOUT))[None, :]
    k = source.k.vectors + page * C.k.page_stride + slot * C.k.slot_stride
    fill(shared.k, turn, (k + within.to(gl.int64) * C.k.slot_stride)[:, None] + dim, live)
    v = source.v.vectors + page * C.v.page_stride + slot * C.v.slot_stride
    fill(shared.v, turn, (v + within.to(gl.int64) * C.v.slot_stride)[:, None] + dim, live)


@gluon.jit
def load_job(shared, turn, at, work, row_tile, kv_head, split, p, C: gl.constexpr):
    """Hands a job's queries and its description to the multipliers. Returns its keys, and its first tile."""
    Q: gl.constexpr = C.q
    span, splits, first_partial = work
    query, head, live = rows_of(row_tile, kv_head, span.queries, ONE_EACH, C)
    seen = causal_range(row_tile, query, span.position, span.window, span.start, span.stop, C)
    start, stop = split_range(seen, split, splits, C)
    low, high = gl.maximum(seen.low, start * C.keys), gl.minimum(seen.high, stop * C.keys)
    oldest, newest = gl.maximum(seen.oldest, low), gl.minimum(seen.newest, high - 1)
    whole = is_whole(span, splits)
    place = gl.where(
        whole, token_of(at, span.first + query, live, p, C), first_partial + split * span.queries + query
    )
    rows = Rows(oldest - start * C.keys, newest - start * C.keys, gl.where(live, place, -1), head)
    job = Job(
        gl.maximum(stop - start, 1), gl.max(rows.oldest, 0), gl.min(rows.newest, 0) + 1, whole.to(gl.int32)
    )

    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    query, head, live = rows_of(row_tile, kv_head, span.queries, gl.SliceLayout(1, LAYOUT), C)
    token = token_of(at, span.first + query, live, p, C)
    q = pointer(at.q, Q.dtype, Q.grain) + offset(head, p.q_strides[1], Q) + offset(token, p.q_strides[2], Q)
    fill(shared.q, turn, q[:, None] + gl.arange(0, Q.dim, gl.SliceLayout(0, LAYOUT))[None, :], live[:, None])
    for i in gl.static_range(4):
        shared.rows.index(i).store(rows[i])
        shared.scalars.index(i).store(gl.full([1], 0, gl.int32, ONE_EACH) + job[i])
    mbarrier.arrive(shared.q.full.index(0))
    return KeyRange(low, high, low, high), start, job.tiles


@gluon.jit
def loader(shared, jobs, at, p, C: gl.constexpr):
    spans, ends = read_header(at.schedule, EARLY=False).spans, column(at.schedule, at.stride, WIDE_END)
    loaded = gl.to_tensor(0)  # tiles of keys, in all jobs
    for turn in range(jobs):
        piece, kv_head = job_at(turn) // C.kv_heads, job_at(turn) % C.kv_heads
        index = span_of(ends, spans, piece)
        work = scheduled(at.schedule, at.stride, index, EARLY=False)
        from_end = gl.load(ends + index) - 1 - piece  # as in `attend_wide`
        row_tiles = (work.span.queries * C.group + C.rows - 1) // C.rows
        source = head_of(at, work.span, kv_head, p, C)
        key_range, first_tile, tiles = load_job(
            shared, turn, at, work, from_end % row_tiles, kv_head, from_end // row_tiles, p, C
        )
        for tile in range(tiles):
            load_keys(shared, loaded + tile, source, (first_tile + tile) * C.keys, key_range, C)
        loaded += tiles
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def weigh(score, top, first_key, rows, job, factor):
    """One tile's softmax, on products [rows, keys] that `factor` would turn into scores.

    `top` is the largest product so far. Returns the tile's weights, the earlier ones' decay and the new top.
    """
    KEYS: gl.constexpr = score.shape[1]
    if (first_key < job.common_low) | (first_key + KEYS > job.common_high):
        key = gl.arange(0, KEYS, gl.SliceLayout(0, score.type.layout))[None, :]
        count = gl.maximum(rows.newest + 1 - rows.oldest, 0).to(gl.uint32)
        seen = (key + (first_key - rows.oldest)[:, None]).to(gl.uint32) < count[:, None]  # negatives wrap
        score = gl.where(seen, score, float("-inf"))
    new_top = gl.maximum(top, gl.max(score, 1))
    # A fused multiply-add leaves the rounding error of `top * factor` in the exponent. Where that error could
    # pass 1, only the top product counts anyway, so a power of two serves as well, and leaves no error.
    exact = (factor.to(gl.int32, bitcast=True) >> 23 << 23).to(gl.float32, bitcast=True)
    each = gl.where(gl.abs(new_top * factor) < 2.0**24, factor, exact)
    weights = gl.exp2(gl.fma(score, each[:, None], (-new_top * each)[:, None]))
    return weights, gl.exp2((top - new_top) * factor), new_top


@gluon.constexpr_function
def storing_layout(dim):
    """A product's layout, once the four threads of a row have traded elements to hold 16 bytes on end."""
    registers = [[0, 1], [0, 2], [0, 4], [8, 0]] + [[0, column] for column in (32, 64, 128) if column < dim]
    lanes, warps = [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [GROUP_ROWS.value, dim])


@gluon.jit
def store(at, totals, weight, peak, rows, job, p, C: gl.constexpr):
    """`results.store_results` for a whole job, and otherwise `store_partials`."""
    BY_TOTAL: gl.constexpr = gl.SliceLayout(1, totals.type.layout)
    weight, peak = gl.convert_layout(weight, BY_TOTAL), gl.convert_layout(peak, BY_TOTAL)
    place, head = gl.convert_layout(rows.place, BY_TOTAL), gl.convert_layout(rows.head, BY_TOTAL)
    index, live = place.to(gl.int64) * (C.kv_heads * C.group) + head, place >= 0
    if job.is_whole != 0:
        x = normalize(totals, weight[:, None], peak[:, None], at.sinks, head[:, None], live[:, None], p, C)
        store_lse(at.lse, index, weight, peak, at.sinks, head, live, p, C)
        LAYOUT: gl.constexpr = storing_layout(C.v.dim)
        vector = gl.convert_layout(gl.where(live, index, -1), gl.SliceLayout(1, LAYOUT))[:, None]
        out = result_at(at.out, vector, C) + gl.arange(0, C.v.dim, gl.SliceLayout(0, LAYOUT))[None, :]
        gl.store(out, gl.convert_layout(x, LAYOUT), vector >= 0)
    else:
        partial, dim = (
            partial_at(at.partials, index, C),
            gl.arange(0, C.v.dim, gl.SliceLayout(0, totals.type.layout)),
        )
        gl.store(partial[:, None] + dim[None, :], totals, live[:, None])
        gl.store(partial + C.v.dim, peak, live)
        gl.store(partial + C.v.dim + 1, weight, live)


@gluon.jit
def multiplier(shared, jobs, at, p, C: gl.constexpr, GROUP: gl.constexpr):
    """The online softmax for one half of each job's rows."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.keys, 16])
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.v.dim, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    BY_TOTAL: gl.constexpr = gl.SliceLayout(1, TOTALS)
    factor, nothing = p.scale * LOG2_E, gl.full([GROUP_ROWS, C.keys], 0, gl.float32, SCORES)
    used = gl.to_tensor(0)  # tiles of keys, in all jobs
    for turn in range(jobs):
        wait_for(shared.q, turn)
        q, fields, scalars = buffer(shared.q, turn).slice(GROUP * GROUP_ROWS, GROUP_ROWS), (), ()
        for i in gl.static_range(4):
            fields += (shared.rows.index(i).slice(GROUP * GROUP_ROWS, GROUP_ROWS).load(BY_ROW),)
            scalars += (gl.max(shared.scalars.index(i).load(ONE_EACH), 0),)
        rows, job = Rows(*fields), Job(*scalars)  # type: ignore[call-arg]

        score = hopper.warpgroup_mma(q, take_keys(shared, used), nothing, use_acc=False)
        release_keys(shared, used, turn, job.tiles == 1)
        weights, _, top = weigh(
            score, gl.full([GROUP_ROWS], NO_SCORE, gl.float32, BY_ROW), 0, rows, job, factor
        )
        weight, totals = gl.sum(weights, 1), gl.full([GROUP_ROWS, C.v.dim], 0, gl.float32, TOTALS)
        wait_for(shared.v, used)
        for tile in range(1, job.tiles):
            rounded = gl.convert_layout(weights.to(C.v.dtype), WEIGHTS)
            products = hopper.warpgroup_mma(
                q, take_keys(shared, used + tile), nothing, use_acc=False, is_async=True
            )
            sums = hopper.warpgroup_mma(rounded, buffer(shared.v, used + tile - 1), totals, is_async=True)
            score = hopper.warpgroup_mma_wait(1, deps=[products])
            release_keys(shared, used + tile, turn, tile == job.tiles - 1)
            weights, decay, top = weigh(score, top, tile * C.keys, rows, job, factor)
            weight = weight * decay + gl.sum(weights, 1)
            # This wait is a loop, which keeps ptxas from moving the next one up, ahead of the softmax.
            wait_for(shared.v, used + tile)
            totals, rounded, weights = hopper.warpgroup_mma_wait(0, deps=[sums, rounded, weights])
            release(shared.v, used + tile - 1)
            totals *= gl.convert_layout(decay, BY_TOTAL)[:, None]
        used += job.tiles
        hopper.fence_async_shared()
        rounded = gl.convert_layout(weights.to(C.v.dtype), WEIGHTS)
        totals = hopper.warpgroup_mma(rounded, buffer(shared.v, used - 1), totals)
        release(shared.v, used - 1)

        store(at, totals, weight, gl.maximum(top * factor, NO_SCORE), rows, job, p, C)


@gluon.jit
def attend_prompts(at, after_plan, p, C: gl.constexpr, CHAINED: gl.constexpr):
    """Takes `attend_wide`'s arguments. A job is one of its pieces, for one KV head."""
    q = make_ring(1, C.rows, GROUP_THREADS + 1, C)  # the last arrival is the description's
    k, v = make_ring(STAGES, C.keys, GROUP_THREADS, C), make_ring(STAGES, C.keys, GROUP_THREADS, C)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    rows = gl.allocate_shared_memory(gl.int32, [4, C.rows], PLAIN)
    shared = Shared(q, k, v, rows, gl.allocate_shared_memory(gl.int32, [4, 1], PLAIN))
    chain(CHAINED)
    everyones = read_header(at.schedule, EARLY=False).wide_pieces * C.kv_heads
    full_turns = everyones // gl.num_programs(0)
    jobs = full_turns + (job_at(full_turns) < everyones).to(gl.int32)
    gl.warp_specialize(
        [
            (multiplier, (shared, jobs, at, p, C, gl.constexpr(0))),
            (multiplier, (shared, jobs, at, p, C, gl.constexpr(1))),
            (loader, (shared, jobs, at, p, C)),
        ],
        [4, 4],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS],
    )
