// Attention on NVIDIA's tensor cores. Each warp keeps 16 queries, their scores and their results
// in registers. The values are fetched while the scores are computed, and the next keys while the
// values are summed. Queries and keys are HEAD_QUADS long and values VALUE_QUADS, of 16 bytes.

#define PER_QUAD (HALVES ? 8 : 4)
#define HEAD_STEPS ((HEAD_QUADS + 1) / 2)
#define VALUE_STEPS ((VALUE_QUADS + 1) / 2)
#define VALUE_BLOCKS (VALUE_STEPS * PER_QUAD / 4)

// Starts to fill a tile from the key `first` on, with zeros after the last key and quad.
#define FETCH(tile, steps, quads, tensor, first)                                                  \
    UNROLLED(pass, (KEYS * 2 * steps + GROUP - 1) / GROUP) {                                      \
        const int line = (id + pass * GROUP) / (2 * steps);                                       \
        const int quad = (id + pass * GROUP) % (2 * steps);                                       \
        if (KEYS * 2 * steps % GROUP == 0 || line < KEYS)                                         \
            fetch_quad(&tile[line][quad], AT(tensor, 0),                                          \
                       (first + line) * tensor##_steps.s2 + PER_QUAD * quad,                      \
                       first + line < n && quad < quads);                                         \
    }                                                                                             \
    END_COPIES()

// A float4 of sums is two columns of the lane's upper row, then two of its lower row.
#define BY_ROW(pair) (pair).xxyy

INLINE float2 from_lanes_xor(float2 pair, int gap) {
    return (float2)(from_lane_xor(pair.x, gap), from_lane_xor(pair.y, gap));
}

