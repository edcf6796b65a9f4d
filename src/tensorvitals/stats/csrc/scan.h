/* One pass over dense values: statistics and fingerprint. docs/how-it-works.md has the method. */
#pragma once

#include <stdbool.h>

#include "moments.h"
#include "values.h"

/* The fingerprint sums one term for each block, so threads may take blocks in any order. */
#define BLOCK_BYTES 8192
extern int16_t fingerprint_keys[BLOCK_BYTES / 2];

/* Joins `values`, which start at block `first_block` of their tensor, into `out`. */
typedef void Scan(Values values, int64_t first_block, Moments *out);
Scan scan_avx512, scan_avx2, scan_portable;

/* Sets up the keys, and chooses the widest instruction set that this processor has. */
void init_scan(void);
const char *instruction_set(void);
bool choose_instruction_set(const char *name);

Moments measure(Values values);

/* For float32: takes a copy, and later measures `values` minus that copy, which it overwrites. */
void copy_values(Values values, char *copy);
Moments measure_difference(Values values, char *copy);

/* Adds to HISTOGRAM_BINS counts. Zeros, NaNs and Infs are left out. */
#define HISTOGRAM_BINS 2048
void count_bins(Values values, double scale, int64_t *counts);
