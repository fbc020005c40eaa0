// Functions of one or two broadcast tensors, computed in type T and stored as A, B and OUT. The
// choice is an argument, the same for every work-item, so that one program serves all.

#if FLOATING
#define GET VALUE
#define SET SET_VALUE

// OpenCL's pow may be off by 16 ulp. Multiplying is no worse for small whole exponents or for
// powers of two, and is exact where the result can be.
INLINE float power(float a, float b) {
    if (b == 0.5f && a > 0.0f) return root(a);
    if (b != rint(b) || fabs(b) > (as_uint(a) << 9 ? 16.0f : 127.0f)) return pow(a, b);
    float result = 1.0f, square = a;
    for (int bits = fabs(b); bits; bits >>= 1, square *= square)
        if (bits & 1) result *= square;
    return b >= 0.0f ? result : isnormal(result) ? quotient(1.0f, result) : pow(a, b);
}
#else
#define GET(tensor, index) (*AT(tensor, index))
#define SET(tensor, index, value) *AT(tensor, index) = value
#endif

#define LOCATE()                                                                                  \
    if (get_global_id(0) >= walk.size) return;                                                    \
    const int4 at = locate(walk, get_global_id(0))

INLINE T arithmetic(int op, T a, T b) {
    switch (op) {
    case OP_ADD: return a + b;
    case OP_SUB: return a - b;
    case OP_MUL: return a * b;
    case OP_MAX: return a > b || a != a ? a : b;
    case OP_MIN: return a < b || a != a ? a : b;
    case OP_NEG: return -a;
    case OP_ABS: return a < 0 ? -a : a;
#if FLOATING
    case OP_DIV: return quotient(a, b);
    case OP_POW: return power(a, b);
    case OP_PRELU: return a < 0.0f ? a * b : a;
    case OP_CEIL: return ceil(a);
    case OP_COS: return cos(a);
    case OP_ERF: return erf(a);
    case OP_EXP: return exp(a);
    case OP_FLOOR: return floor(a);
    case OP_LOG: return log(a);
    case OP_RECIPROCAL: return quotient(1.0f, a);
    case OP_ROUND: return rint(a);
    case OP_SIN: return sin(a);
    case OP_SQRT: return root(a);
#endif
    default: return a;
    }
}

KERNEL map(OUTPUT(OUT, out), INPUT(A, a), INPUT(B, b), const Walk walk, const int op) {
    LOCATE();
    SET(out, at.s0, arithmetic(op, GET(a, at.s1), GET(b, at.s2)));
}

// `truths` has a bit each for a < b, a == b and a > b.
KERNEL compare(OUTPUT(uchar, out), INPUT(A, a), INPUT(B, b), const Walk walk,
               const int truths) {
    LOCATE();
    const T left = GET(a, at.s1), right = GET(b, at.s2);
    const int found = (left < right) | (left == right) << 1 | (left > right) << 2;
    out[out_at + at.s0] = (truths & found) != 0;
}

#define CAST(name, type, value)                                                                   \
    KERNEL name(OUTPUT(type, out), INPUT(A, a), const Walk walk) {                                \
        LOCATE();                                                                                 \
        const T x = GET(a, at.s1);                                                                \
        out[out_at + at.s0] = value;                                                              \
    }
CAST(to_float16, ushort, narrowed(x))
CAST(to_float32, float, x)
CAST(to_int32, int, x)
CAST(to_int64, long, x)
CAST(to_bool, uchar, x != 0)
