// Matrix product and implicit-GEMM convolution, around the `accumulate` of gemm_ring.cl or
// gemm_direct.cl. A work-group owns ROWS x COLUMNS of the output. `tiles.Tile` defines the sizes.

#if JOINS
// Split-K with no second launch, and no fence. `parts` is all zeros between launches. The other
// splits write their sums there, a zero as -0. The last waits for each word, adds them up in a
// fixed order and wipes them. That needs groups to start in order, so other GPUs use split_k.cl.
#define PART(split, i, j) parts[(((split) * ITEM_ROWS + i) * ITEM_QUADS + j) * TEAM]
#define EACH_QUAD UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
// So many splits' loads are in flight at once, as registers allow.
#define AT_ONCE (ITEM_ROWS * ITEM_QUADS <= 8 ? 3 : 1)
#define QUADS_AT_ONCE (ITEM_ROWS * ITEM_QUADS <= 16 ? ITEM_ROWS * ITEM_QUADS : 4)

INLINE void hand_over(float4 sums[ITEM_ROWS][ITEM_QUADS], volatile __global uint4 *parts,
                      int split) {
    EACH_QUAD {
        const uint4 bits = as_uint4(sums[i][j]);
        PART(split, i, j) = bits == 0 ? (uint4)(1u << 31) : bits;
    }
}

INLINE void take_over(float4 sums[ITEM_ROWS][ITEM_QUADS], volatile __global uint4 *parts,
                      int others) {
#define QUAD_OF_SPLIT(split, quad) PART(split, (quad) / ITEM_QUADS, (quad) % ITEM_QUADS)
    ROLLED for (int split = 0; split < others; split += AT_ONCE)
        UNROLLED(run, ITEM_ROWS * ITEM_QUADS / QUADS_AT_ONCE) {
            const int first = run * QUADS_AT_ONCE;
            uint4 bits[AT_ONCE][QUADS_AT_ONCE], least;
            do {
                least = 1;
                UNROLLED(s, AT_ONCE) UNROLLED(q, QUADS_AT_ONCE)
                    bits[s][q] = split + s < others ? QUAD_OF_SPLIT(split + s, first + q)
                                                    : (uint4)(1u << 31);
                UNROLLED(s, AT_ONCE) UNROLLED(q, QUADS_AT_ONCE) least = min(least, bits[s][q]);
            } while (!(least.x & least.y & least.z & least.w));
            UNROLLED(s, AT_ONCE) UNROLLED(q, QUADS_AT_ONCE) {
                sums[(first + q) / ITEM_QUADS][(first + q) % ITEM_QUADS] += as_float4(bits[s][q]);
                if (split + s < others) QUAD_OF_SPLIT(split + s, first + q) = 0;
            }
        }
}
#endif

GROUP_KERNEL(ITEMS) gemm(INPUT(IN, a), INPUT(IN, b), OUTPUT(float, parts),
                         EPILOGUE_OPERANDS NORM_OPERANDS KEPT_OPERANDS) {
#ifdef WARPGROUP
    __local float4 small_ring[1] __attribute__((aligned(1024)));
    __local float4 *const ring = enlarged(small_ring);
#else
    __local float4 ring[LOCAL_QUADS] __attribute__((aligned(128)));
#endif
    const int id = get_local_id(0) & (ITEMS - 1), item = id % TEAM;
    MAY_LIE_BESIDE(a, out);
    MAY_LIE_BESIDE(residual, out);
    MAY_LIE_BESIDE(bias, b);

    // Groups that run together share their rows of a, which are then read from memory once.
    const uint across = (p.n + COLUMNS - 1) / COLUMNS, down = (p.m + ROWS - 1) / ROWS;
    uint rest = get_group_id(0), split = 0, inner = 0, outer = 0;
    const int column = rest % across * COLUMNS;
    rest /= across;
#if KEEPS_ROWS
    if (rest >= down) {
        const int warp = (get_group_id(0) - across * down) * (ITEMS / 32) + id / 32;
        keep_rows(AT(a, 0), p, warp, id % 32 NORM_ARGUMENTS KEPT_ARGUMENTS);
        return;
    }
#endif
    if (rest >= down) {
        outer = rest / down, rest %= down;
        split = outer % p.splits, outer /= p.splits;
        inner = outer % p.inner, outer /= p.inner;
    }
    const int row = rest * ROWS, first = split * p.split_depth;
    a += a_at + (int)(outer * p.a_outer + inner * p.a_inner);
    b += b_at + (int)(outer * p.b_outer + inner * p.b_inner);

    prefetch_epilogue(EPILOGUE_ARGUMENTS, item, inner, row, column);

    float4 sums[ITEM_ROWS][ITEM_QUADS];
    accumulate(sums, ring, a, b, p, id, row, column, first,
               min(first + p.split_depth, p.k) NORM_ARGUMENTS);
    if (id >= TEAM) return;
#if JOINS
    const int tile = ((outer * p.inner + inner) * down + rest) * across + column / COLUMNS;
    __global float *const own = AT(parts, tile * (p.splits - 1) * ROWS * COLUMNS + 4 * item);
    if (split < p.splits - 1) {
        hand_over(sums, (__global uint4 *)own, split);
        return;
    }
    take_over(sums, (__global uint4 *)own, split);
    split = 0;
#endif
    out += (int)(outer * p.out_outer + inner * p.out_inner + split * p.out_split);
    finish(sums, EPILOGUE_ARGUMENTS, item, inner, row, column);
}
