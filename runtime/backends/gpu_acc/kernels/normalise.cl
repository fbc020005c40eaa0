// Layer or RMS normalisation of rows that lie in quads, and that TEAM work-items can hold in
// registers, HELD quads each. It reads them once. reductions.cl has the kernel for any other row.

#define ID ((int)get_local_id(0))

INLINE float team_sum(float4 quad, __local float *values) {
    float sum = quad.x + quad.y + (quad.z + quad.w);
#ifdef AMPERE
    UNROLLED(bit, 5) if (1 << bit < TEAM) sum += from_lane_xor(sum, 1 << bit);
#define SUMMED 32
#else
#define SUMMED 1
#endif
#if TEAM > SUMMED
    values[ID] = sum;
    barrier(CLK_LOCAL_MEM_FENCE);
    sum = 0.0f;
    for (int i = 0; i < TEAM; i += SUMMED) sum += values[ID / TEAM * TEAM + i];
    barrier(CLK_LOCAL_MEM_FENCE);
#endif
    return sum;
}

GROUP_KERNEL(GROUP) normalise_quads(OUTPUT(OUT, out), INPUT(X, x), INPUT(float, scale),
                                    INPUT(float, bias), const Walk rows, const int length,
                                    const float epsilon, const int centres) {
    __local float values[GROUP];
    const int row = (uint)get_global_id(0) / TEAM;
    const int4 at = locate(rows, min(row, rows.size - 1));
    // Past the row's end, loads repeat its last quad. With no branch, all are in flight at once.
#define PLACE(i) (4 * (ID % TEAM + (i) * TEAM))
#define NEAREST(i) min(PLACE(i), length - 4)
#define OR_ZERO(i, value) (PLACE(i) < length ? (value) : (float4)(0.0f))
    float4 held[HELD], gains[HELD], shifts[HELD], sum = 0.0f, squares = 0.0f;
    UNROLLED(i, HELD) held[i] = QUAD(x, at.s1 + NEAREST(i));
    UNROLLED(i, HELD) gains[i] = QUAD(scale, at.s2 + NEAREST(i));
    UNROLLED(i, HELD) shifts[i] = bias ? QUAD(bias, at.s3 + NEAREST(i)) : (float4)(0.0f);
    UNROLLED(i, HELD) sum += OR_ZERO(i, held[i]);
    const float total = team_sum(sum, values), mean = centres ? quotient(total, length) : 0.0f;
    UNROLLED(i, HELD) held[i] = OR_ZERO(i, held[i] - mean), squares += held[i] * held[i];
    const float gain = rsqrt(team_sum(squares, values) * (1.0f / length) + epsilon);
    UNROLLED(i, HELD) if (PLACE(i) < length && row < rows.size)
        SET_QUAD(out, at.s0 + PLACE(i), held[i] * gain * gains[i] + shifts[i]);
}
