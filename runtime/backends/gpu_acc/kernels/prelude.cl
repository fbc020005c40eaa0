// What every program starts with: how tensors are passed, division, and the activation functions.

// A tensor is a buffer and an offset in elements. An absent one is a null buffer at -1.
#define INPUT(type, name) __global const type *restrict name, const long name##_at
#define OUTPUT(type, name) __global type *restrict name, const long name##_at

// Each buffer adds 5% to a launch on NVIDIA's driver, even one that is passed twice. So the host
// leaves out a buffer that is the same as another, where the kernel and `Launch.beside` both say so.
#define MAY_LIE_BESIDE(tensor, other)                                                             \
    if (!tensor && tensor##_at >= 0) tensor = (__global const void *)other

// A kernel whose work-items cooperate names its work-group size. Others run at any size.
#define GROUP_KERNEL(size) __kernel __attribute__((reqd_work_group_size(size, 1, 1))) void
#define KERNEL __kernel void
#define INLINE static inline __attribute__((always_inline))
#define PTX __asm__ volatile
#define ROLLED _Pragma("unroll 1")
#define UNROLLED(i, count) _Pragma("unroll") for (int i = 0; i < (count); i++)

// float16 is stored as ushort and computed as float, which needs no extension. Converting in
// private memory keeps each access to global memory one wide instruction.
INLINE float widened(ushort bits) { return vload_half(0, (const half *)&bits); }
INLINE float4 widened_quad(ushort4 bits) { return vload_half4(0, (const half *)&bits); }

INLINE ushort narrowed(float x) {
    ushort bits;
    vstore_half(x, 0, (half *)&bits);
    return bits;
}

INLINE uint narrowed_pair(float low, float high) {
#ifdef AMPERE
    uint bits;
    __asm__("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(bits) : "f"(high), "f"(low));
    return bits;
#else
    return narrowed(low) | (uint)narrowed(high) << 16;
#endif
}

INLINE uint2 narrowed_quad(float4 x) {
    return (uint2)(narrowed_pair(x.x, x.y), narrowed_pair(x.z, x.w));
}

// Read and write a tensor of either type as floats. The host makes a quad's index a multiple of 4.
#define IS_HALF(pointer) (sizeof(*(pointer)) == 2)
#define AT(tensor, index) (tensor + tensor##_at + (index))
#define VALUE(tensor, index)                                                                      \
    (IS_HALF(tensor) ? widened(*AT(tensor, index)) : (float)*AT(tensor, index))
#define SET_VALUE(tensor, index, value)                                                           \
    (IS_HALF(tensor) ? (void)(*AT(tensor, index) = narrowed(value))                               \
                     : (void)(*AT(tensor, index) = (value)))
#define QUAD_AT(pointer)                                                                          \
    (IS_HALF(pointer) ? widened_quad(*(__global const ushort4 *)(pointer))                        \
                      : *(__global const float4 *)(pointer))
#define QUAD(tensor, index) QUAD_AT(AT(tensor, index))
#define SET_QUAD(tensor, index, value)                                                            \
    (IS_HALF(tensor) ? (void)(*(__global uint2 *)AT(tensor, index) = narrowed_quad(value))        \
                     : (void)(*(__global float4 *)AT(tensor, index) = (value)))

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
#ifdef AMPERE
INLINE float clip_one(float x, float low, float high) {
    __asm__("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(low));
    __asm__("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(high));
    return x;
}

INLINE float4 clip(float4 v, float low, float high) {
    return (float4)(clip_one(v.x, low, high), clip_one(v.y, low, high), clip_one(v.z, low, high),
                    clip_one(v.w, low, high));
}
#else
INLINE float4 clip(float4 x, float low, float high) {
    x = x < low ? (float4)(low) : x;
    return x > high ? (float4)(high) : x;
}
#endif

#ifdef AMPERE
// One instruction each, right to 2 ulp. The native functions spend three more on denormals.
#define SPECIAL_FUNCTION(name, instruction)                                                       \
    INLINE float name(float x) {                                                                  \
        __asm__(instruction ".approx.ftz.f32 %0, %0;" : "+f"(x));                                 \
        return x;                                                                                 \
    }
SPECIAL_FUNCTION(quick_exp2, "ex2")
SPECIAL_FUNCTION(quick_reciprocal, "rcp")
#endif

// CURVED is 0 for a program that only clips, 2 for one that only takes GELU, and else 1.
#if CURVED == 2 && defined(AMPERE)
// GELU from Abramowitz and Stegun's formula 7.1.26 for erfc, whose error is below 1.5e-7. It is
// short enough to inline. Only NVIDIA's native functions are known to be accurate enough for it.
INLINE float gelu(float x) {
    const float t = quick_reciprocal(1.0f + 0.2316418883f * fabs(x));
    const float high = 0.7107068705f + t * (-0.7265760135f + t * 0.5307027145f);
    const float series = t * (0.127414796f + t * (-0.142248368f + t * high));
    const float tail = series * quick_exp2(-0.7213475204f * x * x);
    return x * (x < 0.0f ? tail : 1.0f - tail);
}
INLINE float4 gelu_quad(float4 v) { return (float4)(gelu(v.x), gelu(v.y), gelu(v.z), gelu(v.w)); }
#define ACTIVATE(x, f) gelu_quad(x)
#elif CURVED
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
