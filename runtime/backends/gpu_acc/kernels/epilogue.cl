// What gemm.cl and gemm_stream.cl do with a tile's sums: bias, gain, residual, activation, store.

#define EPILOGUE_OPERANDS                                                                         \
    INPUT(float, bias), INPUT(float, gain), INPUT(OUT, residual), OUTPUT(OUT, out),               \
        const Layout p, const Activation activation
// The same for a function. Oclgrind cannot run one that is inlined and has restricted pointers.
#define PASSED(type, name) __global type *name, const long name##_at
#define EPILOGUE_PARAMETERS                                                                       \
    PASSED(const float, bias), PASSED(const float, gain), PASSED(const OUT, residual),            \
        PASSED(OUT, out), const Layout p, const Activation activation
#define EPILOGUE_ARGUMENTS                                                                        \
    bias, bias_at, gain, gain_at, residual, residual_at, out, out_at, p, activation

// Past an edge, loads repeat the last row or quad, which needs no branch.
#define M(i) (row + ROW_OF(item, i))
#define N(j) (column + 4 * QUAD_OF(item, j))
#define NEAREST_N(j, count) min(N(j), p.n - 4 * (count))
#define RESIDUAL_ROW(i) (inner * p.residual_inner + min(M(i), p.m - 1) * p.residual_row)

// Has the TEAM's operands brought into the cache while it multiplies, 32 bytes at a time.
INLINE void prefetch_epilogue(EPILOGUE_PARAMETERS, int item, int inner, int row, int column) {
#ifdef AMPERE
    if (8 * item < COLUMNS) {
        const int n = inner * p.n + min(column + 8 * item, p.n - 4);
        if (bias) PREFETCH(AT(bias, n));
        if (gain) PREFETCH(AT(gain, n));
    }
    if (residual && ITEM_ROWS * ITEM_QUADS <= 8) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
        if (!(OCTETS && j % 2)) PREFETCH(AT(residual, RESIDUAL_ROW(i) + NEAREST_N(j, 1)));
#endif
}

// Every load comes before the first store, so that all of them are in flight at once.
INLINE void finish(float4 sums[ITEM_ROWS][ITEM_QUADS], EPILOGUE_PARAMETERS, int item, int inner,
                   int row, int column) {
    if (bias) UNROLLED(j, ITEM_QUADS) {
        const float4 shift = QUAD(bias, inner * p.n + NEAREST_N(j, 1));
        UNROLLED(i, ITEM_ROWS) sums[i][j] += shift;
    }
    if (gain) UNROLLED(j, ITEM_QUADS) {
        const float4 factor = QUAD(gain, inner * p.n + NEAREST_N(j, 1));
        UNROLLED(i, ITEM_ROWS) sums[i][j] *= factor;
    }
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
