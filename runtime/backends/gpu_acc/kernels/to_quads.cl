// Copies rows of `length` from type A into whole quads of type OUT, with zeros after their ends.
// The walk's third operand is the place in the row.

KERNEL copy_to_quads(OUTPUT(OUT, out), INPUT(A, x), const Walk walk, const int length,
                     const int step, const int whole_quads) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    float values[4];
    if (whole_quads && at.s2 < length) {
        SET_QUAD(out, at.s0, QUAD(x, at.s1));
        return;
    }
    UNROLLED(i, 4) values[i] = at.s2 + i < length ? VALUE(x, at.s1 + i * step) : 0.0f;
    SET_QUAD(out, at.s0, (float4)(values[0], values[1], values[2], values[3]));
}
