/* Chooses an instruction set, and shares a large tensor among torch's threads. */
#include "scan.h"

#include "torch_abi.h"

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

/* Below this a thread's share is done before the thread has woken. */
#define BLOCKS_PER_THREAD 16
#define MAX_THREADS 64

int16_t fingerprint_keys[BLOCK_BYTES / 2] __attribute__((aligned(64)));

static struct {
    const char *name;
    Scan *scan;
} chosen;

const char *instruction_set(void) { return chosen.name; }

bool choose_instruction_set(const char *name)
{
#ifdef __x86_64__
    /* Every processor with AVX2 and FMA has F16C, and every one with VNNI has BW, DQ and VL. */
    if (!strcmp(name, "avx512") && __builtin_cpu_supports("avx512bw") &&
        __builtin_cpu_supports("avx512vnni"))
        return chosen.name = "avx512", chosen.scan = scan_avx512;
    if (!strcmp(name, "avx2") && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"))
        return chosen.name = "avx2", chosen.scan = scan_avx2;
#endif
    if (!strcmp(name, "portable")) return chosen.name = "portable", chosen.scan = scan_portable;
    return false;
}

void init_scan(void)
{
    /* Each round permutes the 15-bit numbers, so the keys are distinct, and they are odd. */
    static const uint32_t MULTIPLIERS[] = {0x2E4B, 0x4D35, 0x1B87};
    for (uint32_t i = 0; i < BLOCK_BYTES / 2; i++) {
        uint32_t x = i;
        for (int round = 0; round < 3; round++) {
            x = (x * MULTIPLIERS[round] + 0x1357) & 0x7FFF;
            x ^= x >> 7;
        }
        fingerprint_keys[i] = (int16_t)(2 * x + 1);
    }
    if (!choose_instruction_set("avx512") && !choose_instruction_set("avx2"))
        choose_instruction_set("portable");
}

/* Joins `part`, which starts at block `first_block` of its tensor, into `out`. */
static void scan_part(Values part, int64_t first_block, Moments *out)
{
#ifdef __x86_64__
    /* Subnormal inputs count even after torch.set_flush_denormal(True). Subnormal squares are
     * flushed, since they matter to no sum that we keep and stall Intel processors. */
    unsigned users_mode = _mm_getcsr();
    _mm_setcsr(_MM_MASK_MASK | _MM_FLUSH_ZERO_ON);
#endif
    chosen.scan(part, first_block, out);
#ifdef __x86_64__
    _mm_setcsr(users_mode);
#endif
}

/* `copy` is that of the same values. Each tile of differences goes to its start, and is scanned
 * there while it is in the first cache. */
static void scan_difference(Values part, char *copy, int64_t first_block, Moments *out)
{
    enum { TILE_BLOCKS = 4, TILE = TILE_BLOCKS * BLOCK_BYTES / 4 };
    for (int64_t first = 0; first < part.count; first += TILE, first_block += TILE_BLOCKS) {
        Values now = slice(part, first, TILE);
        for (int64_t i = 0; i < now.count; i++) {
            float change = LOAD(float, now.data + 4 * i) - LOAD(float, copy + 4 * (first + i));
            memcpy(copy + 4 * i, &change, 4);
        }
        scan_part((Values){copy, now.count, F32}, first_block, out);
    }
}

typedef enum { SCAN_VALUES, COPY_VALUES, SCAN_DIFFERENCE } Work;

typedef struct {
    Work work;
    Values values;
    char *copy;
    int64_t blocks, shares;
    Moments results[MAX_THREADS];
} Job;

static void do_shares(int64_t begin, int64_t end, void *context)
{
    Job *job = context;
    int64_t item = ITEM_SIZE[job->values.dtype], per_block = BLOCK_BYTES / item;
    for (int64_t share = begin; share < end; share++) {
        int64_t first = job->blocks * share / job->shares;
        int64_t last = job->blocks * (share + 1) / job->shares;
        Values part = slice(job->values, first * per_block, (last - first) * per_block);
        Moments moments = NO_MOMENTS;
        if (job->work == SCAN_VALUES)
            scan_part(part, first, &moments);
        else if (job->work == COPY_VALUES)
            memcpy(job->copy + first * BLOCK_BYTES, part.data, (size_t)(part.count * item));
        else
            scan_difference(part, job->copy + first * BLOCK_BYTES, first, &moments);
        job->results[share] = moments;
    }
}

static int64_t blocks_of(Values values)
{
    return (values.count * ITEM_SIZE[values.dtype] + BLOCK_BYTES - 1) / BLOCK_BYTES;
}

static int64_t shares_of(int64_t blocks)
{
    int64_t shares = blocks / BLOCKS_PER_THREAD;
    if (shares > MAX_THREADS) shares = MAX_THREADS;
    return shares > 1 ? usable_threads(shares) : 1;
}

static Moments run_job(Work work, Values values, char *copy)
{
    int64_t size = values.count * ITEM_SIZE[values.dtype];
    Job job;
    job.work = work;
    job.values = values;
    job.copy = copy;
    job.blocks = blocks_of(values);
    job.shares = shares_of(job.blocks);
    if (size) run_in_parallel(job.shares, do_shares, &job);

    Moments moments = NO_MOMENTS;
    for (int64_t share = 0; size && share < job.shares; share++)
        join_parts(&moments, &job.results[share]);
    moments.calls = 1;
    moments.fingerprint += mix((uint64_t)size);
    return moments;
}

Moments measure(Values values) { return run_job(SCAN_VALUES, values, NULL); }

void copy_values(Values values, char *copy) { run_job(COPY_VALUES, values, copy); }

Moments measure_difference(Values values, char *copy)
{
    return run_job(SCAN_DIFFERENCE, values, copy);
}

enum { BIN_TILE = 1024, UNCOUNTED = HISTOGRAM_BINS };

/* A bin is a float's sign, its exponent and two bits of its mantissa. */
static inline uint16_t bin_of(uint32_t bits)
{
    int32_t size = (int32_t)(bits & 0x7FFFFFFF);
    return ((size > 0) & (size < 0x7F800000)) ? (uint16_t)(bits >> 21) : UNCOUNTED;
}

static void find_bins(Values tile, double scale, uint16_t *bins)
{
    if (tile.dtype == F32 && scale == 1) {
        for (int64_t i = 0; i < tile.count; i++) bins[i] = bin_of(LOAD(uint32_t, tile.data + 4 * i));
        return;
    }
    double wide[BIN_TILE];
    widen(tile, wide);
    for (int64_t i = 0; i < tile.count; i++)
        bins[i] = bin_of(bits_of_float((float)(wide[i] * (1 / scale))));
}

typedef struct {
    Values values;
    double scale;
    int64_t per_share;
    int64_t *counts;
} BinJob;

static void count_shares(int64_t begin, int64_t end, void *context)
{
    /* Neighbours often share a bin; with a table each, they do not wait for one another. */
    enum { TABLES = 4, BATCH = 1 << 30 };
    BinJob *job = context;
    Values values = slice(job->values, begin * job->per_share, (end - begin) * job->per_share);
    for (int64_t start = 0; start < values.count; start += BATCH) {
        Values batch = slice(values, start, BATCH);
        uint32_t tables[TABLES][HISTOGRAM_BINS + 1] = {{0}};
        for (int64_t first = 0; first < batch.count; first += BIN_TILE) {
            Values tile = slice(batch, first, BIN_TILE);
            uint16_t bins[BIN_TILE + TABLES];
            find_bins(tile, job->scale, bins);
            for (int i = 0; i < TABLES; i++) bins[tile.count + i] = UNCOUNTED;
            for (int64_t i = 0; i < tile.count; i += TABLES)
                for (int table = 0; table < TABLES; table++) tables[table][bins[i + table]]++;
        }
        for (int bin = 0; bin < HISTOGRAM_BINS; bin++) {
            int64_t count = 0;
            for (int table = 0; table < TABLES; table++) count += tables[table][bin];
            if (count) __atomic_fetch_add(job->counts + bin, count, __ATOMIC_RELAXED);
        }
    }
}

void count_bins(Values values, double scale, int64_t *counts)
{
    int64_t shares = shares_of(blocks_of(values));
    BinJob job = {values, scale, (values.count + shares - 1) / shares, counts};
    if (values.count) run_in_parallel(shares, count_shares, &job);
}
