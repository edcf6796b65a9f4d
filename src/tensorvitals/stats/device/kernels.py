"""The Triton kernels. Every argument is an address or a count, so each compiles once per dtype."""

# The arguments of a kernel are Triton's values, and Triton reads their annotations.
# mypy: disable-error-code="no-untyped-def, untyped-decorator"

import triton
import triton.language as tl

from tensorvitals.core import records
from tensorvitals.stats import moments, updates
from tensorvitals.stats.device import partials

# Each launch checks every global that a kernel reads, so constants come as default arguments.
MAX_PROGRAMS = 1024  # for one tensor


@triton.jit(do_not_specialize=["address", "count", "table", "span", "keys", "sums"])
def scan(
    address: tl.int64,
    count: tl.int64,
    table: tl.int64,
    span: tl.int64,
    keys: tl.int64,
    sums: tl.int64,
    DTYPE: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_BYTES: tl.constexpr = moments.BLOCK_BYTES,
    WORDS: tl.constexpr = partials.PART_WORDS,
):
    """Each program reads `span` blocks of one tensor, and writes a row of `sums`.

    The tensor is `count` values at `address`, unless there is a `table`. That has a row for each
    program: an address, a count, and which span of that tensor to read. A row of sums is like a
    part, with the sum and the sum of squares in place of the mean and m2.
    """
    program = tl.program_id(0).to(tl.int64)
    address = address.to(tl.int64)
    count = count.to(tl.int64)
    nth = program
    if table != 0:
        row = _pointer(table, tl.int64) + 3 * program
        address = tl.load(row)
        count = tl.load(row + 1)
        nth = tl.load(row + 2)

    BITS: tl.constexpr = tl.int32 if DTYPE == "float32" else tl.int16
    BLOCK: tl.constexpr = 8 * BLOCK_BYTES // BITS.primitive_bitwidth
    first_block = nth * span
    count = tl.minimum(count - first_block * BLOCK, span * BLOCK)
    data = (address + first_block * BLOCK_BYTES).to(tl.pointer_type(BITS))
    if ALIGNED:
        # The compiler loses this hint if it is given to the result of a call or a pointer sum.
        data = tl.multiple_of(data, 16)
    keys_at = tl.multiple_of(keys.to(tl.int64).to(tl.pointer_type(BITS)), 16)

    fingerprint, zeros, low, high, total, squares, sizes = _scan_in_float32(
        data, count, keys_at, first_block, DTYPE, BLOCK
    )
    nans = zeros * 0
    above = zeros * 0
    below = zeros * 0
    # Any NaN or Inf makes this false, as do squares out of range and a variance lost in the mean.
    in_range = (squares > 1e-28) & (squares < float("inf"))
    is_accurate = (sizes == 0) | in_range & (total * total < 0.99 * squares * count)
    if not is_accurate:
        nans, above, below, low, high, total, squares, sizes = _scan_in_float64(data, count, DTYPE)

    out = _pointer(sums, tl.int64) + WORDS * program
    _store_row(out, zeros, nans, above, below, fingerprint, low, high, total, squares, sizes)


