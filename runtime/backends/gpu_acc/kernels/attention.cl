// softmax(scale * q @ k + mask) @ v in one launch, with no matrix of scores in memory.
//
// A work-item keeps one query and its result in registers, and rescales the result whenever it
// meets a larger score. The queries of a group read the same keys together, and its TEAMS share
// the keys out. Queries and keys are HEAD_QUADS long, values VALUE_QUADS.

#define TEAMS (GROUP / QUERIES)
#define KEYS_AT_ONCE 4

// The strides of each tensor's outer, inner and row axes. The mask's fourth is that of its keys.
#define START(strides) (outer * strides.s0 + inner * strides.s1)

// Scores are taken relative to this, which must be finite even while every key is masked.
INLINE float anchor(float largest) { return largest == -INFINITY ? 0.0f : largest; }

KERNEL(GROUP) attention(OUTPUT(float, out), INPUT(float, q), INPUT(float, k), INPUT(float, v),
                        INPUT(float, mask), const int4 out_steps, const int4 q_steps,
                        const int4 k_steps, const int4 v_steps, const int4 mask_steps,
                        const int heads, const int m, const int n, const float scale,
                        const float hides_below, const int zero_masked_rows) {
    __local float largests[TEAMS][QUERIES], totals[TEAMS][QUERIES];
    __local float4 handed[VALUE_QUADS][QUERIES];
    const int lane = get_local_id(0) % QUERIES, team = get_local_id(0) / QUERIES;
    const uint group = get_group_id(0), down = (m + QUERIES - 1) / QUERIES;
    const int outer = group / down / heads, inner = group / down % heads;
    const int wanted = group % down * QUERIES + lane, row = min(wanted, m - 1);

    float4 query[HEAD_QUADS], sums[VALUE_QUADS];
    UNROLLED(d, HEAD_QUADS) query[d] = QUAD(q, START(q_steps) + row * q_steps.s2 + 4 * d);
    UNROLLED(e, VALUE_QUADS) sums[e] = 0.0f;
    float largest = -INFINITY, total = 0.0f;
    const long mask_row = mask_at + START(mask_steps) + row * mask_steps.s2;
    k += START(k_steps), v += START(v_steps);
    for (int first = team * KEYS_AT_ONCE; first < n; first += TEAMS * KEYS_AT_ONCE) {
        float scores[KEYS_AT_ONCE];
        const float before = largest;
        UNROLLED(i, KEYS_AT_ONCE) {
            const int key = min(first + i, n - 1);
            __global const float *const from = k + k_at + key * k_steps.s2;
            float4 dots = 0.0f;
            UNROLLED(d, HEAD_QUADS) dots += query[d] * ((__global const float4 *)from)[d];
            float score = scale * (dots.x + dots.y + dots.z + dots.w);
            if (mask) {
                const float shift = mask[mask_row + key * mask_steps.s3];
                score = shift < hides_below ? shift : score + shift;
            }
            scores[i] = first + i < n ? score : -INFINITY;
            largest = fmax(largest, scores[i]);
        }
        const float shrink = exp(before - anchor(largest));
        total *= shrink;
        UNROLLED(e, VALUE_QUADS) sums[e] *= shrink;
        UNROLLED(i, KEYS_AT_ONCE) {
            __global const float *const from = v + v_at + min(first + i, n - 1) * v_steps.s2;
            const float weight = exp(scores[i] - anchor(largest));
            total += weight;
            UNROLLED(e, VALUE_QUADS) sums[e] += weight * ((__global const float4 *)from)[e];
        }
    }

    largests[team][lane] = largest, totals[team][lane] = total;
    barrier(CLK_LOCAL_MEM_FENCE);
    float top = -INFINITY, whole = 0.0f;
    UNROLLED(t, TEAMS) top = fmax(top, largests[t][lane]);
    UNROLLED(t, TEAMS) whole += totals[t][lane] * exp(largests[t][lane] - anchor(top));
    const float share = exp(largest - anchor(top)) / whole;
    for (int turn = 0; turn < TEAMS; turn++) {
        if (team == turn) UNROLLED(e, VALUE_QUADS)
            handed[e][lane] = share * sums[e] + (turn ? handed[e][lane] : (float4)(0.0f));
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    const bool zero = zero_masked_rows && !(whole > 0.0f);
    for (int e = team; e < VALUE_QUADS && wanted < m; e += TEAMS)
        SET_QUAD(out, START(out_steps) + row * out_steps.s2 + 4 * e,
                 zero ? (float4)(0.0f) : handed[e][lane]);
}
