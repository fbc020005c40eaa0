// How operands for the tensor cores lie in local memory, for gemm_tensor.cl and gemm_warpgroup.cl.
//
// Both `a` and `b` are lines along k, as they are stored. A quad is 16 bytes of either type. The
// quads of a line are swizzled, so that eight lines' quads fall into different banks.

#define PER_QUAD (HALVES ? 8 : 4)
#define A_QUADS (DEPTH / 4)
#define SWIZZLE(line) (A_QUADS >= 8 ? (line) & 7 : ((line) & 7) * A_QUADS / 8)
#define A_SLOT(line, quad) ((line) * A_QUADS + ((quad) ^ SWIZZLE(line)))
#define A_TILE (ROWS * A_QUADS)
#define STAGE_QUADS ((ROWS + COLUMNS) * A_QUADS)

// The cores give lane t columns 2t and 2t + 1 of each block of 8. Which columns of `b` those stand
// for is ours to choose, and they are shuffled so that a lane holds 16 bytes of the output's row:
// a quad, or for float16 an octet.
#if OCTETS
#define COLUMN_IN(line) ((line) & ~30 | ((line) & 6) << 2 | ((line) & 24) >> 2)
#define QUAD_IN_WARP(lane, j) ((j) / 2 * 8 + (lane) % 4 * 2 + (j) % 2)
#else
#define COLUMN_IN(line) ((line) & ~14 | ((line) & 6) << 1 | ((line) & 8) >> 2)
#define QUAD_IN_WARP(lane, j) (4 * (j) + (lane) % 4)
#endif

#define LINES_AT_ONCE (ITEMS / A_QUADS)

INLINE void fetch_b(__local float4 *tile, __global const IN *b, const Layout p, int id, int k,
                    int column) {
    k += id % A_QUADS * PER_QUAD;
    const int lines = k < p.k ? p.b_lines : 0;
    UNROLLED(i, (COLUMNS + LINES_AT_ONCE - 1) / LINES_AT_ONCE) {
        const int line = id / A_QUADS + i * LINES_AT_ONCE, n = column + COLUMN_IN(line);
        if (COLUMNS % LINES_AT_ONCE == 0 || line < COLUMNS)
            fetch_quad(tile + A_SLOT(line, id % A_QUADS), b, (uint)n * p.b_line + k, n < lines);
    }
}
