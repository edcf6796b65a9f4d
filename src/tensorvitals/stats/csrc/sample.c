#include "sample.h"

/* One run from each of SAMPLE_RUNS equal stretches, placed at random in it so that the sample
 * does not fall on the same few columns of a matrix. */
static inline void copy_runs(Values weight, int64_t run_bytes, char *out)
{
    uint64_t lines = (uint64_t)weight.count / RUN_VALUES;
    const char *starts[SAMPLE_RUNS];
    /* Each run misses the cache. Asked for together, they arrive in half the time. */
    for (uint64_t run = 0; run < SAMPLE_RUNS; run++) {
        uint64_t first = lines * run / SAMPLE_RUNS, last = lines * (run + 1) / SAMPLE_RUNS;
        uint64_t line = first + ((mix(run + 1) >> 48) * (last - first) >> 16);
        starts[run] = weight.data + line * run_bytes;
        __builtin_prefetch(starts[run], 0, 2);
        __builtin_prefetch(out + run * run_bytes, 1);
    }
    for (uint64_t run = 0; run < SAMPLE_RUNS; run++)
        memcpy(out + run * run_bytes, starts[run], (size_t)run_bytes);
}

void take_sample(Values weight, char *out)
{
    int64_t item = ITEM_SIZE[weight.dtype];
    if (weight.count <= SAMPLE_VALUES) memcpy(out, weight.data, (size_t)(weight.count * item));
    /* With a constant size, memcpy is a few moves and no call. */
    else if (item == 4) copy_runs(weight, 4 * RUN_VALUES, out);
    else if (item == 2) copy_runs(weight, 2 * RUN_VALUES, out);
    else copy_runs(weight, item * RUN_VALUES, out);
}

Moments measure_change(Values weight, const char *before)
{
    /* The caller holds the GIL, and a thread's stack may be small. */
    static char after[SAMPLE_VALUES * sizeof(double)];
    static double wide_before[SAMPLE_VALUES], wide_after[SAMPLE_VALUES];
    static float change[SAMPLE_VALUES];
    int64_t count = sample_count(weight);
    for (int64_t at = 0; at < count * ITEM_SIZE[weight.dtype]; at += 64)
        __builtin_prefetch(before + at, 0, 2);
    take_sample(weight, after);
    if (weight.dtype == F32) {
        for (int64_t i = 0; i < count; i++)
            change[i] = LOAD(float, after + 4 * i) - LOAD(float, before + 4 * i);
    } else {
        widen((Values){before, count, weight.dtype}, wide_before);
        widen((Values){after, count, weight.dtype}, wide_after);
        for (int64_t i = 0; i < count; i++) change[i] = (float)(wide_after[i] - wide_before[i]);
    }
    return measure((Values){(const char *)change, count, F32});
}
