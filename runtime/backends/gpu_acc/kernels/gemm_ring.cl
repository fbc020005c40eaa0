// The loop of gemm.cl through a ring of STAGES tiles in local memory, each DEPTH words of 4 bytes
// deep, around the `multiply` of gemm_scalar.cl, gemm_tensor.cl or gemm_warpgroup.cl. The group's
// SLICES teams each take a share of that depth, which keeps a small tile's work-items many.

#define STEP (A_QUADS * PER_QUAD)
#define A_ROWS_AT_ONCE (ITEMS / A_QUADS)
#define A_LOADS ((ROWS + A_ROWS_AT_ONCE - 1) / A_ROWS_AT_ONCE)

// What one work-item fetches: the same quad of depth for A_LOADS rows, and its share of b. A small
// product is bound by these instructions, so addresses are worked out only when the tap changes.
typedef struct {
    Corner rows[A_LOADS];
    Tap tap;
    int k, a_at[A_LOADS], b_at[B_LOADS];
    bool inside[A_LOADS];
} Cursor;

INLINE void aim_at_tap(Cursor *c, const Layout p, int id) {
    const uint height = c->k + id % A_QUADS * PER_QUAD < p.k ? p.height : 0;
    UNROLLED(i, A_LOADS) {
        c->a_at[i] = c->rows[i].at + TAP_OFFSET(c->tap) - c->tap.channel;
        c->inside[i] = IS_WITHIN(c->rows[i], c->tap, height);
    }
}

// Starts to fill one stage, with zeros for whatever lies outside the operands, and moves on.
INLINE void fetch(Cursor *c, __local float4 *stage, __global const IN *a, __global const IN *b,
                  const Layout p, int id, int column, int first) {
    a += c->tap.channel, b += (int)((uint)(c->k - first) / STEP * B_STEP);
    UNROLLED(i, B_LOADS) if (B_IS_OURS(i))
        fetch_quad(stage + A_TILE + B_SLOT(i), b + c->b_at[i], B_IS_PRESENT(i, c->k));
    UNROLLED(i, A_LOADS) {
        const int row = id / A_QUADS + i * A_ROWS_AT_ONCE;
        if (A_ROWS_AT_ONCE <= ROWS || row < ROWS)
            fetch_quad(stage + A_SLOT(row, id % A_QUADS), a + c->a_at[i], c->inside[i]);
    }
    c->k += STEP, c->tap.channel += STEP;
    if (c->tap.channel >= p.channels) c->tap = tap_after(c->tap, p, 0), aim_at_tap(c, p, id);
}

// Sums k from `first` to `end`. The first team is left with the whole tile's sums.
INLINE void accumulate(float4 sums[ITEM_ROWS][ITEM_QUADS], __local float4 *ring,
                       __global const IN *a, __global const IN *b, const Layout p, int id, int row,
                       int column, int first, int end NORM_OPERANDS) {
    const int item = id % TEAM, slice = id / TEAM, steps = (end - first + STEP - 1) / STEP;
    Cursor cursor;
    UNROLLED(i, A_LOADS) cursor.rows[i] = corner_of(p, row + id / A_QUADS + i * A_ROWS_AT_ONCE);
    UNROLLED(i, B_LOADS) cursor.b_at[i] = B_INDEX(i, first);
    cursor.k = first, cursor.tap = tap_of(p, first + id % A_QUADS * PER_QUAD);
    aim_at_tap(&cursor, p, id);
#define FETCH(stage) fetch(&cursor, ring + (stage), a, b, p, id, column, first)
    ROLLED for (int stage = 0; stage < AHEAD; stage++) {
        if (stage < steps) FETCH(stage * STAGE_QUADS);
        END_COPIES();
    }
#ifdef WARPGROUP
    const int first_row = TEAM > 128 ? uniform_in_warp(FIRST_ROW(item)) : 0;
    Band bands[BANDS];
    UNROLLED(i, BANDS) UNROLLED(r, COLUMNS / 2) bands[i][r] = 0.0f;
#else
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] = 0.0f;
#endif
#if NORM
    Moments moments[ITEM_ROWS];
    start_moments(moments, p, item, column NORM_ARGUMENTS);
#define MEASURE_ROWS() if (SLICES == 1 || slice == 0) add_moments(moments, ring + ready, item)
#else
#define MEASURE_ROWS()
#endif
#define NEXT(stage) (stage == (STAGES - 1) * STAGE_QUADS ? 0 : stage + STAGE_QUADS)
    int ready = 0, spent = AHEAD * STAGE_QUADS;
    ROLLED for (int step = 0; step < steps; step++) {
        AWAIT_COPIES(AHEAD - 1);
#ifdef WARPGROUP
        SHOW_COPIES_TO_WARPGROUP();
        barrier(CLK_LOCAL_MEM_FENCE);
        start_to_multiply(bands, ring + ready, first_row);
        if (step + AHEAD < steps) FETCH(spent);
        END_COPIES();
        MEASURE_ROWS();
        AWAIT_WARPGROUP(STAGES - 1 - AHEAD);
#else
        barrier(CLK_LOCAL_MEM_FENCE);
        if (step + AHEAD < steps) FETCH(spent);
        END_COPIES();
        multiply(sums, ring + ready, item, slice);
        MEASURE_ROWS();
#endif
        ready = NEXT(ready), spent = NEXT(spent);
    }
#ifdef WARPGROUP
    finish_multiplying(bands, sums);
#endif

#if SLICES > 1
#define HANDED(slice, i, j) ring[(((slice - 1) * ITEM_ROWS + i) * ITEM_QUADS + j) * TEAM + item]
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) HANDED(slice, i, j) = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int other = 1; other < SLICES && slice == 0; other++)
        UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] += HANDED(other, i, j);
#endif
#if NORM
    if (slice == 0) normalise_sums(sums, moments, p, item, column NORM_ARGUMENTS);
#endif
}
