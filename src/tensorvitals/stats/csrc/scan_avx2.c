#ifdef __x86_64__
#include <immintrin.h>

#define SCAN scan_avx2
#define TARGET __attribute__((target("avx2,fma,f16c")))
#define WIDTH 32
#include "vectors.h"

typedef __m256i Raw;

INLINE Floats lesser(Floats a, Floats b) { return _mm256_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm256_max_ps(a, b); }
INLINE Shorts lesser_shorts(Shorts a, Shorts b) { return (Shorts)_mm256_min_epi16((Raw)a, (Raw)b); }
INLINE Shorts greater_shorts(Shorts a, Shorts b) { return (Shorts)_mm256_max_epi16((Raw)a, (Raw)b); }
INLINE Shorts greater_unsigned(Shorts a, Shorts b) { return (Shorts)_mm256_max_epu16((Raw)a, (Raw)b); }
INLINE Floats load_f16(const char *at) { return _mm256_cvtph_ps(LOAD(__m128i, at)); }

INLINE Words dot_words(Words digest, const char *at, const int16_t *keys)
{
    return digest + (Words)_mm256_madd_epi16(LOAD(Raw, at), LOAD(Raw, keys));
}

/* A span is short enough for 16-bit counters. */
typedef Shorts ZeroCount;

INLINE ZeroCount count_zero_shorts(ZeroCount zeros, Shorts bits)
{
    return zeros - ((bits & 0x7FFF) == 0);
}

INLINE ZeroCount count_zero_floats(ZeroCount zeros, Floats a, Floats b)
{
    /* Packing saturates, so only a zero packs to zero. */
    return zeros - ((Shorts)_mm256_packs_epi32((Raw)magnitude(a), (Raw)magnitude(b)) == 0);
}

INLINE int64_t total_zeros(ZeroCount zeros) { return sum_of_shorts(zeros); }

#include "scan_body.h"
#endif
