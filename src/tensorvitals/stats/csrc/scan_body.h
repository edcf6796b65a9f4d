/* The scan, written once with vector types. The file that includes this gives SCAN (its name),
 * TARGET, WIDTH (bytes a vector), and the few operations that differ between instruction sets. */

/* Float sums are emptied into doubles after this many bytes, which bounds their rounding error. */
#define SPAN_BYTES (WIDTH * 1024)
#define TILE_VALUES 1024
#define PREFETCH_BYTES 4096

/* The fingerprint term of one block; `digest` already covers its first `done` bytes. */
INLINE uint64_t finish_block(Words digest, const char *data, int64_t done, int64_t size,
                             int64_t block)
{
    for (; done + WIDTH <= size; done += WIDTH)
        digest = dot_words(digest, data + done, fingerprint_keys + done / 2);
    uint32_t total = 0;
    EACH_LANE(digest) total += digest[lane];
    for (; done + 2 <= size; done += 2)
        total += (uint32_t)(LOAD(int16_t, data + done) * fingerprint_keys[done / 2]);
    if (done < size) total += (uint32_t)((uint8_t)data[done] * fingerprint_keys[done / 2]);
    return mix((uint64_t)(block + 1) << 32 | total);
}

/* Takes any values exactly, in doubles: NaN, Inf, huge, tiny, or far from zero. */
static TARGET void scan_tile_exactly(Values values, Moments *out)
{
    enum { LANES = WIDTH / sizeof(double) };
    union { double scalars[TILE_VALUES]; Doubles vectors[TILE_VALUES / LANES]; } tile;
    widen(values, tile.scalars);
    int64_t vectors = (values.count + LANES - 1) / LANES, padding = vectors * LANES - values.count;
    for (int64_t i = 0; i < padding; i++) tile.scalars[values.count + i] = NAN;

    const Doubles zero = {0}, infinity = zero + INFINITY;
    Doubles low = infinity, high = -infinity, sum = zero, abs_sum = zero, m2 = zero;
    Longs zeros = {0}, finites = {0}, above = {0}, below = {0};
    for (int64_t i = 0; i < vectors; i++) {
        Doubles x = tile.vectors[i], size = (Doubles)((Longs)x & INT64_MAX);
        Longs finite = size < infinity, lower = finite & (x < low), higher = finite & (x > high);
        low = (Doubles)((lower & (Longs)x) | (~lower & (Longs)low));
        high = (Doubles)((higher & (Longs)x) | (~higher & (Longs)high));
        sum += (Doubles)(finite & (Longs)x);
        abs_sum += (Doubles)(finite & (Longs)size);
        finites -= finite;
        zeros -= x == zero;
        above -= x == infinity;
        below -= x == -infinity;
    }

    Moments part = NO_MOMENTS;
    int64_t finite_values = 0;
    EACH_LANE(sum) {
        part.min = low[lane] < part.min ? low[lane] : part.min;
        part.max = high[lane] > part.max ? high[lane] : part.max;
        part.mean += sum[lane];
        part.abs_sum += abs_sum[lane];
        part.zeros += zeros[lane];
        part.infs += above[lane] + below[lane];
        part.flags |= (above[lane] ? HAS_POSITIVE_INF : 0) | (below[lane] ? HAS_NEGATIVE_INF : 0);
        finite_values += finites[lane];
    }
    part.count = values.count;
    part.nans = values.count - finite_values - part.infs;
    part.flags |= part.nans ? HAS_NAN : 0;
    part.mean = part.min < part.max ? part.mean / (double)finite_values : part.min;

    for (int64_t i = 0; i < vectors; i++) {
        Doubles x = tile.vectors[i];
        Longs finite = (Doubles)((Longs)x & INT64_MAX) < infinity;
        Doubles deviation = (Doubles)(finite & (Longs)(x - part.mean));
        m2 += deviation * deviation;
    }
    EACH_LANE(m2) part.m2 += m2[lane];
    join_parts(out, &part);
}

static TARGET void scan_exactly(Values values, Moments *out)
{
    for (int64_t first = 0; first < values.count; first += TILE_VALUES)
        scan_tile_exactly(slice(values, first, TILE_VALUES), out);
}

/* Fills in mean and m2 from float sums, or returns false where those cannot be trusted. */
INLINE bool settle(Moments *part, double sum, double squares)
{
    if (!isfinite(squares)) return false; /* NaN, Inf, or a square overflowed */
    if (part->min == part->max) {
        part->mean = part->min;
        part->abs_sum = fabs(part->min) * (double)part->count;
        return true;
    }
    if (part->max < 1e-15 && part->min > -1e-15) return false; /* the squares underflowed */
    part->mean = sum / (double)part->count;
    part->m2 = squares - sum * part->mean;
    return part->m2 > 0.01 * squares; /* else the subtraction cancelled too many digits */
}

typedef struct {
    Floats low, high, sum, abs_sum, squares[2];
    Shorts low_bits, high_bits, unsigned_high_bits; /* 16-bit floats are compared as integers */
    Words digest[2];
    ZeroCount zeros;
} Sums;

/* Takes two vectors' worth of values. The halves of a pair have accumulators of their own where
 * an instruction's latency would otherwise set the pace. */
