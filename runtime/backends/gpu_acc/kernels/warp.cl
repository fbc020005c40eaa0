// The instructions of NVIDIA's GPUs from Ampere on, as inline PTX. A warp is 32 work-items.

#ifdef AMPERE
#define LOCAL_ADDRESS(pointer) ((uint)(size_t)(pointer))

// Starts to copy 16 bytes, or zeros, to local memory: in the background, and through no register.
// The address of what is not present is never used. By way of the L1 cache (.ca), other taps and
// groups find the bytes. Large tiles, and attention's, leave it no room.
#if defined(WARPGROUP) || defined(QUERIES)
#define COPY_ASYNC "cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;"
#else
#define COPY_ASYNC "cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;"
#endif
#define fetch_quad(to, from, present)                                                             \
    PTX(COPY_ASYNC                                                                                \
        :                                                                                         \
        : "r"(LOCAL_ADDRESS(to)), "l"((ulong)(from)), "r"((present) ? 16 : 0)                     \
        : "memory")
#define END_COPIES() PTX("cp.async.commit_group;" : : : "memory")
#define AWAIT_COPIES(pending) PTX("cp.async.wait_group %0;" : : "n"(pending) : "memory")

// Starts to bring into the cache what will be read later, so that the two waits overlap.
#define PREFETCH(pointer) PTX("prefetch.global.L1 [%0];" : : "l"((ulong)(pointer)))

INLINE float from_lane_xor(float value, int gap) {
    float other;
    PTX("shfl.sync.bfly.b32 %0, %1, %2, 31, -1;" : "=f"(other) : "f"(value), "r"(gap));
    return other;
}

// Loads four blocks of 8 rows of 16 bytes. Lane 8i + r points at row r of block i, and lane 4g + t
// receives word t of each block's row g. Transposed, it receives half g of rows 2t and 2t + 1.
#define LOAD_BLOCKS(name, variant)                                                                \
    INLINE uint4 name(__local const float4 *row) {                                                \
        uint x, y, z, w;                                                                          \
        PTX("ldmatrix.sync.aligned.m8n8.x4" variant ".shared.b16 {%0, %1, %2, %3}, [%4];"         \
            : "=r"(x), "=r"(y), "=r"(z), "=r"(w)                                                  \
            : "r"(LOCAL_ADDRESS(row))                                                             \
            : "memory");                                                                          \
        return (uint4)(x, y, z, w);                                                               \
    }
LOAD_BLOCKS(load_blocks, "")
LOAD_BLOCKS(load_transposed_blocks, ".trans")

// Adds a 16 x 8 product, 8 words deep, to `sums`: of float16 if HALVES, else of tf32. Lane 4g + t
// gives words t and t + 4 of a's rows g and g + 8 and of b's column g, and holds columns 2t and
// 2t + 1 of those two rows.
#if HALVES
#define MMA_SHAPE "m16n8k16.row.col.f32.f16.f16.f32"
#else
#define MMA_SHAPE "m16n8k8.row.col.f32.tf32.tf32.f32"
#endif
INLINE float4 multiply_add(uint4 a, uint2 b, float4 sums) {
    float x = sums.x, y = sums.y, z = sums.z, w = sums.w;
    PTX("mma.sync.aligned." MMA_SHAPE " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : "+f"(x), "+f"(y), "+f"(z), "+f"(w)
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
    return (float4)(x, y, z, w);
}

// The tensor cores cut a float down to ten bits, which would shrink every layer's result a little.
// This factor adds half of the last place, on average, in one instruction that keeps a NaN.
#define ROUNDING_FACTOR 1.000352f
#if HALVES
#define rounded(words) (words)
#else
#define rounded(words) as_uint4(as_float4(words) * ROUNDING_FACTOR)
#endif
#else
#define PREFETCH(pointer)
#endif