@triton.jit
def _scan_in_float32(data, count, keys_at, first_block, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """Sum in float32 as if all values were finite. The fingerprint and zeros are exact anyway."""
    # A row is 16 bytes for each of 128 threads, so sums down the columns stay in registers.
    WIDTH: tl.constexpr = BLOCK // 4
    at = tl.arange(0, 4)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    keys = tl.load(keys_at + at)
    zeros = tl.zeros([WIDTH], tl.float32)
    total = zeros
    squares = zeros
    sizes = zeros
    low = zeros + float("inf")
    high = zeros - float("inf")
    fingerprint = tl.full([], 0, tl.uint64)
    whole = count // BLOCK
    for block in tl.range(0, whole, num_stages=3):
        bits = tl.load(data + block * BLOCK + at)
        fingerprint += _fingerprint(bits, keys, first_block + block)
        x = _as_float(bits, DTYPE)
        low = tl.minimum(low, tl.min(x, 0))
        high = tl.maximum(high, tl.max(x, 0))
        zeros, total, squares, sizes = _add(x, zeros, total, squares, sizes)

    padding = (BLOCK - count % BLOCK) % BLOCK
    if padding > 0:
        inside = at < (BLOCK - padding).to(tl.int32)
        bits = tl.load(data + whole * BLOCK + at, inside, 0)
        fingerprint += _fingerprint(bits, keys, first_block + whole)
        x = _as_float(bits, DTYPE)
        low = tl.minimum(low, tl.min(tl.where(inside, x, float("inf")), 0))
        high = tl.maximum(high, tl.max(tl.where(inside, x, -float("inf")), 0))
        zeros, total, squares, sizes = _add(x, zeros, total, squares, sizes)
    return (
        fingerprint.to(tl.int64),
        tl.sum(zeros.to(tl.int32)).to(tl.int64) - padding,
        tl.min(low),
        tl.max(high),
        tl.sum(total).to(tl.float64),
        tl.sum(squares).to(tl.float64),
        tl.sum(sizes).to(tl.float64),
    )


@triton.jit
def _add(x, zeros, total, squares, sizes):
    return (
        zeros + tl.sum(tl.where(x == 0, 1.0, 0.0), 0),
        total + tl.sum(x, 0),
        squares + tl.sum(x * x, 0),
        sizes + tl.sum(tl.abs(x), 0),
    )


@triton.jit
def _scan_in_float64(data, count, DTYPE: tl.constexpr):
    """Sum the finite values in float64, and count the others."""
    at = tl.arange(0, 512)
    nans = tl.zeros([512], tl.int32)
    above = nans
    below = nans
    total = tl.zeros([512], tl.float64)
    squares = total
    sizes = total
    low = tl.full([512], float("inf"), tl.float32)
    high = tl.full([512], -float("inf"), tl.float32)
    for start in range(0, count, 512):
        inside = start + at < count
        x = _as_float(tl.load(data + start + at, inside, 0), DTYPE)
        nans += (x != x).to(tl.int32)
        above += (x == float("inf")).to(tl.int32)
        below += (x == -float("inf")).to(tl.int32)
        finite = inside & (tl.abs(x) < float("inf"))
        low = tl.minimum(low, tl.where(finite, x, float("inf")))
        high = tl.maximum(high, tl.where(finite, x, -float("inf")))
        wide = tl.where(finite, x, 0.0).to(tl.float64)
        total = total + wide
        squares = squares + wide * wide
        sizes = sizes + tl.abs(wide)
    return (
        tl.sum(nans).to(tl.int64),
        tl.sum(above).to(tl.int64),
        tl.sum(below).to(tl.int64),
        tl.min(low),
        tl.max(high),
        tl.sum(total),
        tl.sum(squares),
        tl.sum(sizes),
    )


@triton.jit
def _fingerprint(
    bits,
    keys,
    block,
    FIRST: tl.constexpr = moments.MIX_FIRST,
    SECOND: tl.constexpr = moments.MIX_SECOND,
):
    """Return one block's term, as reference.py defines it."""
    if bits.dtype == tl.int32:
        products = (bits << 16 >> 16) * (keys << 16 >> 16) + (bits >> 16) * (keys >> 16)
    else:
        products = bits.to(tl.int32) * keys.to(tl.int32)
    digest = tl.sum(tl.sum(products, 0)).to(tl.uint32, bitcast=True)
    x = (block + 1).to(tl.uint64) << 32 | digest.to(tl.uint64)
    x = (x ^ x >> 30) * FIRST
    x = (x ^ x >> 27) * SECOND
    return x ^ x >> 31


@triton.jit(do_not_specialize=["table", "block"])
def join(
    table: tl.int64,
    block: tl.int64,
    PROGRAMS: tl.constexpr = MAX_PROGRAMS,
    WORDS: tl.constexpr = partials.PART_WORDS,
):
    """Each program joins one tensor's rows of sums into a part, always in the same order.

    A row of `table` has the address and number of those rows, the count of values, and the part's
    offset in `block`.
    """
    row = _pointer(table, tl.int64) + 4 * tl.program_id(0)
    at = tl.arange(0, PROGRAMS)
    counts = _pointer(tl.load(row), tl.int64) + WORDS * at
    inside = at < tl.load(row + 1)
    floats = _pointer(tl.load(row), tl.float64) + WORDS * at + 5
    zeros = tl.sum(tl.load(counts, inside, 0))
    nans = tl.sum(tl.load(counts + 1, inside, 0))
    above = tl.sum(tl.load(counts + 2, inside, 0))
    below = tl.sum(tl.load(counts + 3, inside, 0))
    fingerprint = tl.sum(tl.load(counts + 4, inside, 0))
    low = tl.min(tl.load(floats, inside, float("inf")))
    high = tl.max(tl.load(floats + 1, inside, -float("inf")))
    total = tl.sum(tl.load(floats + 2, inside, 0))
    squares = tl.sum(tl.load(floats + 3, inside, 0))
    sizes = tl.sum(tl.load(floats + 4, inside, 0))

    mean = total / tl.maximum(tl.load(row + 2) - nans - above - below, 1).to(tl.float64)
    m2 = tl.where(low < high, tl.maximum(squares - mean * total, 0.0), 0.0)
    mean = tl.where(low == high, low, mean)
    out = _pointer(block, tl.int64) + tl.load(row + 3)
    _store_row(out, zeros, nans, above, below, fingerprint, low, high, mean, m2, sizes)


@triton.jit(do_not_specialize=["table", "out"])
def gather(
    table: tl.int64,
    out: tl.int64,
    DTYPE: tl.constexpr,
    RUNS: tl.constexpr = updates.RUNS,
    RUN_VALUES: tl.constexpr = updates.RUN_VALUES,
):
    """Each program copies one weight's sample. `table` has the address of every run."""
    BITS: tl.constexpr = tl.int32 if DTYPE == "float32" else tl.int16
    runs = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    along = tl.arange(0, RUN_VALUES)[None, :]
    starts = _pointer(tl.load(_pointer(table, tl.int64) + runs), BITS)
    tl.store(_pointer(out, BITS) + runs * RUN_VALUES + along, tl.load(starts + along))


@triton.jit(do_not_specialize=["address", "count", "factor", "out"])
def count_bins(
    address: tl.int64,
    count: tl.int64,
    factor: tl.int64,
    out: tl.int64,
    DTYPE: tl.constexpr,
    BINS: tl.constexpr = records.HISTOGRAM_BINS,
    SHIFT: tl.constexpr = records.HISTOGRAM_SHIFT,
):
    """Add to `out` the histogram of the values, times the float64 at `factor` if there is one."""
    BITS: tl.constexpr = tl.int32 if DTYPE == "float32" else tl.int16
    TILE: tl.constexpr = 4096
    UNCOUNTED: tl.constexpr = BINS - 1  # a bin of NaNs
    counts = tl.zeros([BINS], tl.int32)
    first = tl.program_id(0).to(tl.int64) * TILE
    stride = tl.num_programs(0).to(tl.int64) * TILE
    for start in range(first, count.to(tl.int64), stride):
        at = start + tl.arange(0, TILE)
        x = _as_float(tl.load(_pointer(address, BITS) + at, at < count, 0), DTYPE)
        if factor != 0:
            x = (x.to(tl.float64) * tl.load(_pointer(factor, tl.float64))).to(tl.float32)
        bins = x.to(tl.int32, bitcast=True) >> SHIFT & (BINS - 1)
        bins = tl.where((x != 0) & (tl.abs(x) < float("inf")), bins, UNCOUNTED)
        counts += tl.histogram(bins, BINS)
    every = tl.arange(0, BINS)
    counted = (counts > 0) & (every != UNCOUNTED)
    tl.atomic_add(_pointer(out, tl.int64) + every, counts.to(tl.int64), counted, sem="relaxed")


@triton.jit
def _pointer(address, TYPE: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(TYPE))


@triton.jit
def _as_float(bits, DTYPE: tl.constexpr):
    if DTYPE == "float32":
        x = bits.to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    return x


@triton.jit
def _store_row(out, zeros, nans, above, below, fingerprint, low, high, centre, spread, sizes):
    tl.store(out, zeros)
    tl.store(out + 1, nans)
    tl.store(out + 2, above)
    tl.store(out + 3, below)
    tl.store(out + 4, fingerprint)
    floats = out.to(tl.pointer_type(tl.float64))
    tl.store(floats + 5, low.to(tl.float64))
    tl.store(floats + 6, high.to(tl.float64))
    tl.store(floats + 7, centre)
    tl.store(floats + 8, spread)
    tl.store(floats + 9, sizes)
