// The heart of gemm.cl on Hopper: four warps multiply 64 rows by all of the tile's columns with
// wgmma, which reads local memory itself and runs in the background.

// These instructions need a target that OpenCL's compiler cannot be asked for, so they pass through
// it as comments, which `hopper.py` then uncovers.
#define SM_90A "//sm_90a "
#define SHOW_COPIES_TO_WARPGROUP() PTX(SM_90A "fence.proxy.async.shared::cta;" : : : "memory")
#define START_WARPGROUP() PTX(SM_90A "wgmma.fence.sync.aligned;" : : : "memory")
#define END_WARPGROUP() PTX(SM_90A "wgmma.commit_group.sync.aligned;" : : : "memory")
#define AWAIT_WARPGROUP(pending)                                                                  \
    PTX(SM_90A "wgmma.wait_group.sync.aligned %0;" : : "n"(pending) : "memory")
// Keeps the compiler from moving a use of the register across a wait.
#define PIN(value) PTX("" : "+f"(value) : : "memory")

// Describes rows of 128 swizzled bytes from a quad on, in blocks of 8 that lie 1024 bytes apart.
INLINE ulong described(uint quad) { return upsample(1u << 30 | 1024 / 16, quad + (1u << 16)); }
#define QUAD_NUMBER(pointer) ((LOCAL_ADDRESS(pointer) & 0x3ffff) / 16)

// Tells the compiler that all lanes have the same value, so that it uses scalar registers.
INLINE int uniform_in_warp(int value) {
    PTX("shfl.sync.idx.b32 %0, %0, 0, 31, -1;" : "+r"(value));
    return value;
}

// Starts to add the product of 64 rows and COLUMNS columns, 8 words deep. The sums are laid out as
// in `multiply_add`, one block after another. `hopper.py` lists their registers.
INLINE void warpgroup_multiply_add(uint a, uint b, float *sums) {
    PTX(SM_90A WARPGROUP_INSTRUCTION : WARPGROUP_SUMS : "l"(described(a)), "l"(described(b)));
}

// The compiler sees a ring of one quad, which `hopper.py` enlarges. This hides its end.
INLINE __local float4 *enlarged(__local float4 *ring) {
    uint address = LOCAL_ADDRESS(ring);
    PTX("" : "+r"(address));
    return (__local float4 *)(size_t)address;
}

// A deep ring spares a stage, so that one product is still running when the next is started.
#define AHEAD (STAGES - 1 - (STAGES > 3))

#define BANDS (ITEM_ROWS / 2)
#define FIRST_ROW(item) ((item) / 128 * 64 * BANDS)
#define ROW_OF(item, i)                                                                           \
    (FIRST_ROW(item) + (i) / 2 * 64 + (item) % 128 / 32 * 16 + (i) % 2 * 8 + (item) % 32 / 4)
#define QUAD_OF(item, j) QUAD_IN_WARP(item, j)

// The sums of one band of 64 rows, in the order of the instruction's registers.
typedef float Band[COLUMNS / 2];

INLINE void start_to_multiply(Band bands[BANDS], __local const float4 *stage, int first_row) {
    const uint a = QUAD_NUMBER(stage) + first_row * A_QUADS, b = QUAD_NUMBER(stage) + A_TILE;
    START_WARPGROUP();
    UNROLLED(step, DEPTH / 8) UNROLLED(i, BANDS)
        warpgroup_multiply_add(a + 64 * i * A_QUADS + 2 * step, b + 2 * step, bands[i]);
    END_WARPGROUP();
}

// The operands never pass through registers, so tf32's rounding is made up for in the sums.
INLINE void finish_multiplying(Band bands[BANDS], float4 sums[ITEM_ROWS][ITEM_QUADS]) {
    AWAIT_WARPGROUP(0);
    UNROLLED(i, BANDS) UNROLLED(r, COLUMNS / 2) PIN(bands[i][r]);
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) {
        const float *const from = bands[i / 2] + 8 * j + i % 2 * 2;
        sums[i][j] = (float4)(from[0], from[1], from[4], from[5]) *
                     (HALVES ? 1.0f : ROUNDING_FACTOR * ROUNDING_FACTOR);
    }
}
