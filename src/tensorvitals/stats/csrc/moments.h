/* Statistics in a form that can be merged. moments.py has the same layout and arithmetic. */
#pragma once

#include <math.h>
#include <stdint.h>

enum { HAS_NAN = 1, HAS_POSITIVE_INF = 2, HAS_NEGATIVE_INF = 4 };

typedef struct {
    int64_t calls; /* 0: there was no tensor */
    int64_t count, zeros, nans, infs;
    int64_t flags;
    double min, max, mean, m2, abs_sum; /* over the finite values; m2 sums squared deviations */
    uint64_t fingerprint;
} Moments;

#define NO_MOMENTS ((Moments){.min = INFINITY, .max = -INFINITY})

/* SplitMix64's finaliser. It is a bijection, so a changed input is a changed output. */
static inline uint64_t mix(uint64_t x)
{
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9u;
    x = (x ^ (x >> 27)) * 0x94D049BB133111EBu;
    return x ^ (x >> 31);
}

static inline int64_t finite_count(const Moments *m) { return m->count - m->nans - m->infs; }

/* Joins two parts of one tensor, in any order. */
static inline void join_parts(Moments *into, const Moments *part)
{
    double had = (double)finite_count(into), added = (double)finite_count(part);
    if (added > 0) {
        double gap = part->mean - into->mean, share = added / (had + added);
        into->m2 += part->m2 + gap * had * gap * share;
        into->mean += gap * share;
        into->abs_sum += part->abs_sum;
        if (part->min < into->min) into->min = part->min;
        if (part->max > into->max) into->max = part->max;
    }
    into->count += part->count;
    into->zeros += part->zeros;
    into->nans += part->nans;
    into->infs += part->infs;
    into->flags |= part->flags;
    into->fingerprint += part->fingerprint;
}

/* Joins a later tensor of the same series. The fingerprint depends on the order of the calls. */
static inline void join_calls(Moments *into, const Moments *call)
{
    into->fingerprint = mix(into->fingerprint);
    into->calls += call->calls;
    join_parts(into, call);
}

static inline void divide_moments(Moments *m, double scale)
{
    m->min /= scale;
    m->max /= scale;
    m->mean /= scale;
    m->m2 = m->m2 / scale / scale;
    m->abs_sum /= scale;
}
