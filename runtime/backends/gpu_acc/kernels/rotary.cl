// Rotary position embedding. The walk covers the first half of the last axis, and each tensor's
// second half lies `apart` from it.

KERNEL rotary(OUTPUT(OUT, out), INPUT(X, x), INPUT(TABLE, cosine), INPUT(TABLE, sine),
              const Walk walk, const int4 apart) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0)), far = at + apart;
    const float first = VALUE(x, at.s1), second = VALUE(x, far.s1);
    SET_VALUE(out, at.s0, first * VALUE(cosine, at.s2) - second * VALUE(sine, at.s3));
    SET_VALUE(out, far.s0, second * VALUE(cosine, far.s2) + first * VALUE(sine, far.s3));
}
