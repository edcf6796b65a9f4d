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
JOIN_WORDS = 4  # in a row of the table of `join`


@triton.jit(do_not_specialize=["address", "count", "table", "span", "keys", "sums"])
def scan(
    address: tl.int64,
    count: tl.int64,
    table: tl.int64,
    span: tl.int64,
    keys: tl.int64,
    sums: tl.int64,
    DTYPE: tl.constexpr,
    ITEM: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_BYTES: tl.constexpr = moments.BLOCK_BYTES,
    WORDS: tl.constexpr = partials.PART_WORDS,
):
    """Each program reads `span` blocks of one tensor, and writes a row of `sums`.

    The tensor is `count` values at `address`, unless there is a `table`. That has a row for each
    program: which of the addresses at `address` is its tensor's, a count, and which span to read.
    A row of sums is like a part, with the sum and the sum of squares in place of the mean and m2.
    """
    program = tl.program_id(0).to(tl.int64)
    address = address.to(tl.int64)
    count = count.to(tl.int64)
    nth = program
    if table != 0:
        row = _pointer(table, tl.int64) + 3 * program
        address = tl.load(_pointer(address, tl.int64) + tl.load(row))
        count = tl.load(row + 1)
        nth = tl.load(row + 2)

    BITS: tl.constexpr = (
        tl.int8 if ITEM == 1 else tl.int16 if ITEM == 2 else tl.int32 if ITEM == 4 else tl.int64
    )
    KEYS: tl.constexpr = tl.int16 if ITEM == 1 else BITS
    BLOCK: tl.constexpr = BLOCK_BYTES // ITEM
    first_block = nth * span
    count = tl.minimum(count - first_block * BLOCK, span * BLOCK)
    data = (address + first_block * BLOCK_BYTES).to(tl.pointer_type(BITS))
    if ALIGNED:
        # The compiler loses this hint if it is given to the result of a call or a pointer sum.
        data = tl.multiple_of(data, 16)
    keys_at = tl.multiple_of(keys.to(tl.int64).to(tl.pointer_type(KEYS)), 16)

    fingerprint, zeros, low, high, total, squares, sizes = _scan_in_float32(
        data, count, keys_at, first_block, DTYPE, BLOCK
    )
    nans = zeros * 0
    above = zeros * 0
    below = zeros * 0
    # Any NaN or Inf makes this false, as do squares out of range and a variance lost in the mean.
    in_range = (squares > 1e-28) & (squares < float("inf"))
    is_accurate = (sizes == 0) | in_range & (total * total < 0.99 * squares * count)
    if DTYPE == "wide_int":  # float32 does not hold these
        is_accurate = sizes == 0
    if DTYPE == "float64":
        is_accurate = sizes == 0
    if not is_accurate:
        nans, above, below, low, high, total, squares, sizes = _scan_in_float64(data, count, DTYPE)

    out = _pointer(sums, tl.int64) + WORDS * program
    tl.store(out, zeros)
    tl.store(out + 1, nans)
    tl.store(out + 2, above)
    tl.store(out + 3, below)
    tl.store(out + 4, fingerprint)
    _store_floats(out + 5, low, high, total, squares, sizes)