INLINE void take_pair(Sums *sums, const char *at, const int16_t *keys, Dtype dtype)
{
    Floats a, b;
    sums->digest[0] = dot_words(sums->digest[0], at, keys);
    if (dtype == F32) {
        sums->digest[1] = dot_words(sums->digest[1], at + WIDTH, keys + WIDTH / 2);
        a = LOAD(Floats, at);
        b = LOAD(Floats, at + WIDTH);
        sums->low = lesser(sums->low, lesser(a, b));
        sums->high = greater(sums->high, greater(a, b));
        sums->zeros = count_zero_floats(sums->zeros, a, b);
    } else {
        Shorts bits = LOAD(Shorts, at);
        a = dtype == BF16 ? (Floats)((Words)bits << 16) : load_f16(at);
        b = dtype == BF16 ? (Floats)((Words)bits & 0xFFFF0000) : load_f16(at + WIDTH / 2);
        sums->low_bits = lesser_shorts(sums->low_bits, bits);
        sums->high_bits = greater_shorts(sums->high_bits, bits);
        sums->unsigned_high_bits = greater_unsigned(sums->unsigned_high_bits, bits);
        sums->zeros = count_zero_shorts(sums->zeros, bits);
    }
    sums->sum += a + b;
    sums->abs_sum += magnitude(a) + magnitude(b);
    sums->squares[0] += a * a;
    sums->squares[1] += b * b;
}

/* As signed integers, positive floats keep their order and negative ones reverse it. */
INLINE void extremes_of_bits(const Sums *sums, Dtype dtype, Moments *part)
{
    int16_t low = INT16_MAX, high = INT16_MIN;
    uint16_t unsigned_high = 0;
    for (size_t lane = 0; lane < WIDTH / 2; lane++) {
        int16_t lane_low = sums->low_bits[lane], lane_high = sums->high_bits[lane];
        uint16_t lane_unsigned = (uint16_t)sums->unsigned_high_bits[lane];
        low = lane_low < low ? lane_low : low;
        high = lane_high > high ? lane_high : high;
        unsigned_high = lane_unsigned > unsigned_high ? lane_unsigned : unsigned_high;
    }
    uint16_t min = low < 0 ? unsigned_high : (uint16_t)low, max = (uint16_t)(high < 0 ? low : high);
    part->min = dtype == BF16 ? widen_bf16(min) : widen_f16(min);
    part->max = dtype == BF16 ? widen_bf16(max) : widen_f16(max);
}

/* The common case, in floats. What `settle` turns down is scanned again while it is in cache. */
INLINE void scan_span(const char *data, int64_t size, Dtype dtype, int64_t block, Moments *out)
{
    const int64_t item = dtype == F32 ? 4 : 2, stride = WIDTH * item / 2;
    Sums sums = {
        .low = (Floats){0} + INFINITY,
        .high = (Floats){0} - INFINITY,
        .low_bits = (Shorts){0} + INT16_MAX,
        .high_bits = (Shorts){0} + INT16_MIN,
    };
    for (int64_t start = 0; start < size; start += BLOCK_BYTES, block++) {
        const char *bytes = data + start;
        int64_t block_size = size - start < BLOCK_BYTES ? size - start : BLOCK_BYTES, done = 0;
        sums.digest[0] = sums.digest[1] = (Words){0};
        for (; done + stride <= block_size; done += stride) {
            /* A prefetch is a hint and no read: it cannot fault past the tensor's end. */
            for (int64_t line = 0; line < stride; line += 64)
                __builtin_prefetch((const void *)((uintptr_t)bytes + done + line + PREFETCH_BYTES));
            take_pair(&sums, bytes + done, (const int16_t *)((char *)fingerprint_keys + done), dtype);
        }
        Words digest = sums.digest[0] + sums.digest[1];
        out->fingerprint += finish_block(digest, bytes, done, block_size, block);
    }

    Moments part = NO_MOMENTS;
    double sum = 0, squares = 0;
    part.count = size / stride * stride / item;
    part.zeros = total_zeros(sums.zeros);
    EACH_LANE(sums.sum) {
        part.min = sums.low[lane] < part.min ? sums.low[lane] : part.min;
        part.max = sums.high[lane] > part.max ? sums.high[lane] : part.max;
        part.abs_sum += sums.abs_sum[lane];
        sum += sums.sum[lane];
        squares += (double)sums.squares[0][lane] + sums.squares[1][lane];
    }
    if (dtype != F32) extremes_of_bits(&sums, dtype, &part);
    Values span = {data, size / item, dtype};
    if (part.count && settle(&part, sum, squares)) {
        join_parts(out, &part);
        span = slice(span, part.count, span.count);
    }
    scan_exactly(span, out);
}

TARGET void SCAN(Values values, int64_t first_block, Moments *out)
{
    const int64_t item = ITEM_SIZE[values.dtype], size = values.count * item;
    const int64_t step = values.dtype <= F16 ? SPAN_BYTES * item / 4 : BLOCK_BYTES;
    for (int64_t start = 0; start < size; start += step) {
        const char *data = values.data + start;
        int64_t length = size - start < step ? size - start : step;
        int64_t block = first_block + start / BLOCK_BYTES;
        /* Naming the dtype makes the compiler write a loop for each. */
        switch (values.dtype) {
        case F32: scan_span(data, length, F32, block, out); break;
        case BF16: scan_span(data, length, BF16, block, out); break;
        case F16: scan_span(data, length, F16, block, out); break;
        default:
            out->fingerprint += finish_block((Words){0}, data, 0, length, block);
            scan_exactly((Values){data, length / item, values.dtype}, out);
        }
    }
}
