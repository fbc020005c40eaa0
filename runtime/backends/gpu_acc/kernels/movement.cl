// Kernels that move elements of type T without looking at them.

// Also transposes, broadcasts, fills, and writes one part of a concatenation.
KERNEL copy(OUTPUT(T, out), INPUT(T, x), const Walk walk) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    out[out_at + at.s0] = x[x_at + at.s1];
}

KERNEL where(OUTPUT(T, out), INPUT(uchar, condition), INPUT(T, a), INPUT(T, b),
             const Walk walk) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    out[out_at + at.s0] = condition[condition_at + at.s1] ? a[a_at + at.s2] : b[b_at + at.s3];
}

// An index outside the axis reads nothing, and leaves `culprit` in `fault` for the host to report.
KERNEL gather(OUTPUT(T, out), INPUT(T, x), INPUT(long, indices), OUTPUT(int, fault),
              const Walk walk, const int length, const int step, const int culprit) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    const long given = indices[indices_at + at.s2], index = given < 0 ? given + length : given;
    const bool valid = index >= 0 && index < length;
    if (!valid) atomic_cmpxchg(fault + fault_at, 0, culprit);
    out[out_at + at.s0] = valid ? x[x_at + at.s1 + index * step] : 0;
}

// The axes that a pick indexes. Its indices lie `apart`.
typedef struct {
    int depth, apart, lengths[RANK], steps[RANK];
} Axes;

KERNEL gather_nd(OUTPUT(T, out), INPUT(T, x), INPUT(long, indices), OUTPUT(int, fault),
                 const Walk walk, const Axes axes, const int culprit) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    int from = at.s1;
    bool valid = true;
    UNROLLED(d, RANK) if (d < axes.depth) {
        const long given = indices[indices_at + at.s2 + d * axes.apart];
        const long index = given < 0 ? given + axes.lengths[d] : given;
        valid &= index >= 0 && index < axes.lengths[d];
        if (valid) from += index * axes.steps[d];
    }
    if (!valid) atomic_cmpxchg(fault + fault_at, 0, culprit);
    out[out_at + at.s0] = valid ? x[x_at + from] : 0;
}
