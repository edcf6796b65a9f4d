/* The rows of the open step. `StepAccumulator` in accumulator.py does the same, and documents it. */
#pragma once

#include <Python.h>

#include "scan.h"

/* ROW in records.py. */
typedef struct {
    int64_t step;
    int32_t series, calls;
    int64_t count, zeros, nans, infs;
    double min, max, mean, std, rms, abs_mean;
    uint64_t fingerprint;
} Row;

extern PyType_Spec ledger_spec;
