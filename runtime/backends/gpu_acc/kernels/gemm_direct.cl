// The loop of gemm.cl for a GPU whose local memory is only global memory, such as Arm's Mali.
// Copying tiles there would gain nothing, so each work-item reads its operands through the cache.

INLINE void accumulate(float4 sums[ITEM_ROWS][ITEM_QUADS], __local float4 *no_ring,
                       __global const IN *a, __global const IN *b, const Layout p, int id, int row,
                       int column, int first, int end) {
    Corner rows[ITEM_ROWS];
    UNROLLED(i, ITEM_ROWS) rows[i] = corner_of(p, row + ROW_OF(id, i));
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] = 0.0f;
    Tap tap = tap_of(p, first);
    ROLLED for (int k = first; k < end; k += 4, tap = tap_after(tap, p, 4)) {
        float4 left[ITEM_ROWS];
        UNROLLED(i, ITEM_ROWS)
            left[i] = IS_WITHIN(rows[i], tap, p.height)
                          ? QUAD_AT(a + (int)(rows[i].at + TAP_OFFSET(tap)))
                          : (float4)(0.0f);
        UNROLLED(j, ITEM_QUADS) {
            const int n = min(column + 4 * QUAD_OF(id, j), p.n - 4);
            float4 right[4];
            UNROLLED(r, 4)
                right[r] = k + r < p.b_lines ? QUAD_AT(b + (k + r) * p.b_line + n) : (float4)(0.0f);
            UNROLLED(i, ITEM_ROWS)
                sums[i][j] = sums[i][j] + left[i].x * right[0] + left[i].y * right[1] +
                             left[i].z * right[2] + left[i].w * right[3];
        }
    }
}
