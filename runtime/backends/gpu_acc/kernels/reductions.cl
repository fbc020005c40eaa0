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
#ifdef AMPERE
    if (team.size <= 32 && team.spacing == 1) {
        for (int gap = 1; gap < team.size; gap *= 2)
            value = folded(fold, value, from_lane_xor(value, gap));
        return value;
    }
#endif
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
GROUP_KERNEL(GROUP) reduce(OUTPUT(OUT, out), INPUT(X, x), const Walk rows, const Team team,
                           const Walk row, const int fold, const int power, const int takes_root,
                           const int count) {
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
    float result = neutral(fold);
    EACH(i, row.size) {
        const float value = VALUE(x, at.s1 + locate(row, i).s0);
        result = folded(fold, result, power == 2 ? value * value : power ? fabs(value) : value);
    }
    result = quotient(shared_fold(fold, result, values, team), count);
    if (MEMBER == 0 && ROW < rows.size) SET_VALUE(out, at.s0, takes_root ? root(result) : result);
}

// softmax(scale * x + mask). `steps` are the strides of out, x and mask along the row.
GROUP_KERNEL(GROUP) softmax(OUTPUT(float, out), INPUT(X, x), INPUT(float, mask), const Walk rows,
                            const Team team, const int length, const int4 steps, const float scale,
                            const float hides_below, const int logarithm,
                            const int zero_masked_rows) {
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
    out += out_at + at.s0;
    // Scores are stored, not computed again: a multiply-add fused in only one of two places would
    // make the largest differ from itself.
    float largest = -INFINITY, ones = 0.0f, rest = 0.0f;
    EACH(i, length) {
        const float shift = mask ? mask[mask_at + at.s2 + i * steps.s2] : 0.0f;
        const float sum = scale * VALUE(x, at.s1 + i * steps.s1) + shift;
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

// Layer normalisation, or without `centres` RMS normalisation. `steps` are the strides of out, x,
// scale and bias along the row.
GROUP_KERNEL(GROUP) normalise(OUTPUT(OUT, out), INPUT(X, x), INPUT(float, scale),
                              INPUT(float, bias), const Walk rows, const Team team,
                              const int length, const int4 steps, const float epsilon,
                              const int centres) {
#define MEAN(sum) quotient(shared_fold(FOLD_SUM, sum, values, team), length)
    __local float values[GROUP];
    const int4 at = locate(rows, min(ROW, rows.size - 1));
#define ELEMENT(i) VALUE(x, at.s1 + (i) * steps.s1)
    float sum = 0.0f, squares = 0.0f;
    if (centres) EACH(i, length) sum += ELEMENT(i);
    const float mean = MEAN(sum);
    EACH(i, length) squares += (ELEMENT(i) - mean) * (ELEMENT(i) - mean);
    const float gain = 1.0f / sqrt(MEAN(squares) + epsilon);
    EACH(i, length) {
        const float shift = bias ? VALUE(bias, at.s3 + i * steps.s3) : 0.0f;
        SET_VALUE(out, at.s0 + i * steps.s0,
                  (ELEMENT(i) - mean) * gain * VALUE(scale, at.s2 + i * steps.s2) + shift);
    }
}