GROUP_KERNEL(GROUP) attention(ATTENTION_OPERANDS) {
    // Odd pitches avoid bank conflicts.
    __local float4 keys[KEYS][2 * HEAD_STEPS + 1], values[KEYS][2 * VALUE_STEPS + 1];
    const int id = get_local_id(0) & (GROUP - 1), lane = id % 32, g = lane / 4, t = lane % 4;
    FIND_HEAD();
    const int upper = first_row + id / 32 * 16 + g, lower = upper + 8;
    FETCH(keys, HEAD_STEPS, HEAD_QUADS, k, 0);

    uint4 query[HEAD_STEPS];
#define WORD(row, quad)                                                                           \
    (quad < HEAD_QUADS                                                                            \
         ? ((__global const uint *)AT(q, min(row, m - 1) * q_steps.s2))[4 * (quad) + t]           \
         : 0)
    UNROLLED(d, HEAD_STEPS)
        query[d] = rounded((uint4)(WORD(upper, 2 * d), WORD(lower, 2 * d), WORD(upper, 2 * d + 1),
                                   WORD(lower, 2 * d + 1)));
    float4 sums[VALUE_BLOCKS];
    UNROLLED(e, VALUE_BLOCKS) sums[e] = 0.0f;
    float2 largest = -INFINITY, total = 0.0f;

    ROLLED for (int first = 0; first < end; first += KEYS) {
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(values, VALUE_STEPS, VALUE_QUADS, v, first);
        float4 scores[KEYS / 8];
        UNROLLED(j, KEYS / 8) scores[j] = 0.0f;
        UNROLLED(d, HEAD_STEPS) UNROLLED(j, KEYS / 16) {
            const uint4 key =
                rounded(load_blocks(&keys[16 * j + lane / 16 * 8 + lane % 8][2 * d + lane / 8 % 2]));
            scores[2 * j] = multiply_add(query[d], key.lo, scores[2 * j]);
            scores[2 * j + 1] = multiply_add(query[d], key.hi, scores[2 * j + 1]);
        }
        AWAIT_COPIES(0);
        barrier(CLK_LOCAL_MEM_FENCE);
        if (first + KEYS < end) {
            FETCH(keys, HEAD_STEPS, HEAD_QUADS, k, first + KEYS);
        }

#define KEY(j) (first + 8 * (j) + 2 * t)
#define EACH_SCORE(action)                                                                        \
    UNROLLED(j, KEYS / 8) scores[j] = (float4)(                                                   \
        action(scores[j].x, upper, KEY(j)), action(scores[j].y, upper, KEY(j) + 1),               \
        action(scores[j].z, lower, KEY(j)), action(scores[j].w, lower, KEY(j) + 1))
#define ADD_MASK(score, row, key) masked(score, MASK_AT(row, key), hides_below)
#define ADD_SHARED_MASK(score, row, key) masked(score, MASK_AT(0, key), hides_below)
#define HIDE_UNSEEN(score, row, key) IS_SEEN(row, key) ? score : -INFINITY
        UNROLLED(j, KEYS / 8) scores[j] *= scale;
        if (mask && mask_steps.s2) EACH_SCORE(ADD_MASK);
        else if (mask) EACH_SCORE(ADD_SHARED_MASK);
        if (!IS_SEEN(first_row, first + KEYS - 1)) EACH_SCORE(HIDE_UNSEEN);

        float2 top = largest;
        UNROLLED(j, KEYS / 8) top = fmax(top, fmax(scores[j].even, scores[j].odd));
        top = fmax(top, from_lanes_xor(top, 1));
        top = fmax(top, from_lanes_xor(top, 2));
        const float2 base = (float2)(anchor(top.x), anchor(top.y)), shrink = EXP(largest - base);
        largest = top, total *= shrink;
        UNROLLED(e, VALUE_BLOCKS) sums[e] *= BY_ROW(shrink);
        UNROLLED(j, KEYS / 8) {
            scores[j] = EXP(scores[j] - BY_ROW(base));
            total += scores[j].even + scores[j].odd;
        }

#if HALVES
        UNROLLED(j, KEYS / 16) {
            const uint4 weights =
                (uint4)(narrowed_quad(scores[2 * j]), narrowed_quad(scores[2 * j + 1]));
            UNROLLED(e, VALUE_STEPS) {
                const uint4 value =
                    load_transposed_blocks(&values[16 * j + lane % 16][2 * e + lane / 16]);
                sums[2 * e] = multiply_add(weights, value.lo, sums[2 * e]);
                sums[2 * e + 1] = multiply_add(weights, value.hi, sums[2 * e + 1]);
            }
        }
#else
        // The lane has the weights of keys 2t and 2t + 1, so those stand for depths t and t + 4.
#define FLOAT_OF(key, column) ((__local const float *)values[key])[column]
        UNROLLED(j, KEYS / 8) {
            const uint4 weights = rounded(as_uint4(scores[j].xzyw));
            UNROLLED(e, VALUE_BLOCKS) {
                const float2 value = (float2)(FLOAT_OF(8 * j + 2 * t, 8 * e + g),
                                              FLOAT_OF(8 * j + 2 * t + 1, 8 * e + g));
                sums[e] = multiply_add(weights, as_uint2(value * ROUNDING_FACTOR), sums[e]);
            }
        }
#endif
    }

    AWAIT_COPIES(0);
    total += from_lanes_xor(total, 1);
    total += from_lanes_xor(total, 2);
    const float2 share = 1.0f / total;
#define STORE(row, pair, part)                                                                    \
    if (row < m && 8 * e + 2 * t < VALUE_QUADS * PER_QUAD) {                                      \
        const bool zero = zero_masked_rows && !(total.part > 0.0f);                               \
        const float2 result = zero ? (float2)(0.0f) : pair * share.part;                          \
        __global T *const to = AT(out, row * out_steps.s2 + 8 * e + 2 * t);                       \
        if (HALVES) *(__global uint *)to = narrowed_pair(result.x, result.y);                     \
        else *(__global float2 *)to = result;                                                     \
    }
    UNROLLED(e, VALUE_BLOCKS) {
        STORE(upper, sums[e].lo, x)
        STORE(lower, sums[e].hi, y)
    }
}
