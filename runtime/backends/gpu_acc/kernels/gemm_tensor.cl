// The heart of gemm.cl on NVIDIA's tensor cores: mma.sync on tf32, through inline PTX.
//
// One instruction gives a warp a 16 x 8 block. Lane 4g + t supplies b's column g at depths t and
// t + 4, and receives columns 2t and 2t + 1 of rows g and g + 8. Which columns of the tile those
// stand for is ours to choose. Four instructions take the x, y, z and w of eight quads, ordered so
// that a lane both loads and stores whole quads, with no bank conflict.

#define WARP_ROWS (8 * ITEM_ROWS)
#define WARPS_ACROSS (COLUMNS / (4 * ITEM_COLUMNS))
#define FIRST_ROW(item) ((item) / 32 / WARPS_ACROSS * WARP_ROWS)
#define FIRST_QUAD(item) ((item) / 32 % WARPS_ACROSS * ITEM_COLUMNS)

#define ROW_OF(item, i) (FIRST_ROW(item) + (item) % 32 / 4 + 8 * (i))
#define QUAD_OF(item, j) (FIRST_QUAD(item) + (item) % 4 + 4 * (j))

// The cores cut a float down to ten bits, which would shrink every layer's result a little.
// This factor adds half of the last place, on average, in one instruction that keeps a NaN.
#define ROUNDED(x) ((x) * 1.000352f)

INLINE float4 load_block(__local const float4 *row) {
    uint x, y, z, w;
    PTX("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(x), "=r"(y), "=r"(z), "=r"(w)
        : "r"((uint)(size_t)row)
        : "memory");
    return (float4)(as_float(x), as_float(y), as_float(z), as_float(w));
}

#define MMA(upper, lower, a, near, far, part)                                                     \
    {                                                                                             \
        float c0 = (upper)[0].part, c1 = (upper)[1].part;                                         \
        float c2 = (lower)[0].part, c3 = (lower)[1].part;                                         \
        PTX("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 "                                 \
            "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                     \
            : "+f"(c0), "+f"(c1), "+f"(c2), "+f"(c3)                                              \
            : "r"(as_uint(a.x)), "r"(as_uint(a.y)), "r"(as_uint(a.z)), "r"(as_uint(a.w)),         \
              "r"(as_uint(near.part)), "r"(as_uint(far.part)));                                   \
        (upper)[0].part = c0, (upper)[1].part = c1, (lower)[0].part = c2, (lower)[1].part = c3;   \
    }

// `a` and `b` point at this slice's share of the depth.
INLINE void multiply(float4 sums[ITEM_ROWS][ITEM_QUADS], __local const float4 *a,
                     __local const float4 *b, int item) {
    const int lane = item % 32, g = lane / 4;
    a += (FIRST_ROW(item) + lane % 16) * A_PITCH + lane / 16;
    b += lane % 4 * B_PITCH + FIRST_QUAD(item) + g / 2 + g % 2 * 4;
    UNROLLED(step, SLICE_DEPTH / 8) {
        float4 left[ITEM_ROWS / 2];
        UNROLLED(i, ITEM_ROWS / 2) left[i] = ROUNDED(load_block(a + 16 * i * A_PITCH + 2 * step));
        UNROLLED(j, ITEM_QUADS / 2) {
            const float4 near = ROUNDED(b[8 * step * B_PITCH + 8 * j]);
            const float4 far = ROUNDED(b[(8 * step + 4) * B_PITCH + 8 * j]);
            UNROLLED(i, ITEM_ROWS / 2) {
                MMA(sums[2 * i] + 2 * j, sums[2 * i + 1] + 2 * j, left[i], near, far, x)
                MMA(sums[2 * i] + 2 * j, sums[2 * i + 1] + 2 * j, left[i], near, far, y)
                MMA(sums[2 * i] + 2 * j, sums[2 * i + 1] + 2 * j, left[i], near, far, z)
                MMA(sums[2 * i] + 2 * j, sums[2 * i + 1] + 2 * j, left[i], near, far, w)
            }
        }
    }
}
