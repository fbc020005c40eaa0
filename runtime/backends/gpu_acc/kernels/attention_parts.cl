// What the two attention kernels share. Each computes softmax(scale * q @ k + mask) @ v in one
// launch, with no matrix of scores in memory: a work-group owns QUERIES rows, walks along the keys
// KEYS at a time, and rescales a row's result whenever it meets a larger score.
//
// The `steps` are the strides of each tensor's outer, head and row axes, and for the mask also of
// its keys. `sharing` heads of queries read the same keys and values. Query i may see the keys up
// to i + `horizon`.
#define ATTENTION_OPERANDS                                                                        \
    OUTPUT(OUT, out), INPUT(Q, q), INPUT(T, k), INPUT(T, v), INPUT(float, mask),                  \
        const int4 out_steps, const int4 q_steps, const int4 k_steps, const int4 v_steps,         \
        const int4 mask_steps, const int heads, const int sharing, const int m, const int n,      \
        const int horizon, const float scale, const float hides_below, const int zero_masked_rows

// Moves every tensor to this work-group's head, and finds its first row and the end of its keys.
#define FIND_HEAD()                                                                               \
    const uint group = get_group_id(0), down = (m + QUERIES - 1) / QUERIES;                       \
    const int outer = group / down / heads, head = group / down % heads;                          \
    const int first_row = group % down * QUERIES, end = min(n, first_row + QUERIES + horizon);    \
    const int mask_start = outer * mask_steps.s0 + head * mask_steps.s1;                          \
    out += outer * out_steps.s0 + head * out_steps.s1;                                            \
    q += outer * q_steps.s0 + head * q_steps.s1;                                                  \
    k += outer * k_steps.s0 + head / sharing * k_steps.s1;                                        \
    v += outer * v_steps.s0 + head / sharing * v_steps.s1

#define MASK_INDEX(row, key)                                                                      \
    (mask_start + min(row, m - 1) * mask_steps.s2 + min(key, n - 1) * mask_steps.s3)
#define MASK_AT(row, key) VALUE(mask, MASK_INDEX(row, key))
#define IS_SEEN(row, key) ((key) < min(n, (row) + horizon + 1))

INLINE float masked(float score, float shift, float hides_below) {
    return shift < hides_below ? shift : score + shift;
}

// Scores are taken relative to this, which must be finite even while every key is masked.
INLINE float anchor(float largest) { return largest == -INFINITY ? 0.0f : largest; }

#ifdef AMPERE
#define EXP(x) quick_exp2((x) * M_LOG2E_F)
#else
#define EXP exp
#endif
