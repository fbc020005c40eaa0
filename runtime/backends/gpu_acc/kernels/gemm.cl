// Matrix product and implicit-GEMM convolution, around the `accumulate` of gemm_ring.cl or
// gemm_direct.cl. A work-group owns ROWS x COLUMNS of the output. `tiles.Tile` defines the sizes.

#ifdef AMPERE
// Split-K with no second launch. Each work-item leaves its sums in `parts` and takes a ticket, and
// the one that takes the last adds up all, in a fixed order. OpenCL alone does not promise that
// one group sees another's writes, so other devices use split_k.cl.
INLINE bool is_last_to_join(float4 sums[ITEM_ROWS][ITEM_QUADS], volatile __global float4 *parts,
                            volatile __global int *ticket, int split, int splits) {
#define PART(split, i, j) parts[(((split) * ITEM_ROWS + i) * ITEM_QUADS + j) * TEAM]
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) PART(split, i, j) = sums[i][j];
    PTX("fence.acq_rel.gpu;" : : : "memory");
    if (atomic_inc(ticket) < splits - 1) return false;
    PTX("fence.acq_rel.gpu;" : : : "memory");
    *ticket = 0;
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] = PART(0, i, j);
    ROLLED for (int other = 1; other < splits; other++)
        UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] += PART(other, i, j);
    return true;
}
#endif

GROUP_KERNEL(ITEMS) gemm(INPUT(IN, a), INPUT(IN, b), OUTPUT(float, parts), OUTPUT(int, tickets),
                         INPUT(float, bias), INPUT(float, gain), INPUT(OUT, residual),
                         OUTPUT(OUT, out), const Layout p, const Activation activation) {
#ifdef WARPGROUP
    __local float4 small_ring[1] __attribute__((aligned(1024)));
    __local float4 *const ring = enlarged(small_ring);
#else
    __local float4 ring[LOCAL_QUADS] __attribute__((aligned(128)));
#endif
    const int id = get_local_id(0) & (ITEMS - 1), item = id % TEAM;

    // Groups that run together share their rows of a, which are then read from memory once.
    const uint across = (p.n + COLUMNS - 1) / COLUMNS, down = (p.m + ROWS - 1) / ROWS;
    uint rest = get_group_id(0), split = 0, inner = 0, outer = 0;
    const int column = rest % across * COLUMNS;
    rest /= across;
    if (rest >= down) {
        outer = rest / down, rest %= down;
        split = outer % p.splits, outer /= p.splits;
        inner = outer % p.inner, outer /= p.inner;
    }
    const int row = rest * ROWS, first = split * p.split_depth;
    a += a_at + (int)(outer * p.a_outer + inner * p.a_inner);
    b += b_at + (int)(outer * p.b_outer + inner * p.b_inner);

    float4 sums[ITEM_ROWS][ITEM_QUADS];
    accumulate(sums, ring, a, b, p, id, row, column, first, min(first + p.split_depth, p.k));
    if (id >= TEAM) return;
#ifdef AMPERE
    if (tickets) {
        const int tile = ((outer * p.inner + inner) * down + rest) * across + column / COLUMNS;
        __global float *const own = AT(parts, tile * p.splits * ROWS * COLUMNS + 4 * item);
        if (!is_last_to_join(sums, (__global float4 *)own, AT(tickets, tile * TEAM + item), split,
                             p.splits))
            return;
        split = 0;
    }
#endif

    // Every load comes before the first store, so that all of them are in flight at once. Past an
    // edge they repeat the last row or quad, which needs no branch.
#define M(i) (row + ROW_OF(item, i))
#define N(j) (column + 4 * QUAD_OF(item, j))
#define NEAREST_N(j, count) min(N(j), p.n - 4 * (count))
    if (bias) UNROLLED(j, ITEM_QUADS) {
        const float4 shift = QUAD(bias, (int)inner * p.n + NEAREST_N(j, 1));
        UNROLLED(i, ITEM_ROWS) sums[i][j] += shift;
    }
    if (gain) UNROLLED(j, ITEM_QUADS) {
        const float4 factor = QUAD(gain, (int)inner * p.n + NEAREST_N(j, 1));
        UNROLLED(i, ITEM_ROWS) sums[i][j] *= factor;
    }
    out += (int)(outer * p.out_outer + inner * p.out_inner + split * p.out_split);
#define RESIDUAL_ROW(i) ((int)inner * p.residual_inner + min(M(i), p.m - 1) * p.residual_row)
#if OCTETS
    if (residual) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS / 2) {
        const uint4 bits = *(__global const uint4 *)AT(residual,
                                                       RESIDUAL_ROW(i) + NEAREST_N(2 * j, 2));
        sums[i][2 * j] += widened_quad(as_ushort4(bits.lo));
        sums[i][2 * j + 1] += widened_quad(as_ushort4(bits.hi));
    }
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS / 2)
        if (M(i) < p.m && N(2 * j) < p.n)
            *(__global uint4 *)AT(out, M(i) * p.out_row + N(2 * j)) =
                (uint4)(narrowed_quad(ACTIVATE(sums[i][2 * j], activation)),
                        narrowed_quad(ACTIVATE(sums[i][2 * j + 1], activation)));
#else
    if (residual) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
        sums[i][j] += QUAD(residual, RESIDUAL_ROW(i) + NEAREST_N(j, 1));
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
        if (M(i) < p.m && N(j) < p.n)
            SET_QUAD(out, M(i) * p.out_row + N(j), ACTIVATE(sums[i][j], activation));
#endif
}
