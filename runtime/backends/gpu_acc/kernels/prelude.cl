// What every program starts with: how tensors are passed, division, and the activation functions.

// A tensor is a buffer and an offset in elements. An absent one is a null buffer.
#define INPUT(type, name) __global const type *restrict name, const long name##_at
#define OUTPUT(type, name) __global type *restrict name, const long name##_at

// Four floats at an index that the host has made a multiple of four.
#define QUAD(tensor, index) (*(__global const float4 *)(tensor + tensor##_at + (index)))
#define SET_QUAD(tensor, index, value) *(__global float4 *)(tensor + tensor##_at + (index)) = value

#define KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define INLINE static inline __attribute__((always_inline))
#define PTX __asm__ volatile
#define ROLLED _Pragma("unroll 1")
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// OpenCL lets a quotient be off by 2.5 ulp and a root by 3, so that floor(6 / 3) may be 1. Where
// the device cannot round them correctly, a Newton step on the exact residual makes them exact.
#if ROUNDS_CORRECTLY
INLINE float quotient(float a, float b) { return a / b; }
INLINE float root(float x) { return sqrt(x); }
#else
INLINE float corrected(float rough, float step) {
    return step != 0.0f && isfinite(rough + step) ? rough + step : rough;
}

INLINE float quotient(float a, float b) {
    const float rough = a / b;
    return corrected(rough, fma(-rough, b, a) / b);
}

INLINE float root(float x) {
    const float rough = sqrt(x);
    return corrected(rough, fma(-rough, rough, x) / (2.0f * rough));
}
#endif

typedef struct {
    int kind;
    float alpha, beta;
} Activation;

// Unlike clamp(), this keeps a NaN.
INLINE float4 clip(float4 x, float low, float high) {
    x = x < low ? (float4)(low) : x;
    return x > high ? (float4)(high) : x;
}

#if CURVED
// Inlined into an unrolled epilogue, these would multiply the time to compile.
static __attribute__((noinline)) float4 curve(float4 x, int kind, float alpha, float beta) {
    switch (kind) {
    case ACTIVATION_LEAKY_RELU: return x < 0.0f ? alpha * x : x;
    case ACTIVATION_SIGMOID: return 1.0f / (1.0f + exp(-x));
    case ACTIVATION_TANH: return tanh(x);
    case ACTIVATION_HARD_SIGMOID: return clip(alpha * x + beta, 0.0f, 1.0f);
    case ACTIVATION_HARD_SWISH: return x * clip(alpha * x + beta, 0.0f, 1.0f);
    case ACTIVATION_SILU: return x / (1.0f + exp(-alpha * x));
    case ACTIVATION_GELU: return 0.5f * x * (1.0f + erf(x * M_SQRT1_2_F));
    case ACTIVATION_GELU_TANH:
        return 0.5f * x * (1.0f + tanh(0.7978845608f * (x + 0.044715f * x * x * x)));
    default: return clip(x, alpha, beta);
    }
}
#define ACTIVATE(x, f) curve(x, (f).kind, (f).alpha, (f).beta)
#else
#define ACTIVATE(x, f) clip(x, (f).alpha, (f).beta)
#endif
