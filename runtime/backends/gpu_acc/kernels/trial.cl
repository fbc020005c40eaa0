// What the tuner needs to judge a candidate without moving its operands to the host.

// Values spread over [-1, 1) that depend only on their index and the seed. Seed -1 is zeros.
KERNEL scramble(OUTPUT(IN, out), const int size, const int seed) {
    const uint at = 4 * get_global_id(0);
    if (at >= size) return;
    uint4 bits = (at + (uint4)(0, 1, 2, 3)) * 0x9e3779b1u + (uint)seed * 0x632be5abu;
    bits = (bits ^ bits >> 16) * 0x85ebca6bu;
    bits = (bits ^ bits >> 13) * 0xc2b2ae35u;
    SET_QUAD(out, at, seed < 0 ? (float4)(0.0f) : convert_float4(bits >> 8) * 0x1p-23f - 1.0f);
}

// The product as its definition reads, sharing no code with the candidates.
KERNEL plain_product(INPUT(IN, a), INPUT(IN, b), INPUT(float, bias), INPUT(IN, residual),
                     OUTPUT(float, out), const Layout p, const int2 b_shape,
                     const int2 b_steps) {
    const uint at = 4 * get_global_id(0);
    if (at >= p.outer * p.inner * p.m * p.n) return;
    const int n = at % p.n, m = at / p.n % p.m, matrix = at / p.n / p.m;
    const int inner = matrix % p.inner, outer = matrix / p.inner;
    const int pixels = p.out_height * p.out_width;
    a += outer * p.a_outer + inner * p.a_inner + m / pixels * p.a_image;
    b += outer * p.b_outer + inner * p.b_inner;
    float4 sum = QUAD(bias, inner * p.n + n);
    if (residual) sum += QUAD(residual, inner * p.residual_inner + m * p.residual_row + n);
    for (int tap = 0; tap < p.k / p.channels; tap++) {
        const int tap_y = tap / p.kernel_width, tap_x = tap % p.kernel_width;
        const int y = m % pixels / p.out_width * p.stride_y - p.top + tap_y * p.dilation_y;
        const int x = m % p.out_width * p.stride_x - p.left + tap_x * p.dilation_x;
        if (y < 0 || y >= p.height || x < 0 || x >= p.width) continue;
        for (int c = 0; c < min(p.channels, b_shape.s0); c++) {
            float row[4];
            UNROLLED(j, 4) {
                const int index = (tap * p.channels + c) * b_steps.s0 + (n + j) * b_steps.s1;
                row[j] = n + j < b_shape.s1 ? VALUE(b, index) : 0.0f;
            }
            sum += VALUE(a, y * p.a_y + x * p.a_x + c) * vload4(0, row);
        }
    }
    SET_QUAD(out, outer * p.out_outer + inner * p.out_inner + m * p.out_row + n, sum);
}

// Raises `wrong` if any value is off, and leaves NaNs, so that the next candidate must write all.
KERNEL compare(OUTPUT(IN, got), INPUT(float, expected), OUTPUT(int, wrong),
               const int size, const float tolerance) {
    const uint at = 4 * get_global_id(0);
    if (at >= size) return;
    if (!all(fabs(QUAD(got, at) - QUAD(expected, at)) <= tolerance)) atomic_or(wrong + wrong_at, 1);
    SET_QUAD(got, at, (float4)(NAN));
}
