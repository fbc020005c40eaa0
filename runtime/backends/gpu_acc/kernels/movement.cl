// Kernels that move elements of type T without looking at them.

// Also transposes, broadcasts, fills, and writes one part of a concatenation.
KERNEL(GROUP) copy(OUTPUT(T, out), INPUT(T, x), const Walk walk) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    out[out_at + at.s0] = x[x_at + at.s1];
}

// Copies rows of `length` into whole quads, with zeros after their ends. The walk's third
// operand is the place in the row.
KERNEL(GROUP) copy_to_quads(OUTPUT(T, out), INPUT(T, x), const Walk walk, const int length,
                            const int step) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    T values[4];
    UNROLLED(i, 4) values[i] = at.s2 + i < length ? x[x_at + at.s1 + i * step] : 0;
    *(__global T4 *)(out + out_at + at.s0) = (T4)(values[0], values[1], values[2], values[3]);
}

KERNEL(GROUP) where(OUTPUT(T, out), INPUT(uchar, condition), INPUT(T, a), INPUT(T, b),
                    const Walk walk) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    out[out_at + at.s0] = condition[condition_at + at.s1] ? a[a_at + at.s2] : b[b_at + at.s3];
}

// An index outside the axis reads nothing, and leaves `culprit` in `fault` for the host to report.
KERNEL(GROUP) gather(OUTPUT(T, out), INPUT(T, x), INPUT(long, indices), OUTPUT(int, fault),
                     const Walk walk, const int length, const int step, const int culprit) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    const long given = indices[indices_at + at.s2], index = given < 0 ? given + length : given;
    const bool valid = index >= 0 && index < length;
    if (!valid) atomic_cmpxchg(fault + fault_at, 0, culprit);
    out[out_at + at.s0] = valid ? x[x_at + at.s1 + index * step] : 0;
}
