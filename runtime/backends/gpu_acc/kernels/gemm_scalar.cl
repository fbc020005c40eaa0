// The heart of gemm.cl in portable OpenCL: each work-item sums outer products in registers.

#define ITEMS_ACROSS (COLUMNS / ITEM_COLUMNS)
#define ITEMS_DOWN (ROWS / ITEM_ROWS)

// Where sums[i][j] lies in the tile. Neighbours take neighbouring rows and quads, so that their
// reads of local memory fall into different banks and their stores coalesce.
#define ROW_OF(item, i) ((item) / ITEMS_ACROSS + (i) * ITEMS_DOWN)
#define QUAD_OF(item, j) ((item) % ITEMS_ACROSS + (j) * ITEMS_ACROSS)

// `a` and `b` point at this slice's share of the depth.
INLINE void multiply(float4 sums[ITEM_ROWS][ITEM_QUADS], __local const float4 *a,
                     __local const float4 *b, int item) {
    UNROLLED(step, SLICE_DEPTH / 4) {
        float4 left[ITEM_ROWS];
        UNROLLED(i, ITEM_ROWS) left[i] = a[ROW_OF(item, i) * A_PITCH + step];
        UNROLLED(k, 4) {
            float4 right[ITEM_QUADS];
            UNROLLED(j, ITEM_QUADS) right[j] = b[(4 * step + k) * B_PITCH + QUAD_OF(item, j)];
            UNROLLED(i, ITEM_ROWS) {
                const float4 q = left[i];
                const float x = k == 0 ? q.x : k == 1 ? q.y : k == 2 ? q.z : q.w;
                UNROLLED(j, ITEM_QUADS) sums[i][j] += x * right[j];
            }
        }
    }
}
