// Matrix product and implicit-GEMM convolution, around gemm_scalar's or gemm_tensor's `multiply`.
//
// A work-group owns ROWS x COLUMNS of the output and walks along k, DEPTH at a time, through a ring
// of STAGES tiles in local memory. Its SLICES teams each take a share of that depth, which keeps
// a small tile's work-items many. `tiles.Tile` defines the sizes.

#define A_QUADS (DEPTH / 4)
#define B_QUADS (COLUMNS / 4)
#define A_ROWS_AT_ONCE (ITEMS / A_QUADS)
#define B_ROWS_AT_ONCE (ITEMS / B_QUADS)
#define A_LOADS ((ROWS + A_ROWS_AT_ONCE - 1) / A_ROWS_AT_ONCE)
#define B_LOADS ((DEPTH + B_ROWS_AT_ONCE - 1) / B_ROWS_AT_ONCE)
#define STAGE_QUADS (ROWS * A_PITCH + DEPTH * B_PITCH)
#define TEAM (ITEMS / SLICES)
#define FAR_OUTSIDE (-(1 << 30))

#if ASYNC_COPY
// NVIDIA's cp.async fills local memory in the background, and through no register. It goes by
// way of the L1 cache (.ca), where other taps and other groups find it: L2 is the bottleneck.
INLINE void fetch_quad(__local float4 *to, __global const float *from, int index, bool present) {
    PTX("cp.async.ca.shared.global.L2::128B [%0], [%1], 16, %2;"
        :
        : "r"((uint)(size_t)to), "l"((ulong)(from + (present ? index : 0))),
          "r"(present ? 16 : 0)
        : "memory");
}
#define END_STAGE() PTX("cp.async.commit_group;" : : : "memory")
#define AWAIT_STAGE() PTX("cp.async.wait_group %0;" : : "n"(STAGES - 2) : "memory")
#else
INLINE void fetch_quad(__local float4 *to, __global const float *from, int index, bool present) {
    *to = present ? *(__global const float4 *)(from + index) : (float4)(0.0f);
}
#define END_STAGE()
#define AWAIT_STAGE()
#endif

// What one work-item fetches: the same quad of depth for A_LOADS pixels, and its share of b.
typedef struct {
    int pixel[A_LOADS], y[A_LOADS], x[A_LOADS];
    int k, channel, tap_y, tap_x, column;
} Cursor;

INLINE Cursor first_fetch(const Layout p, int id, int row, int column, int k) {
    Cursor c;
    const uint pixels = p.out_height * p.out_width;
    UNROLLED(i, A_LOADS) {
        const uint m = row + id / A_QUADS + i * A_ROWS_AT_ONCE;
        uint image = m, y = 0, x = 0;
        if (pixels > 1) {
            image = m / pixels, x = m - image * pixels;
            y = x / p.out_width, x -= y * p.out_width;
        }
        y = y * p.stride_y - p.top, x = x * p.stride_x - p.left;
        c.pixel[i] = image * p.a_image + y * p.a_y + x * p.a_x;
        c.y[i] = m < p.m ? (int)y : FAR_OUTSIDE, c.x[i] = x;
    }
    c.k = k, c.channel = k + id % A_QUADS * 4, c.tap_y = c.tap_x = 0;
    if (c.channel >= p.channels) {
        const uint tap = (uint)c.channel / p.channels;
        c.channel -= tap * p.channels;
        c.tap_y = tap / p.kernel_width, c.tap_x = tap - c.tap_y * p.kernel_width;
    }
    c.column = column + id % B_QUADS * 4;
    return c;
}

