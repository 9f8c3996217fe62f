"""`attend_wide` for prompts on Hopper, in Gluon: Triton's lower-level language, which has no interpreter.

Plain Triton runs a tile's softmax and its products in turn, and reaches two thirds of the speed of this. Here
a program stays on its processor for many jobs, and has four warp groups, which meet in shared memory:

- the planner works through the schedule, describes each job, and copies its queries;
- the loader copies its tiles of keys and values;
- two multipliers take 64 rows each, and know nothing of spans or pages. Each runs a tile's softmax while the
  tensor cores multiply the last tile's weights by its values, as in FlashAttention-3.

This is the one second copy of the online softmax. It takes only 16-bit keys and values, and no softcap.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from kvops.kernels.attention.key_ranges import causal_range, split_range
from kvops.kernels.attention.paged_attention import head_of, scheduled, token_of
from kvops.kernels.attention.results import normalize, partial_at, result_at, store_lse
from kvops.kernels.attention.schedule import HEADER_FIELDS, WIDE_END, column, is_whole, read_header
from kvops.kernels.attention.softmax import LOG2_E, NO_SCORE
from kvops.kernels.elements import pointer
from kvops.kernels.launch import chain
from kvops.kernels.vectors import offset

STAGES = gl.constexpr(2)  # buffers in a ring
GROUP_ROWS, GROUP_THREADS = gl.constexpr(64), gl.constexpr(128)  # of one warp group
# Registers for each thread. With both multipliers, they are all that a processor has.
MULTIPLIER_REGISTERS = gl.constexpr(224)
LOADER_REGISTERS = gl.constexpr(40)
PLANNER_REGISTERS = gl.constexpr(24)
# A thread's rows lie 16 apart, and so have one swizzle: their addresses in shared memory differ by constants.
COPYING = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
ONE_EACH = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class Ring(NamedTuple):
    """Buffers in shared memory, each with one barrier that says it is `full`, and one for `free`."""

    buffers: Any
    full: Any
    free: Any


class Shared(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    jobs: Ring  # int32 [STAGES * JOB_FIELDS, 1]
    rows: Any  # int32 [STAGES * ROWS_FIELDS, rows], which come and go with their job


class Rows(NamedTuple):
    """For each row of a job: the keys that it sees, counted from the job's first, and its result's place."""

    oldest: Any
    newest: Any
    place: Any  # its token, or its partial result; -1 for a row that does not exist
    head: Any


class Job(NamedTuple):
    """A tile of rows against a split of their keys, for one KV head."""

    tiles: Any  # of keys. 0 says that there are no more jobs
    common_low: Any  # every row sees the keys `common_low <= key < common_high`, counted from the job's first
    common_high: Any
    is_whole: Any
    table: Any  # its span's. This and the rest are for the loader
    kv_head: Any
    first_tile: Any
    low: Any  # some row sees the keys `low <= key < high`
    high: Any


ROWS_FIELDS, JOB_FIELDS = gl.constexpr(len(Rows._fields)), gl.constexpr(len(Job._fields))


@gluon.jit
def make_ring(buffers, SIZE: gl.constexpr, WRITERS: gl.constexpr, READERS: gl.constexpr):
    """A buffer is full once so many WRITERS have arrived, and free once so many READERS have."""
    full = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [SIZE, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(SIZE):
        mbarrier.init(full.index(i), WRITERS)
        mbarrier.init(free.index(i), READERS)
    return Ring(buffers, full, free)


@gluon.jit
def ring_of_tiles(SIZE: gl.constexpr, ROWS: gl.constexpr, C: gl.constexpr):
    """Each thread's copy arrives by itself, whereas a multiplier arrives as one."""
    buffers = gl.allocate_shared_memory(C.q.dtype, [SIZE, ROWS, C.q.dim], gl.NVMMASharedLayout(128, 16, 2))
    return make_ring(buffers, SIZE, GROUP_THREADS, 2)


