/* Plain 128-bit vectors, which the compiler maps to NEON on Arm and to SSE2 on old x86. */
#define SCAN scan_portable
#define TARGET
#define WIDTH 16
#include "vectors.h"

typedef int32_t Ints __attribute__((vector_size(WIDTH)));
typedef uint16_t Unsigned __attribute__((vector_size(WIDTH)));

#define CHOOSE(type, mask, a, b) (type)(((Words)(mask) & (Words)(a)) | (~(Words)(mask) & (Words)(b)))

INLINE Floats lesser(Floats a, Floats b) { return CHOOSE(Floats, a < b, a, b); }
INLINE Floats greater(Floats a, Floats b) { return CHOOSE(Floats, a > b, a, b); }
INLINE Shorts lesser_shorts(Shorts a, Shorts b) { return CHOOSE(Shorts, a < b, a, b); }
INLINE Shorts greater_shorts(Shorts a, Shorts b) { return CHOOSE(Shorts, a > b, a, b); }

INLINE Shorts greater_unsigned(Shorts a, Shorts b)
{
    return CHOOSE(Shorts, (Unsigned)a > (Unsigned)b, a, b);
}

INLINE Floats load_f16(const char *at)
{
    Floats wide;
    EACH_LANE(wide) wide[lane] = widen_f16(LOAD(uint16_t, at + 2 * lane));
    return wide;
}

INLINE Words low_halves(Words x) { return (Words)((Ints)(x << 16) >> 16); }
INLINE Words high_halves(Words x) { return (Words)((Ints)x >> 16); }

INLINE Words dot_words(Words digest, const char *at, const int16_t *keys)
{
    Words x = LOAD(Words, at), k = LOAD(Words, keys);
    return digest + low_halves(x) * low_halves(k) + high_halves(x) * high_halves(k);
}

/* A span is short enough for 16-bit counters. */
typedef Shorts ZeroCount;

INLINE ZeroCount count_zero_shorts(ZeroCount zeros, Shorts bits)
{
    return zeros - ((bits & 0x7FFF) == 0);
}

INLINE ZeroCount count_zero_floats(ZeroCount zeros, Floats a, Floats b)
{
    return zeros + (Shorts)((a == 0) & 1) + (Shorts)((b == 0) & 1);
}

INLINE int64_t total_zeros(ZeroCount zeros) { return sum_of_shorts(zeros); }

#include "scan_body.h"
