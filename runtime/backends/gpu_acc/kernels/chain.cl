// Applies up to LINKS cheap operations to the floats of `a` in turn, WIDTH at a time. A link's
// other operand is `b` or `c`. With no link, this converts between float32 and float16.

typedef struct {
    int op, takes_c;
} Link;

typedef struct {
    int length;
    Link links[LINKS];
} Chain;

// An operand is either in quads, or the same for all four.
#define OPERAND(tensor, index, in_quads)                                                          \
    (WIDTH == 4 && (in_quads) ? QUAD(tensor, index) : (float4)(VALUE(tensor, index)))

KERNEL chain(OUTPUT(OUT, out), INPUT(A, a), INPUT(B, b), INPUT(C, c), const Walk walk,
             const int4 in_quads, const Chain chain, const Activation activation) {
    if (get_global_id(0) >= walk.size) return;
    const int4 at = locate(walk, get_global_id(0));
    float4 x = OPERAND(a, at.s1, in_quads.s1);
    const float4 first = b ? OPERAND(b, at.s2, in_quads.s2) : (float4)(0.0f);
    const float4 second = c ? OPERAND(c, at.s3, in_quads.s3) : (float4)(0.0f);
    UNROLLED(i, LINKS) if (i < chain.length) {
        const float4 y = chain.links[i].takes_c ? second : first;
        switch (chain.links[i].op) {
        case LINK_ADD: x += y; break;
        case LINK_SUB: x -= y; break;
        case LINK_SUBFROM: x = y - x; break;
        case LINK_MUL: x *= y; break;
        default: x = ACTIVATE(x, activation);
        }
    }
    if (WIDTH == 4) SET_QUAD(out, at.s0, x);
    else SET_VALUE(out, at.s0, x.x);
}
