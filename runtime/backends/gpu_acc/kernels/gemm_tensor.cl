// The heart of gemm.cl on NVIDIA's tensor cores: each warp sums blocks of 16 x 8 with mma.sync.

#define AHEAD (STAGES - 1)

#define WARPS_ACROSS (COLUMNS / (4 * ITEM_COLUMNS))
#define FIRST_ROW(item) ((item) / 32 / WARPS_ACROSS * 8 * ITEM_ROWS)
#define FIRST_QUAD(item) ((item) / 32 % WARPS_ACROSS * ITEM_COLUMNS)

#define ROW_OF(item, i) (FIRST_ROW(item) + (item) % 32 / 4 + 8 * (i))
#define QUAD_OF(item, j) (FIRST_QUAD(item) + QUAD_IN_WARP(item, j))

INLINE void multiply(float4 sums[ITEM_ROWS][ITEM_QUADS], __local const float4 *stage, int item,
                     int slice) {
    const int lane = item % 32;
    const int row = FIRST_ROW(item) + lane % 16;
    const int line = 4 * FIRST_QUAD(item) + lane / 16 * 8 + lane % 8;
    UNROLLED(step, SLICE_DEPTH / 8) {
        const int quad = slice * (SLICE_DEPTH / 4) + 2 * step;
        __local const float4 *const a = stage + A_SLOT(row, quad + lane / 16);
        __local const float4 *const b = stage + A_TILE + A_SLOT(line, quad + lane / 8 % 2);
        uint4 left[ITEM_ROWS / 2];
        UNROLLED(i, ITEM_ROWS / 2) left[i] = rounded(load_blocks(a + 16 * i * A_QUADS));
        UNROLLED(j, ITEM_QUADS) {
            const uint4 right = rounded(load_blocks(b + 16 * j * A_QUADS));
            UNROLLED(i, ITEM_ROWS / 2) {
                const float4 upper = sums[2 * i][j], lower = sums[2 * i + 1][j];
                const float4 near = multiply_add(left[i], right.lo, (float4)(upper.lo, lower.lo));
                const float4 far = multiply_add(left[i], right.hi, (float4)(upper.hi, lower.hi));
                sums[2 * i][j] = (float4)(near.lo, far.lo);
                sums[2 * i + 1][j] = (float4)(near.hi, far.hi);
            }
        }
    }
}