@triton.jit
def _scan_in_float32(data, count, keys_at, first_block, DTYPE: tl.constexpr, BLOCK: tl.constexpr):
    """Sum in float32 as if all values were finite. The fingerprint and zeros are exact anyway."""
    # A row is 16 bytes for each of 128 threads, so sums down the columns stay in registers.
    ROWS: tl.constexpr = 8 if BLOCK == 8192 else 4  # 16 single bytes need too many registers
    WIDTH: tl.constexpr = BLOCK // ROWS
    at = tl.arange(0, ROWS)[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
    keys = tl.load(keys_at + (at // 2 if BLOCK == 8192 else at))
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
        fingerprint += _fingerprint(bits, keys, at, first_block + block)
        x = _narrowed(_as_float(bits, DTYPE))
        low = tl.minimum(low, tl.min(x, 0))
        high = tl.maximum(high, tl.max(x, 0))
        zeros, total, squares, sizes = _add(x, zeros, total, squares, sizes)

    padding = (BLOCK - count % BLOCK) % BLOCK
    if padding > 0:
        inside = at < (BLOCK - padding).to(tl.int32)
        bits = tl.load(data + whole * BLOCK + at, inside, 0)
        fingerprint += _fingerprint(bits, keys, at, first_block + whole)
        x = _narrowed(_as_float(bits, DTYPE))
        low = tl.minimum(low, tl.min(tl.where(inside, x, float("inf")), 0))
        high = tl.maximum(high, tl.max(tl.where(inside, x, -float("inf")), 0))
        zeros, total, squares, sizes = _add(x, zeros, total, squares, sizes)
    return (
        fingerprint.to(tl.int64),
        tl.sum(zeros.to(tl.int32)).to(tl.int64) - padding,
        tl.min(low).to(tl.float64),
        tl.max(high).to(tl.float64),
        tl.sum(total).to(tl.float64),
        tl.sum(squares).to(tl.float64),
        tl.sum(sizes).to(tl.float64),
    )


@triton.jit
def _narrowed(x):
    """Return float32. Wider values are summed again in float64, so only their zeros matter."""
    if x.dtype == tl.float64:
        x = tl.where(x == 0, 0.0, 1.0).to(tl.float32)
    return x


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
    low = total + float("inf")
    high = total - float("inf")
    for start in range(0, count, 512):
        inside = start + at < count
        x = _as_float(tl.load(data + start + at, inside, 0), DTYPE)
        nans += (x != x).to(tl.int32)
        above += (x == float("inf")).to(tl.int32)
        below += (x == -float("inf")).to(tl.int32)
        finite = inside & (tl.abs(x) < float("inf"))
        low = tl.minimum(low, tl.where(finite, x, float("inf")).to(tl.float64))
        high = tl.maximum(high, tl.where(finite, x, -float("inf")).to(tl.float64))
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
def _fingerprint(bits, keys, at, block):
    """Return one block's term, as reference.py defines it."""
    if bits.dtype == tl.int8:
        halves = tl.where(at % 2 == 0, bits.to(tl.int32) & 0xFF, bits.to(tl.int32) << 8)
        products = halves * keys.to(tl.int32)
    elif bits.dtype == tl.int16:
        products = bits.to(tl.int32) * keys.to(tl.int32)
    elif bits.dtype == tl.int32:
        products = _dot_of_halves(bits, keys)
    else:
        products = _dot_of_halves(bits.to(tl.int32), keys.to(tl.int32))
        products += _dot_of_halves((bits >> 32).to(tl.int32), (keys >> 32).to(tl.int32))
    digest = tl.sum(tl.sum(products, 0)).to(tl.uint32, bitcast=True)
    return _mix((block + 1).to(tl.uint64) << 32 | digest.to(tl.uint64))


@triton.jit
def _dot_of_halves(bits, keys):
    return (bits << 16 >> 16) * (keys << 16 >> 16) + (bits >> 16) * (keys >> 16)


@triton.jit
def _mix(x, FIRST: tl.constexpr = moments.MIX_FIRST, SECOND: tl.constexpr = moments.MIX_SECOND):
    x = (x ^ x >> 30) * FIRST
    x = (x ^ x >> 27) * SECOND
    return x ^ x >> 31


@triton.jit(do_not_specialize=["table", "out"])
def join(
    table: tl.int64,
    out: tl.int64,
    PROGRAMS: tl.constexpr = MAX_PROGRAMS,
    ROW_WORDS: tl.constexpr = JOIN_WORDS,
    WORDS: tl.constexpr = partials.PART_WORDS,
    RECORD_WORDS: tl.constexpr = partials.RECORD_WORDS,
    NAN: tl.constexpr = records.NAN,
    POSITIVE_INF: tl.constexpr = records.POSITIVE_INF,
    NEGATIVE_INF: tl.constexpr = records.NEGATIVE_INF,
):
    """Each program joins one tensor's rows of sums, always in the same order.

    A row of `table` has the address and number of those rows, and the tensor's counts of values and
    bytes. The result is a PACKED record at `out`, whose `calls` and `size` are left to the host.
    """
    row = _pointer(table, tl.int64) + ROW_WORDS * tl.program_id(0)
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
    m2 = tl.where((squares == float("inf")) & (low < high), squares, m2)
    mean = tl.where(low <= high, tl.minimum(tl.maximum(mean, low), high), 0.0)
    flags = tl.where(nans > 0, NAN, 0) | tl.where(above > 0, POSITIVE_INF, 0)
    flags |= tl.where(below > 0, NEGATIVE_INF, 0)
    record = _pointer(out, tl.int64) + RECORD_WORDS * tl.program_id(0)
    tl.store(record + 2, zeros)
    tl.store(record + 3, nans)
    tl.store(record + 4, above + below)
    tl.store(record + 5, flags.to(tl.int64))
    _store_floats(record + 6, low, high, mean, m2, sizes)
    tl.store(record + 11, fingerprint + _mix(tl.load(row + 3).to(tl.uint64)).to(tl.int64))


@triton.jit(do_not_specialize=["table", "out"])
def gather(
    table: tl.int64,
    out: tl.int64,
    ITEM: tl.constexpr,
    RUNS: tl.constexpr = updates.RUNS,
    RUN_VALUES: tl.constexpr = updates.RUN_VALUES,
):
    """Each program copies one weight's sample. `table` has the address of every run."""
    BITS: tl.constexpr = (
        tl.int8 if ITEM == 1 else tl.int16 if ITEM == 2 else tl.int32 if ITEM == 4 else tl.int64
    )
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
    ITEM: tl.constexpr,
    BINS: tl.constexpr = records.HISTOGRAM_BINS,
    SHIFT: tl.constexpr = records.HISTOGRAM_SHIFT,
):
    """Add to `out` the histogram of the values, times the float64 at `factor` if there is one."""
    BITS: tl.constexpr = (
        tl.int8 if ITEM == 1 else tl.int16 if ITEM == 2 else tl.int32 if ITEM == 4 else tl.int64
    )
    TILE: tl.constexpr = 4096
    UNCOUNTED: tl.constexpr = BINS - 1  # a bin of NaNs
    counts = tl.zeros([BINS], tl.int32)
    first = tl.program_id(0).to(tl.int64) * TILE
    stride = tl.num_programs(0).to(tl.int64) * TILE
    for start in range(first, count.to(tl.int64), stride):
        at = start + tl.arange(0, TILE)
        x = _as_float(tl.load(_pointer(address, BITS) + at, at < count, 0), DTYPE)
        if factor != 0:
            x = (x.to(tl.float64) * tl.load(_pointer(factor, tl.float64))).to(x.dtype)
        x = x.to(tl.float32)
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
    """Return the values in float32, or in float64 if that is too narrow."""
    if DTYPE == "float32":
        x = bits.to(tl.float32, bitcast=True)
    elif DTYPE == "bfloat16":
        x = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    elif DTYPE == "float16":
        x = bits.to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e5m2":  # Triton's own float8 types do not compile for every GPU
        x = (bits.to(tl.int32) << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif DTYPE == "float8_e4m3fn":
        wide = bits.to(tl.int32)
        half = tl.where(wide & 0x7F == 0x7F, 0x7E00, wide << 7 & 0xBF80)  # 0x7E00 is NaN
        x = half.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32) * 256
    elif DTYPE == "float64":
        x = bits.to(tl.float64, bitcast=True)
    elif DTYPE == "uint8":
        x = (bits.to(tl.int32) & 0xFF).to(tl.float32)
    elif DTYPE == "narrow_int":
        x = bits.to(tl.float32)
    else:
        x = bits.to(tl.float64)
    return x


@triton.jit
def _store_floats(out, low, high, centre, spread, sizes):
    floats = out.to(tl.pointer_type(tl.float64))
    tl.store(floats, low)
    tl.store(floats + 1, high)
    tl.store(floats + 2, centre)
    tl.store(floats + 3, spread)
    tl.store(floats + 4, sizes)
