/* Vector types of WIDTH bytes, for the instruction set that TARGET names. */
#include "scan.h"

typedef float Floats __attribute__((vector_size(WIDTH)));
typedef double Doubles __attribute__((vector_size(WIDTH)));
typedef uint32_t Words __attribute__((vector_size(WIDTH)));
typedef int16_t Shorts __attribute__((vector_size(WIDTH)));
typedef int64_t Longs __attribute__((vector_size(WIDTH)));

#define INLINE static inline __attribute__((always_inline)) TARGET
#define EACH_LANE(vector) for (size_t lane = 0; lane < WIDTH / sizeof(vector)[0]; lane++)

INLINE Floats magnitude(Floats x) { return (Floats)((Words)x & 0x7FFFFFFF); }

INLINE int64_t sum_of_shorts(Shorts x)
{
    int64_t total = 0;
    EACH_LANE(x) total += x[lane];
    return total;
}