@gluon.jit
def place_of(ring, turn):
    """The buffer of a ring's `turn`th use, and its barriers' phase. Unsigned division is a shift."""
    SIZE: gl.constexpr = ring.full.shape[0]
    return (turn.to(gl.uint32) % SIZE).to(gl.int32), (turn.to(gl.uint32) // SIZE & 1).to(gl.int32)


@gluon.jit
def claim(ring, turn):
    """Waits for this `turn`'s buffer to be free, and returns its index."""
    index, phase = place_of(ring, turn)
    mbarrier.wait(ring.free.index(index), phase ^ 1)
    return index


@gluon.jit
def fill(ring, turn, pointers, live):
    """Queues a copy into this `turn`'s buffer, with 0 where not `live`."""
    index = claim(ring, turn)
    async_copy.async_copy_global_to_shared(ring.buffers.index(index), pointers, live)
    async_copy.mbarrier_arrive(ring.full.index(index), increment_count=False)


@gluon.jit
def wait_for(ring, turn):
    """Waits for this `turn`'s buffer to be full, and returns its index."""
    index, phase = place_of(ring, turn)
    mbarrier.wait(ring.full.index(index), phase)
    return index


@gluon.jit
def take(ring, turn):
    """This `turn`'s tile, once it is there. The tensor cores may read it after a `fence_async_shared`."""
    return ring.buffers.index(wait_for(ring, turn))


@gluon.jit
def release(ring, turn):
    mbarrier.arrive(ring.free.index(place_of(ring, turn)[0]))


@gluon.jit
def span_of(ends, count, piece):
    """`schedule.find`, as a binary search: the planner is ahead of the work, and has few registers."""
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
def load_keys(shared, turn, source, tile, job, C: gl.constexpr):
    """Queues the copies of a tile of keys and of values."""
    key = tile * C.keys + gl.arange(0, C.keys, gl.SliceLayout(1, COPYING))
    live, key = (key - job.low).to(gl.uint32) < (job.high - job.low).to(gl.uint32), key.to(gl.uint32)
    entry = source.table + (key // C.page_size).to(gl.int64) * C.entry_stride
    page = gl.load(entry, live, other=0).to(gl.uint32)
    page = (page if C.cached else gl.minimum(page, source.last_page)).to(gl.int64)
    slot, dim = (key % C.page_size).to(gl.int64), gl.arange(0, C.k.dim, gl.SliceLayout(0, COPYING))[None, :]
    k = source.k.vectors + slot * C.k.slot_stride + page * C.k.page_stride
    fill(shared.k, turn, k[:, None] + dim, live[:, None])
    v = source.v.vectors + slot * C.v.slot_stride + page * C.v.page_stride
    fill(shared.v, turn, v[:, None] + dim, live[:, None])


@gluon.jit
def describe(at, work, row_tile, kv_head, split, p, C: gl.constexpr):
    """The `Job` and its `Rows`, for one split of the keys of a tile of a span's rows."""
    span, splits, first_partial = work
    query, head, live = rows_of(row_tile, kv_head, span.queries, ONE_EACH, C)
    seen = causal_range(row_tile, query, span.position, span.window, span.start, span.stop, C)
    start, stop = split_range(seen, split, splits, C)
    first, whole = start * C.keys, is_whole(span, splits)
    low = gl.maximum(seen.low, first)
    high = gl.maximum(gl.minimum(seen.high, stop * C.keys), low)
    oldest, newest = gl.maximum(seen.oldest, low) - first, gl.minimum(seen.newest, high - 1) - first
    token = token_of(at, span.first + query, live, p, C)
    partial = first_partial + split * span.queries + query
    rows = Rows(oldest, newest, gl.where(live, gl.where(whole, token, partial), -1), head)
    common_low, common_high = gl.max(oldest, 0), gl.min(newest, 0) + 1
    tiles = gl.maximum(stop - start, 1)
    job = Job(tiles, common_low, common_high, whole.to(gl.int32), span.table, kv_head, start, low, high)
    return job, rows


@gluon.jit
def load_queries(shared, turn, at, span, row_tile, kv_head, p, C: gl.constexpr):
    Q: gl.constexpr = C.q
    query, head, live = rows_of(row_tile, kv_head, span.queries, gl.SliceLayout(1, COPYING), C)
    token = token_of(at, span.first + query, live, p, C)
    q = pointer(at.q, Q.dtype, Q.grain) + offset(head, p.q_strides[1], Q) + offset(token, p.q_strides[2], Q)
    fill(shared.q, turn, q[:, None] + gl.arange(0, Q.dim, gl.SliceLayout(0, COPYING))[None, :], live[:, None])


@gluon.jit
def put_job(shared, index, job):
    for i in gl.static_range(JOB_FIELDS):
        shared.jobs.buffers.index(index * JOB_FIELDS + i).store(gl.full([1], 0, gl.int32, ONE_EACH) + job[i])
    mbarrier.arrive(shared.jobs.full.index(index))


@gluon.jit
def take_job(shared, turn):
    index, fields = wait_for(shared.jobs, turn), ()
    for i in gl.static_range(JOB_FIELDS):
        fields += (gl.max(shared.jobs.buffers.index(index * JOB_FIELDS + i).load(ONE_EACH), 0),)
    return Job(*fields)  # type: ignore[call-arg]


@gluon.jit
def next_job(at, jobs):
    """The number of the next job that no program has. Each job is followed by one such call.

    The last resets the count, so that the next layer can use the same schedule.
    """
    counter = pointer(at.schedule, gl.int32) + HEADER_FIELDS - 1
    taken = gl.atomic_add(counter, 1, sem="relaxed")
    gl.store(counter, 0, taken == jobs - 1)
    return gl.num_programs(0) + taken


@gluon.jit
def planner(shared, at, p, C: gl.constexpr):
    header, ends = read_header(at.schedule, EARLY=False), column(at.schedule, at.stride, WIDE_END)
    number, turn = gl.program_id(0), gl.to_tensor(0)
    while number < header.wide_pieces * C.kv_heads:
        piece, kv_head = number // C.kv_heads, number % C.kv_heads
        span_index = span_of(ends, header.spans, piece)
        work = scheduled(at.schedule, at.stride, span_index, EARLY=False)
        from_end = gl.load(ends + span_index) - 1 - piece  # as in `attend_wide`
        row_tiles = (work.span.queries * C.group + C.rows - 1) // C.rows
        job, rows = describe(at, work, from_end % row_tiles, kv_head, from_end // row_tiles, p, C)
        index = claim(shared.jobs, turn)
        for i in gl.static_range(ROWS_FIELDS):
            shared.rows.index(index * ROWS_FIELDS + i).store(rows[i])
        put_job(shared, index, job)
        load_queries(shared, turn, at, work.span, from_end % row_tiles, kv_head, p, C)
        # A program that took jobs further ahead would still have them when the others have ended.
        claim(shared.jobs, turn + 1)
        number, turn = next_job(at, header.wide_pieces * C.kv_heads), turn + 1
    put_job(shared, claim(shared.jobs, turn), Job(0, 0, 0, 0, 0, 0, 0, 0, 0))
    async_copy.commit_group()
    async_copy.wait_group(0)


@gluon.jit
def loader(shared, at, p, C: gl.constexpr):
    turn, loaded = gl.to_tensor(0), gl.to_tensor(0)  # jobs, and their tiles of keys
    job = take_job(shared, turn)
    while job.tiles > 0:
        release(shared.jobs, turn)
        source = head_of(at, job, job.kv_head, p, C)
        for tile in range(job.tiles):
            load_keys(shared, loaded + tile, source, job.first_tile + tile, job, C)
        turn, loaded = turn + 1, loaded + job.tiles
        job = take_job(shared, turn)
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


@gluon.jit
def sum_by_thread(weights):
    """Each row's sum in four parts, [rows, 4], one in each of the threads that hold the row."""
    return gl.sum(gl.sum(gl.reshape(weights, [GROUP_ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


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
        partial = partial_at(at.partials, index, C)
        dim = gl.arange(0, C.v.dim, gl.SliceLayout(0, totals.type.layout))
        gl.store(partial[:, None] + dim[None, :], totals, live[:, None])
        gl.store(partial + C.v.dim, peak, live)
        gl.store(partial + C.v.dim + 1, weight, live)


@gluon.jit
def multiply(shared, turn, used, job, at, p, C: gl.constexpr, GROUP: gl.constexpr):
    """The online softmax for one half of a job's rows. Earlier jobs have `used` so many tiles of keys."""
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, C.keys, 16])
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, min(C.v.dim, 128), 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    BY_ROW: gl.constexpr = gl.SliceLayout(1, SCORES)
    index, fields = place_of(shared.jobs, turn)[0], ()
    for i in gl.static_range(ROWS_FIELDS):
        fields += (
            shared.rows.index(index * ROWS_FIELDS + i).slice(GROUP * GROUP_ROWS, GROUP_ROWS).load(BY_ROW),
        )
    rows = Rows(*fields)  # type: ignore[call-arg]
    release(shared.jobs, turn)
    factor, nothing = p.scale * LOG2_E, gl.full([GROUP_ROWS, C.keys], 0, gl.float32, SCORES)

    q, k = take(shared.q, turn).slice(GROUP * GROUP_ROWS, GROUP_ROWS), take(shared.k, used)
    hopper.fence_async_shared()
    score = hopper.warpgroup_mma(q, k.permute((1, 0)), nothing, use_acc=False)
    release(shared.k, used)
    weights, _, top = weigh(score, gl.full([GROUP_ROWS], NO_SCORE, gl.float32, BY_ROW), 0, rows, job, factor)
    weight, totals = sum_by_thread(weights), gl.full([GROUP_ROWS, C.v.dim], 0, gl.float32, TOTALS)
    rounded = gl.convert_layout(weights.to(C.v.dtype), WEIGHTS)
    for tile in range(1, job.tiles):
        k, v = take(shared.k, used + tile), take(shared.v, used + tile - 1)
        hopper.fence_async_shared()
        products = hopper.warpgroup_mma(q, k.permute((1, 0)), nothing, use_acc=False, is_async=True)
        sums = hopper.warpgroup_mma(rounded, v, totals, is_async=True)
        score = hopper.warpgroup_mma_wait(1, deps=[products])
        release(shared.k, used + tile)
        weights, decay, top = weigh(score, top, tile * C.keys, rows, job, factor)
        weight *= gl.convert_layout(decay, gl.SliceLayout(1, weight.type.layout))[:, None]
        weight += sum_by_thread(weights)
        totals, rounded = hopper.warpgroup_mma_wait(0, deps=[sums, rounded])
        release(shared.v, used + tile - 1)
        totals *= gl.convert_layout(decay, gl.SliceLayout(1, TOTALS))[:, None]
        rounded = gl.convert_layout(weights.to(C.v.dtype), WEIGHTS)
    release(shared.q, turn)
    v = take(shared.v, used + job.tiles - 1)
    hopper.fence_async_shared()
    totals = hopper.warpgroup_mma(rounded, v, totals)
    release(shared.v, used + job.tiles - 1)
    store(at, totals, gl.sum(weight, 1), gl.maximum(top * factor, NO_SCORE), rows, job, p, C)


@gluon.jit
def multiplier(shared, at, p, C: gl.constexpr, GROUP: gl.constexpr):
    turn, used = gl.to_tensor(0), gl.to_tensor(0)
    job = take_job(shared, turn)
    while job.tiles > 0:
        multiply(shared, turn, used, job, at, p, C, GROUP)
        turn, used = turn + 1, used + job.tiles
        job = take_job(shared, turn)


@gluon.jit
def attend_prompts(at, after_plan, p, C: gl.constexpr, CHAINED: gl.constexpr):
    """Takes `attend_wide`'s arguments. A job is one of its pieces, for one KV head."""
    q = ring_of_tiles(STAGES if C.q.dim <= 128 else 1, C.rows, C)  # wider ones leave room for no more
    k, v = ring_of_tiles(STAGES, C.keys, C), ring_of_tiles(STAGES, C.keys, C)
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    fields = gl.allocate_shared_memory(gl.int32, [STAGES * JOB_FIELDS, 1], PLAIN)
    rows = gl.allocate_shared_memory(gl.int32, [STAGES * ROWS_FIELDS, C.rows], PLAIN)
    shared = Shared(q, k, v, make_ring(fields, STAGES, 1, 3), rows)
    chain(CHAINED)
    gl.warp_specialize(
        [
            (multiplier, (shared, at, p, C, gl.constexpr(0))),
            (multiplier, (shared, at, p, C, gl.constexpr(1))),
            (loader, (shared, at, p, C)),
            (planner, (shared, at, p, C)),
        ],
        [4, 4, 4],
        [MULTIPLIER_REGISTERS, LOADER_REGISTERS, PLANNER_REGISTERS],
    )
