/* Vectors of LANES floats, and the functions of them that generated code calls. A truth value is 0 or 1. */
#include <stdint.h>
#include <string.h>

typedef float V __attribute__((vector_size(4 * LANES)));
typedef int32_t I __attribute__((vector_size(4 * LANES)));
#define INLINE static inline __attribute__((always_inline))
#define EACH(l) for (int l = 0; l < LANES; l++)
#define INF __builtin_inff()
/* A float holds every whole number up to this. */
#define EXACT 16777216

#ifdef __clang__
#define SHUFFLE(a, b, order) __builtin_shufflevector(a, b, order)
#else
#define SHUFFLE(a, b, order) __builtin_shuffle(a, b, (I){order})
#endif

INLINE V splat(float x) { return x - (V){0}; }
INLINE V truth(I mask) { return (V)(mask & (I)splat(1)); }
INLINE V pick(I mask, V a, V b) { return (V)((mask & (I)a) | (~mask & (I)b)); }
INLINE V magnitude(V x) { return (V)((I)x & INT32_MAX); }

/* `at_least` and `at_most` pass on a NaN in x. Without `in_register`, gcc reads a value again for each product. */
#if defined(__x86_64__) && LANES > 4
INLINE V root(V x) { __asm__("vsqrtps %1, %0" : "=v"(x) : "v"(x)); return x; }
INLINE V at_least(V x, V limit) { __asm__("vmaxps %1, %2, %0" : "=v"(x) : "v"(x), "v"(limit)); return x; }
INLINE V at_most(V x, V limit) { __asm__("vminps %1, %2, %0" : "=v"(x) : "v"(x), "v"(limit)); return x; }
INLINE V in_register(V x) { __asm__("" : "+v"(x)); return x; }
#else
INLINE V root(V x) { EACH(l) x[l] = __builtin_sqrtf(x[l]); return x; }
INLINE V at_least(V x, V limit) { return pick(x < limit, limit, x); }
INLINE V at_most(V x, V limit) { return pick(x > limit, limit, x); }
INLINE V in_register(V x) { return x; }
#endif

/* As in torch, a NaN on either side wins. A float whose bits are all set is one. */
INLINE V larger(V a, V b) { return (V)((I)at_least(a, b) | (b != b)); }
INLINE V smaller(V a, V b) { return (V)((I)at_most(a, b) | (b != b)); }
INLINE V lerp(V a, V b, V w) { return pick(w < 0.5f, a + w * (b - a), b - (1 - w) * (b - a)); }

#define BY_LANE(name, scalar) \
    static __attribute__((noinline, unused)) V name(V x) { EACH(l) x[l] = scalar(x[l]); return x; }
BY_LANE(logarithm, __builtin_logf)
BY_LANE(logarithm1p, __builtin_log1pf)
BY_LANE(exponential_less_one, __builtin_expm1f)
BY_LANE(sine, __builtin_sinf)
BY_LANE(cosine, __builtin_cosf)
BY_LANE(error_function, __builtin_erff)

/* Splits e^x, for x from -88 to 89, into power (1 + result), where power is one of two, or else 0 or infinite. */
INLINE V exp_parts(V x, V *power) {
    /* The sum rounds to a whole number, and its lowest bits are then the exponent with its bias of 127. */
    V shifted = x * 1.44269504f + 12583039.0f, n = shifted - 12583039.0f;
    V r = x - n * 0.693145752f - n * 1.42860677e-6f, square = r * r;
    *power = (V)((I)shifted << 23);
    /* In pairs, so that fewer products wait for one another. */
    V tail = 1 / 24.0f + r * (1 / 120.0f) + square * (1 / 720.0f + r * (1 / 5040.0f));
    return r + square * (0.5f + r * (1 / 6.0f) + square * tail);
}

INLINE V exponential(V x) {
    V power, rest = exp_parts(at_most(at_least(x, splat(-88)), splat(89)), &power);
    return power * (1 + rest);
}

INLINE V hyperbolic_tangent(V x) {
    V power, rest = exp_parts(-2 * at_most(magnitude(x), splat(10)), &power);
    V less_one = power * rest + (power - 1);
    return (V)((I)magnitude(less_one / (less_one + 2)) | ((I)x & INT32_MIN));
}

/* An index that is out of range is reported, and replaced by one that is safe to use. */
INLINE long place(float index, long length, int *refused) {
    if (index >= 0 && index < length) return (long)index;
    *refused = 1;
    return 0;
}

/* A `memcpy` of unknown length is a call, for the sake of which gcc keeps a loop's sums in memory. */
#if LANES == 16
#define READ_FIRST(x, from, count) x = __builtin_ia32_loadups512_mask(from, x, (1 << count) - 1)
#define WRITE_FIRST(to, x, count) __builtin_ia32_storeups512_mask(to, x, (1 << count) - 1)
#elif LANES == 8
#define READ_FIRST(x, from, count) x = __builtin_ia32_maskloadps256((const V *)from, (I){NUMBERS} < (int32_t)count)
#define WRITE_FIRST(to, x, count) __builtin_ia32_maskstoreps256((V *)to, (I){NUMBERS} < (int32_t)count, x)
#else
#define READ_FIRST(x, from, count) memcpy(&x, from, 4 * count)
#define WRITE_FIRST(to, x, count) memcpy(to, &x, 4 * count)
#endif

INLINE V read_floats(const float *from, long count) {
    V x = {0};
    if (count < LANES) READ_FIRST(x, from, count);
    else memcpy(&x, from, sizeof x);
    return x;
}

INLINE void write_floats(float *to, V x, long count) {
    if (count < LANES) WRITE_FIRST(to, x, count);
    else memcpy(to, &x, sizeof x);
}

INLINE V first(V x, long count) { return count == LANES ? x : pick((I){NUMBERS} < (int32_t)count, x, splat(0)); }

INLINE float total(V x) {
#pragma GCC unroll 4
    for (int round = 1; round < LANES; round *= 2) x = SHUFFLE(x, x, ZIP_LOW) + SHUFFLE(x, x, ZIP_HIGH);
    return x[0];
}

/* These are the same for every function, and are compiled once. Lanes past `members` repeat the last member. */
typedef struct {
    void (*load_floats)(V *to, const float *from, long size, long members);
    void (*store_floats)(float *to, const V *from, long size, long members);
    int (*load_integers)(float *to, const int64_t *from, long size, long members, long lanes);
    void (*store_integers)(int64_t *to, const V *from, long size, long members);
} Transfers;
