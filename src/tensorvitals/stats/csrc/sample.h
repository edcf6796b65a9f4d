/* A fixed sample of a weight, for the size of its update. updates.py picks the same positions. */
#pragma once

#include "scan.h"

#define SAMPLE_RUNS 256
#define RUN_VALUES 16 /* a cache line of float32 */
#define SAMPLE_VALUES (SAMPLE_RUNS * RUN_VALUES)

static inline int64_t sample_count(Values weight)
{
    return weight.count < SAMPLE_VALUES ? weight.count : SAMPLE_VALUES;
}

/* Copies sample_count(weight) values to `out`. */
void take_sample(Values weight, char *out);

/* The statistics of how far the sample has moved since `before` was taken. */
Moments measure_change(Values weight, const char *before);
