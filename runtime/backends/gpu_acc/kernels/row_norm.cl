// Lets a product of float16 on the tensor cores normalise the rows of `a` itself:
//
// ((a - mean) / deviation) @ b = (a @ b - mean * the sums of b's columns) / deviation
//
// The cores also add up each row and its squares, as the tiles pass through local memory. A
// work-group must therefore see all of k. An RMS norm has no column sums.

#define TWO_ONES 0x3c003c00u

// Eight rows and then eight rows of ones, times the same eight as columns. On the diagonal of the
// upper half are the rows' sums of squares, and in the lower half their sums.
typedef float4 Moments;

INLINE void start_moments(Moments moments[ITEM_ROWS], const Layout p, int item,
                          int column NORM_OPERANDS) {
    UNROLLED(i, ITEM_ROWS) moments[i] = 0.0f;
    if (column_sums && 8 * item < COLUMNS)
        PREFETCH(AT(column_sums, min(column + 8 * item, p.n - 4)));
}

INLINE void add_moments(Moments moments[ITEM_ROWS], __local const float4 *stage, int item) {
    const int lane = item % 32;
    uint4 words[ITEM_ROWS][DEPTH / 16];
    UNROLLED(i, ITEM_ROWS) UNROLLED(step, DEPTH / 16) {
        const int row = ROW_OF(item, i) - lane / 4 + lane % 8;
        words[i][step] = load_blocks(stage + A_SLOT(row, 4 * step + lane / 8));
    }
    UNROLLED(step, DEPTH / 8) UNROLLED(i, ITEM_ROWS) {
        const uint2 x = step % 2 ? words[i][step / 2].hi : words[i][step / 2].lo;
        moments[i] = multiply_add((uint4)(x.x, TWO_ONES, x.y, TWO_ONES), x, moments[i]);
    }
}

// Gives the four lanes of row g its column g, which lane 4g + g / 2 holds.
INLINE float diagonal(float2 pair, int lane) {
    float value = lane % 4 != lane / 8 ? 0.0f : lane & 4 ? pair.y : pair.x;
    value += from_lane_xor(value, 1);
    return value + from_lane_xor(value, 2);
}

INLINE void normalise_sums(float4 sums[ITEM_ROWS][ITEM_QUADS], Moments moments[ITEM_ROWS],
                           const Layout p, int item, int column NORM_OPERANDS) {
    float4 columns[ITEM_QUADS];
    UNROLLED(j, ITEM_QUADS) {
        const int n = min(column + 4 * QUAD_OF(item, j), p.n - 4);
        columns[j] = column_sums ? QUAD(column_sums, n) : (float4)(0.0f);
    }
    const float share = quick_reciprocal(p.k);
    UNROLLED(i, ITEM_ROWS) {
        const float total = diagonal(moments[i].hi, item % 32);
        const float squares = diagonal(moments[i].lo, item % 32);
        const float mean = column_sums ? share * total : 0.0f;
        const float gain = rsqrt(fmax(share * squares - mean * mean, 0.0f) + epsilon);
        UNROLLED(j, ITEM_QUADS) sums[i][j] = (sums[i][j] - mean * columns[j]) * gain;
    }
}

#if KEEPS_ROWS
INLINE float warp_sum(float4 quad) {
    float sum = quad.x + quad.y + (quad.z + quad.w);
    UNROLLED(bit, 5) sum += from_lane_xor(sum, 1 << bit);
    return sum;
}

// If other layers read the norm's result, further work-groups write it while the rest multiply.
// Each of their warps takes two rows, of at most 1024 elements.
INLINE void keep_rows(__global const IN *a, const Layout p, int warp,
                      int lane NORM_OPERANDS KEPT_OPERANDS) {
#define PLACE(j) (4 * (lane + 32 * (j)))
#define NEAREST(j) min(PLACE(j), p.k - 4)
#define OR_ZERO(j, value) (PLACE(j) < p.k ? (value) : (float4)(0.0f))
    UNROLLED(j, 4) {
        PREFETCH(AT(scale, min(8 * (lane + 32 * j), p.k - 4)));
        if (shift) PREFETCH(AT(shift, min(8 * (lane + 32 * j), p.k - 4)));
    }
    ROLLED for (int row = 2 * warp; row < min(2 * warp + 2, p.m); row++) {
        float4 held[8], sum = 0.0f, squares = 0.0f;
        UNROLLED(j, 8) held[j] = QUAD_AT(a + row * p.a_image + NEAREST(j));
        UNROLLED(j, 8) sum += OR_ZERO(j, held[j]);
        const float total = warp_sum(sum), mean = column_sums ? quotient(total, p.k) : 0.0f;
        UNROLLED(j, 8) held[j] = OR_ZERO(j, held[j] - mean), squares += held[j] * held[j];
        const float gain = rsqrt(warp_sum(squares) * quick_reciprocal(p.k) + epsilon);
        UNROLLED(j, 8) held[j] *= gain * QUAD(scale, NEAREST(j));
        if (shift) UNROLLED(j, 8) held[j] += QUAD(shift, NEAREST(j));
        UNROLLED(j, 8) if (PLACE(j) < p.k) SET_QUAD(kept, row * p.k + PLACE(j), held[j]);
    }
}
#endif