// Start to fill one stage, with zeros for whatever lies outside the operands, and move on.
INLINE void fetch(Cursor *c, __local float4 *stage, __global const float *a,
                  __global const float *b, const Layout p, int id) {
    const uint dy = c->tap_y * p.dilation_y, dx = c->tap_x * p.dilation_x;
    const uint tap = dy * p.a_y + dx * p.a_x + c->channel;
    const uint height = c->k + id % A_QUADS * 4 < p.k ? p.height : 0;
    UNROLLED(i, A_LOADS) {
        const int row = id / A_QUADS + i * A_ROWS_AT_ONCE;
        const bool present = (c->y[i] + dy < height) & (c->x[i] + dx < p.width);
        if (A_ROWS_AT_ONCE <= ROWS || row < ROWS)
            fetch_quad(stage + row * A_PITCH + id % A_QUADS, a, c->pixel[i] + tap, present);
    }
    const int depth = c->column < p.n ? p.b_rows : 0;
    UNROLLED(i, B_LOADS) {
        const int row = id / B_QUADS + i * B_ROWS_AT_ONCE;
        if (B_ROWS_AT_ONCE <= DEPTH || row < DEPTH)
            fetch_quad(stage + ROWS * A_PITCH + row * B_PITCH + id % B_QUADS, b,
                       (uint)(c->k + row) * p.b_row + c->column, c->k + row < depth);
    }
    c->k += DEPTH;
    ROLLED for (c->channel += DEPTH; c->channel >= p.channels; c->channel -= p.channels)
        if (++c->tap_x == p.kernel_width) c->tap_x = 0, c->tap_y++;
}

KERNEL(ITEMS) gemm(INPUT(float, a), INPUT(float, b), INPUT(float, bias), INPUT(float, residual),
                   OUTPUT(float, out), const Layout p, const Activation activation) {
    __local float4 ring[LOCAL_QUADS];
    const int id = get_local_id(0) & (ITEMS - 1), item = id % TEAM, slice = id / TEAM;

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
    const int steps = (min(p.split_depth, p.k - first) + DEPTH - 1) / DEPTH;
    a += a_at + (int)(outer * p.a_outer + inner * p.a_inner);
    b += b_at + (int)(outer * p.b_outer + inner * p.b_inner);

    Cursor cursor = first_fetch(p, id, row, column, first);
    UNROLLED(stage, STAGES - 1) {
        if (stage < steps) fetch(&cursor, ring + stage * STAGE_QUADS, a, b, p, id);
        END_STAGE();
    }
    float4 sums[ITEM_ROWS][ITEM_QUADS];
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] = 0.0f;
    int ready = 0, spent = (STAGES - 1) * STAGE_QUADS;
    ROLLED for (int step = 0; step < steps; step++) {
        AWAIT_STAGE();
        barrier(CLK_LOCAL_MEM_FENCE);
        if (step + STAGES - 1 < steps) fetch(&cursor, ring + spent, a, b, p, id);
        END_STAGE();
        multiply(sums, ring + ready + slice * (SLICE_DEPTH / 4),
                 ring + ready + ROWS * A_PITCH + slice * SLICE_DEPTH * B_PITCH, item);
        spent = ready;
        ready = ready == (STAGES - 1) * STAGE_QUADS ? 0 : ready + STAGE_QUADS;
    }

#if SLICES > 1
#define HANDED(slice, i, j) ring[(((slice - 1) * ITEM_ROWS + i) * ITEM_QUADS + j) * TEAM + item]
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) HANDED(slice, i, j) = sums[i][j];
    barrier(CLK_LOCAL_MEM_FENCE);
    if (slice > 0) return;
    for (int other = 1; other < SLICES; other++)
        UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS) sums[i][j] += HANDED(other, i, j);
#endif

    // Every load comes before the first store, so that all of them are in flight at once. Past an
    // edge they repeat the last row or quad, which needs no branch.
#define M(i) (row + ROW_OF(item, i))
#define N(j) (column + 4 * QUAD_OF(item, j))
    if (bias) UNROLLED(j, ITEM_QUADS) {
        const float4 shift = QUAD(bias, (int)inner * p.n + min(N(j), p.n - 4));
        UNROLLED(i, ITEM_ROWS) sums[i][j] += shift;
    }
    if (residual) UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
        sums[i][j] += QUAD(residual, (int)inner * p.residual_inner +
                                         min(M(i), p.m - 1) * p.residual_row + min(N(j), p.n - 4));
    out += (int)(outer * p.out_outer + inner * p.out_inner + split * p.out_split);
    UNROLLED(i, ITEM_ROWS) UNROLLED(j, ITEM_QUADS)
        if (M(i) < p.m && N(j) < p.n)
            SET_QUAD(out, M(i) * p.out_row + N(j), ACTIVATE(sums[i][j], activation));
}
