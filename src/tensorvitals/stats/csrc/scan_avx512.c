#ifdef __x86_64__
#include <immintrin.h>

#define SCAN scan_avx512
#define TARGET __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl,avx512vnni,popcnt")))
#define WIDTH 64
#include "vectors.h"

typedef __m512i Raw;

INLINE Floats lesser(Floats a, Floats b) { return _mm512_min_ps(a, b); }
INLINE Floats greater(Floats a, Floats b) { return _mm512_max_ps(a, b); }
INLINE Shorts lesser_shorts(Shorts a, Shorts b) { return (Shorts)_mm512_min_epi16((Raw)a, (Raw)b); }
INLINE Shorts greater_shorts(Shorts a, Shorts b) { return (Shorts)_mm512_max_epi16((Raw)a, (Raw)b); }
INLINE Shorts greater_unsigned(Shorts a, Shorts b) { return (Shorts)_mm512_max_epu16((Raw)a, (Raw)b); }
INLINE Floats load_f16(const char *at) { return _mm512_cvtph_ps(LOAD(__m256i, at)); }

INLINE Words dot_words(Words digest, const char *at, const int16_t *keys)
{
    return (Words)_mm512_dpwssd_epi32((Raw)digest, LOAD(Raw, at), LOAD(Raw, keys));
}

/* Counted in scalar registers, because the vector units are what limits the scan. */
typedef int64_t ZeroCount;

INLINE ZeroCount count_zero_shorts(ZeroCount zeros, Shorts bits)
{
    return zeros + _mm_popcnt_u32(_mm512_testn_epi16_mask((Raw)bits, _mm512_set1_epi16(0x7FFF)));
}

INLINE ZeroCount count_zero_floats(ZeroCount zeros, Floats a, Floats b)
{
    /* Packing saturates, so only a zero packs to zero. */
    return count_zero_shorts(zeros, (Shorts)_mm512_packs_epi32((Raw)magnitude(a), (Raw)magnitude(b)));
}

INLINE int64_t total_zeros(ZeroCount zeros) { return zeros; }

#include "scan_body.h"
#endif
