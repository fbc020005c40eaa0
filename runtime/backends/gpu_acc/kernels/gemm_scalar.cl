// The heart of gemm.cl in portable OpenCL: each work-item sums outer products in registers.

// Local memory holds floats, whatever the operands are: rows of `a`, then rows of `b`. An odd
// pitch avoids bank conflicts.
#define PER_QUAD 4
#define A_QUADS (DEPTH / 4)
#define B_QUADS (COLUMNS / 4)
#define A_SLOT(row, quad) ((row) * (A_QUADS + 1) + (quad))
#define A_TILE A_SLOT(ROWS, 0)
#define STAGE_QUADS (A_TILE + DEPTH * B_QUADS)
#define AHEAD (STAGES - 1)

#define ITEMS_ACROSS (COLUMNS / ITEM_COLUMNS)
#define ITEMS_DOWN (ROWS / ITEM_ROWS)

// Where sums[i][j] lies in the tile. Neighbours take neighbouring rows and quads, so that their
// reads of local memory fall into different banks and their stores coalesce.
#define ROW_OF(item, i) ((item) / ITEMS_ACROSS + (i) * ITEMS_DOWN)
#define QUAD_OF(item, j) ((item) % ITEMS_ACROSS + (j) * ITEMS_ACROSS)

#ifndef AMPERE
INLINE void fetch_quad(__local float4 *to, __global const IN *from, bool present) {
    *to = present ? QUAD_AT(from) : (float4)(0.0f);
}
#define END_COPIES()
#define AWAIT_COPIES(pending)
#endif

// A work-item fetches the same quad of several rows of `b`. Its i-th goes to B_SLOT, and starts
// out at B_INDEX, which each step moves on by B_STEP.
#define B_ROWS_AT_ONCE (ITEMS / B_QUADS)
#define B_LOADS ((DEPTH + B_ROWS_AT_ONCE - 1) / B_ROWS_AT_ONCE)
#define B_ROW(i) (id / B_QUADS + (i) * B_ROWS_AT_ONCE)
#define B_COLUMN (column + id % B_QUADS * 4)
#define B_IS_OURS(i) (B_ROWS_AT_ONCE <= DEPTH || B_ROW(i) < DEPTH)
#define B_SLOT(i) (B_ROW(i) * B_QUADS + id % B_QUADS)
#define B_INDEX(i, k) ((uint)((k) + B_ROW(i)) * p.b_line + B_COLUMN)
#define B_STEP (DEPTH * p.b_line)
#define B_IS_PRESENT(i, k) ((k) + B_ROW(i) < (B_COLUMN < p.n ? p.b_lines : 0))

INLINE void multiply(float4 sums[ITEM_ROWS][ITEM_QUADS], __local const float4 *stage, int item,
                     int slice) {
    __local const float4 *const a = stage + slice * (SLICE_DEPTH / 4);
    __local const float4 *const b = stage + A_TILE + slice * SLICE_DEPTH * B_QUADS;
    UNROLLED(step, SLICE_DEPTH / 4) {
        float4 left[ITEM_ROWS];
        UNROLLED(i, ITEM_ROWS) left[i] = a[A_SLOT(ROW_OF(item, i), step)];
        UNROLLED(k, 4) {
            float4 right[ITEM_QUADS];
            UNROLLED(j, ITEM_QUADS) right[j] = b[(4 * step + k) * B_QUADS + QUAD_OF(item, j)];
            UNROLLED(i, ITEM_ROWS) {
                const float4 q = left[i];
                const float x = k == 0 ? q.x : k == 1 ? q.y : k == 2 ? q.z : q.w;
                UNROLLED(j, ITEM_QUADS) sums[i][j] += x * right[j];
            }
        }
    }
}
