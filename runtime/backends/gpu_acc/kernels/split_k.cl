// The second launch of a split product: adds up [split, outer, inner, m, n], then the epilogue.

KERNEL join_splits(INPUT(float, parts), INPUT(float, bias), INPUT(float, gain),
                   INPUT(OUT, residual), OUTPUT(OUT, out), const Layout p,
                   const Activation activation) {
    const uint at = 4 * get_global_id(0), size = p.outer * p.inner * p.m * p.n;
    if (at >= size) return;
    const int n = at % p.n, m = at / p.n % p.m, matrix = at / p.n / p.m;
    const int inner = matrix % p.inner, outer = matrix / p.inner;
    float4 sum = bias ? QUAD(bias, inner * p.n + n) : (float4)(0.0f);
    _Pragma("unroll 4") for (int split = 0; split < p.splits; split++)
        sum += QUAD(parts, split * size + at);
    if (gain) sum *= QUAD(gain, inner * p.n + n);
    if (residual) sum += QUAD(residual, inner * p.residual_inner + m * p.residual_row + n);
    SET_QUAD(out, outer * p.out_outer + inner * p.out_inner + m * p.out_row + n,
             ACTIVATE(sum, activation));
}
