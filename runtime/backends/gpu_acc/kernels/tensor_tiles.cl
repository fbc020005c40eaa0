// How operands for the tensor cores lie in local memory, with mma.sync and with wgmma.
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

// A work-item fetches the same quad of several lines of `b`. gemm_scalar.cl explains the macros.
#define LINES_AT_ONCE (ITEMS / A_QUADS)
#define B_LOADS ((COLUMNS + LINES_AT_ONCE - 1) / LINES_AT_ONCE)
#define B_LINE(i) (id / A_QUADS + (i) * LINES_AT_ONCE)
#define B_COLUMN(i) (column + COLUMN_IN(B_LINE(i)))
#define B_DEPTH(k) ((k) + id % A_QUADS * PER_QUAD)
#define B_IS_OURS(i) (COLUMNS % LINES_AT_ONCE == 0 || B_LINE(i) < COLUMNS)
#define B_SLOT(i) A_SLOT(B_LINE(i), id % A_QUADS)
#define B_INDEX(i, k) ((uint)B_COLUMN(i) * p.b_line + B_DEPTH(k))
#define B_STEP (A_QUADS * PER_QUAD)
#define B_IS_PRESENT(i, from) (B_COLUMN(i) < (B_DEPTH(from) < p.k ? p.b_lines : 0))
