// Reductions, softmax and layer normalisation. A team of work-items shares each row.

// A work-group holds GROUP / size teams. Where rows lie side by side in memory, so do the
// work-items of different teams (`spacing` is then the number of teams, else 1).
typedef struct {
    int size, spacing;
} Team;

#define ID ((int)get_local_id(0))
#define MEMBER (ID / team.spacing % team.size)
#define ROW_IN_GROUP (ID / (team.spacing * team.size) + ID % team.spacing)
#define ROW ((int)get_group_id(0) * (GROUP / team.size) + ROW_IN_GROUP)
// Teams past the last row do nothing, but must still reach every barrier.
#define EACH(i, length) for (int i = MEMBER; i < (ROW < rows.size ? (length) : 0); i += team.size)

INLINE float neutral(int fold) {
    return fold == FOLD_MAX ? -INFINITY : fold == FOLD_MIN ? INFINITY : fold == FOLD_PRODUCT;
}

INLINE float folded(int fold, float a, float b) {
    switch (fold) {
    case FOLD_MAX: return a > b || a != a ? a : b;
    case FOLD_MIN: return a < b || a != a ? a : b;
    case FOLD_PRODUCT: return a * b;
    default: return a + b;
    }
}

// Gives every member the fold of the whole team's values.
INLINE float shared_fold(int fold, float value, __local float *values, const Team team) {
    const int leader = ID - MEMBER * team.spacing;
    const int gatherers = min(team.size, 8);
    values[ID] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (MEMBER < gatherers) {
        for (int i = MEMBER + gatherers; i < team.size; i += gatherers)
            value = folded(fold, value, values[leader + i * team.spacing]);
        values[ID] = value;
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    value = values[leader];
    for (int i = 1; i < gatherers; i++)
        value = folded(fold, value, values[leader + i * team.spacing]);
    barrier(CLK_LOCAL_MEM_FENCE);
    return value;
}

// out = fold(x ^ power) / count, or its root. A power of 1 takes |x|, and 0 takes x itself.
KERNEL(GROUP) reduce(OUTPUT(float, out), INPUT(float, x), const Walk rows, const Team team,
                     const Walk row, const int fold, const int power, const int takes_root,
                     const float count) {
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
    float result = neutral(fold);
    EACH(i, row.size) {
        const float value = x[x_at + at.s1 + locate(row, i).s0];
        result = folded(fold, result, power == 2 ? value * value : power ? fabs(value) : value);
    }
    result = quotient(shared_fold(fold, result, values, team), count);
    if (MEMBER == 0 && ROW < rows.size) out[out_at + at.s0] = takes_root ? root(result) : result;
}

// softmax(scale * x + mask). `steps` are the strides of out, x and mask along the row.
KERNEL(GROUP) softmax(OUTPUT(float, out), INPUT(float, x), INPUT(float, mask), const Walk rows,
                      const Team team, const int length, const int4 steps, const float scale,
                      const float hides_below, const int logarithm, const int zero_masked_rows) {
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
    out += out_at + at.s0;
    // Scores are stored, not computed again: a multiply-add fused in only one of two places would
    // make the largest differ from itself.
    float largest = -INFINITY, ones = 0.0f, rest = 0.0f;
    EACH(i, length) {
        const float shift = mask ? mask[mask_at + at.s2 + i * steps.s2] : 0.0f;
        const float sum = scale * x[x_at + at.s1 + i * steps.s1] + shift;
        const float score = shift < hides_below ? shift : sum;
        out[i * steps.s0] = score;
        largest = fmax(largest, score);
    }
    largest = shared_fold(FOLD_MAX, largest, values, team);
    // The largest terms are 1. Counted apart, they do not swamp the rest before the logarithm.
    EACH(i, length) {
        const float score = out[i * steps.s0] - largest;
        ones += score == 0.0f;
        rest += score == 0.0f ? 0.0f : exp(score);
    }
    ones = shared_fold(FOLD_SUM, ones, values, team);
    rest = shared_fold(FOLD_SUM, rest, values, team) + (ones - 1.0f);
    const float whole = logarithm ? log1p(rest) : 1.0f + rest;
    EACH(i, length) {
        const float score = out[i * steps.s0] - largest;
        const float share = logarithm ? score - whole : exp(score) / whole;
        out[i * steps.s0] = zero_masked_rows && isnan(share) ? 0.0f : share;
    }
}

// `steps` are the strides of out, x, scale and bias along the row.
KERNEL(GROUP) normalise(OUTPUT(float, out), INPUT(float, x), INPUT(float, scale),
                        INPUT(float, bias), const Walk rows, const Team team, const int length,
                        const int4 steps, const float epsilon) {
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
    x += x_at + at.s1;
    float sum = 0.0f, squares = 0.0f;
    EACH(i, length) sum += x[i * steps.s1];
    const float mean = shared_fold(FOLD_SUM, sum, values, team) / length;
    EACH(i, length) squares += (x[i * steps.s1] - mean) * (x[i * steps.s1] - mean);
    const float gain = 1.0f / sqrt(shared_fold(FOLD_SUM, squares, values, team) / length + epsilon);
    EACH(i, length) {
        const float shift = bias ? bias[bias_at + at.s3 + i * steps.s3] : 0.0f;
        out[out_at + at.s0 + i * steps.s0] =
            (x[i * steps.s1] - mean) * gain * scale[scale_at + at.s2 + i * steps.s2] + shift;
    }
}
