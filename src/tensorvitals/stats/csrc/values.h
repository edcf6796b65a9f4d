/* A dense run of values in memory, and how to widen each dtype. */
#pragma once

#include <stdint.h>
#include <string.h>

/* native.py lists torch's dtypes in this order. */
typedef enum { F32, BF16, F16, F64, I64, I32, I16, I8, U8, BOOL, DTYPE_COUNT } Dtype;

static const int64_t ITEM_SIZE[DTYPE_COUNT] = {4, 2, 2, 8, 8, 4, 2, 1, 1, 1};

typedef struct {
    const char *data;
    int64_t count;
    Dtype dtype;
} Values;

/* A tensor made from a byte buffer need not be aligned, so every load is a memcpy. */
#define LOAD(type, address) \
    ({ type loaded_; memcpy(&loaded_, (address), sizeof loaded_); loaded_; })

static inline float float_from_bits(uint32_t bits) { return LOAD(float, &bits); }
static inline uint32_t bits_of_float(float value) { return LOAD(uint32_t, &value); }

static inline float widen_bf16(uint16_t bits) { return float_from_bits((uint32_t)bits << 16); }

/* Free of branches, so that it vectorises, and of subnormal floats, which may be flushed. */
static inline float widen_f16(uint16_t bits)
{
    uint32_t magnitude = bits & 0x7FFF, sign = (uint32_t)(bits & 0x8000) << 16;
    uint32_t is_subnormal = -(uint32_t)(magnitude < 0x0400);
    uint32_t is_special = -(uint32_t)(magnitude >= 0x7C00);
    uint32_t normal = ((magnitude << 13) + (112u << 23)) | (is_special & 0x7F800000);
    uint32_t subnormal = bits_of_float((float)(int32_t)magnitude * 0x1p-24f);
    return float_from_bits(sign | (is_subnormal & subnormal) | (~is_subnormal & normal));
}

#define WIDEN_AS(type, convert)                                     \
    for (int64_t i = 0; i < values.count; i++)                      \
        out[i] = convert(LOAD(type, values.data + i * sizeof(type))); \
    break

static inline __attribute__((always_inline)) void widen(Values values, double *restrict out)
{
    switch (values.dtype) {
    case F32: WIDEN_AS(float, );
    case BF16: WIDEN_AS(uint16_t, widen_bf16);
    case F16: WIDEN_AS(uint16_t, widen_f16);
    case F64: WIDEN_AS(double, );
    case I64: WIDEN_AS(int64_t, (double));
    case I32: WIDEN_AS(int32_t, );
    case I16: WIDEN_AS(int16_t, );
    case I8: WIDEN_AS(int8_t, );
    default: WIDEN_AS(uint8_t, );
    }
}

/* At most `count` of the values, from index `first`. */
static inline Values slice(Values values, int64_t first, int64_t count)
{
    int64_t left = values.count - first;
    const char *data = values.data + first * ITEM_SIZE[values.dtype];
    return (Values){data, count < left ? count : left, values.dtype};
}
