// Attention on NVIDIA's tensor cores. Each warp keeps BLOCKS blocks of 16 queries, their scores and
// their results in registers, while keys and values pass through STAGES tiles of local memory.
// Queries and keys are HEAD_QUADS long and values VALUE_QUADS, of 16 bytes.
//
// With few queries, SLICES warps have the same ones, and each takes a share of every tile.
// MASK is 0 for none, 1 for one that is the same for every query, and else 2.

#define PER_QUAD (HALVES ? 8 : 4)
#define HEAD_STEPS ((HEAD_QUADS + 1) / 2)
#define VALUE_STEPS ((VALUE_QUADS + 1) / 2)
#define VALUE_BLOCKS (VALUE_STEPS * PER_QUAD / 4)
#define OWN_KEYS (KEYS / SLICES)
#define BLOCKS (QUERIES * SLICES * 2 / GROUP)

// A line is a key and then its value. An odd pitch avoids bank conflicts.
#define VALUE_AT (2 * HEAD_STEPS)
#define PITCH (VALUE_AT + 2 * VALUE_STEPS + 1)
// At the end, the tiles' memory takes the slices' results.
#define TILE_QUADS (STAGES * KEYS * PITCH)
#define HANDED_QUADS (32 * (SLICES - 1) * (VALUE_BLOCKS + 1))

// Starts to fill one part of each line from the key `first` on, with zeros after the last.
#define FETCH_PART(start, steps, quads, tensor, first)                                            \
    UNROLLED(pass, (KEYS * 2 * steps + GROUP - 1) / GROUP) {                                      \
        const int line = (uint)(id + pass * GROUP) / (2 * steps);                                 \
        const int quad = (uint)(id + pass * GROUP) % (2 * steps);                                 \
        if (KEYS * 2 * steps % GROUP == 0 || line < KEYS)                                         \
            fetch_quad(TILE(first) + line * PITCH + start + quad,                                 \
                       AT(tensor, (first + line) * tensor##_steps.s2 + PER_QUAD * quad),          \
                       first + line < n && quad < quads);                                         \
    }
#define TILE(first) (tiles + (uint)(first) / KEYS % STAGES * (KEYS * PITCH))
#define FETCH(first)                                                                              \
    if (first < end) {                                                                            \
        FETCH_PART(0, HEAD_STEPS, HEAD_QUADS, k, first)                                           \
        FETCH_PART(VALUE_AT, VALUE_STEPS, VALUE_QUADS, v, first)                                  \
    }                                                                                             \
    END_COPIES()

// A float4 of sums is two columns of the lane's upper row, then two of its lower row.
#define BY_ROW(pair) (pair).xxyy

// What a lane knows of its two rows of one block.
typedef struct {
    float4 sums[VALUE_BLOCKS];
    float2 largest, total;
} Rows;

INLINE float2 from_lanes_xor(float2 pair, int gap) {
    return (float2)(from_lane_xor(pair.x, gap), from_lane_xor(pair.y, gap));
}

INLINE float2 exp_pair(float2 x) { return (float2)(EXP(x.x), EXP(x.y)); }

// Rescales the rows for a larger score. Returns what further scores are taken relative to.
INLINE float2 raise_to(Rows *rows, float2 top) {
    const float2 base = (float2)(anchor(top.x), anchor(top.y));
    const float2 shrink = exp_pair(rows->largest - base);
    rows->largest = top, rows->total *= shrink;
    UNROLLED(e, VALUE_BLOCKS) rows->sums[e] *= BY_ROW(shrink);
    return base;
}

INLINE void scores_to_weights(Rows *rows, float4 scores[OWN_KEYS / 8]) {
    float2 top = rows->largest;
    UNROLLED(j, OWN_KEYS / 8) top = fmax(top, fmax(scores[j].even, scores[j].odd));
    top = fmax(top, from_lanes_xor(top, 1));
    const float2 base = raise_to(rows, fmax(top, from_lanes_xor(top, 2)));
    UNROLLED(j, OWN_KEYS / 8) {
        scores[j] = (float4)(exp_pair(scores[j].lo - base.x), exp_pair(scores[j].hi - base.y));
        rows->total += scores[j].even + scores[j].odd;
    }
}

INLINE void add_values(Rows rows[BLOCKS], float4 weights[BLOCKS][OWN_KEYS / 8],
                       __local const float4 *values, int lane) {
#if HALVES
    UNROLLED(j, OWN_KEYS / 16) UNROLLED(e, VALUE_STEPS) {
        const uint4 value =
            load_transposed_blocks(values + (16 * j + lane % 16) * PITCH + 2 * e + lane / 16);
        UNROLLED(i, BLOCKS) {
            const uint4 left =
                (uint4)(narrowed_quad(weights[i][2 * j]), narrowed_quad(weights[i][2 * j + 1]));
            rows[i].sums[2 * e] = multiply_add(left, value.lo, rows[i].sums[2 * e]);
            rows[i].sums[2 * e + 1] = multiply_add(left, value.hi, rows[i].sums[2 * e + 1]);
        }
    }
#else
    // The lane has the weights of keys 2t and 2t + 1, so those stand for depths t and t + 4.
    __local const float *const from = (__local const float *)(values + lane % 4 * 2 * PITCH);
    UNROLLED(j, OWN_KEYS / 8) UNROLLED(e, VALUE_BLOCKS) {
        const int at = 32 * j * PITCH + 8 * e + lane / 4;
        const uint2 value = as_uint2((float2)(from[at], from[at + 4 * PITCH]) * ROUNDING_FACTOR);
        UNROLLED(i, BLOCKS)
            rows[i].sums[e] =
                multiply_add(rounded(as_uint4(weights[i][j].xzyw)), value, rows[i].sums[e]);
    }
#endif
}

// Leaves the first slice with the rows of all.
INLINE void join_slices(Rows *rows, __local float4 *handed, int slice, int lane) {
#define HANDED(slice, e) handed[((slice - 1) * (VALUE_BLOCKS + 1) + e) * 32 + lane]
    if (slice) {
        UNROLLED(e, VALUE_BLOCKS) HANDED(slice, e) = rows->sums[e];
        HANDED(slice, VALUE_BLOCKS) = (float4)(rows->largest, rows->total);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    if (!slice) ROLLED for (int other = 1; other < SLICES; other++) {
        const float4 theirs = HANDED(other, VALUE_BLOCKS);
        const float2 weight = exp_pair(theirs.lo - raise_to(rows, fmax(rows->largest, theirs.lo)));
        rows->total += theirs.hi * weight;
        UNROLLED(e, VALUE_BLOCKS) rows->sums[e] += HANDED(other, e) * BY_ROW(weight);
    }
}

GROUP_KERNEL(GROUP) attention(ATTENTION_OPERANDS) {
    __local float4 tiles[TILE_QUADS > HANDED_QUADS ? TILE_QUADS : HANDED_QUADS];
    const int id = get_local_id(0) & (GROUP - 1), lane = id % 32, t = lane % 4;
    FIND_HEAD();
    const int slice = id / 32 % SLICES, own = slice * OWN_KEYS;
    const int warp_row = first_row + id / 32 / SLICES * 16 * BLOCKS;
#define UPPER(i) (warp_row + 16 * (i) + lane / 4)
#define LOWER(i) (UPPER(i) + 8)
    ROLLED for (int first = 0; first < STAGES * KEYS; first += KEYS) {
        FETCH(first);
    }
    if (MASK == 1) PREFETCH(AT(mask, MASK_INDEX(0, 8 * lane)));

#define INDEX(row, quad) (min(row, m - 1) * q_steps.s2 + PER_QUAD * (quad) + PER_QUAD / 4 * t)
#define WORD(row, quad)                                                                           \
    (quad >= HEAD_QUADS ? 0                                                                       \
     : HALVES           ? *(__global const uint *)AT(q, INDEX(row, quad))                         \
                        : as_uint(VALUE(q, INDEX(row, quad))))
    uint4 query[BLOCKS][HEAD_STEPS];
    Rows rows[BLOCKS];
    UNROLLED(i, BLOCKS) {
        UNROLLED(d, HEAD_STEPS)
            query[i][d] = rounded((uint4)(WORD(UPPER(i), 2 * d), WORD(LOWER(i), 2 * d),
                                          WORD(UPPER(i), 2 * d + 1), WORD(LOWER(i), 2 * d + 1)));
        UNROLLED(e, VALUE_BLOCKS) rows[i].sums[e] = 0.0f;
        rows[i].largest = -INFINITY, rows[i].total = 0.0f;
    }

#define KEY(j) (first + own + 8 * (j) + 2 * t)
#define EACH_SCORE(action)                                                                        \
    UNROLLED(j, OWN_KEYS / 8) scores[i][j] = (float4)(                                            \
        action(scores[i][j].x, UPPER(i), KEY(j)), action(scores[i][j].y, UPPER(i), KEY(j) + 1),   \
        action(scores[i][j].z, LOWER(i), KEY(j)), action(scores[i][j].w, LOWER(i), KEY(j) + 1))
#define ADD_MASK(score, row, key) masked(score, MASK_AT(MASK == 1 ? 0 : row, key), hides_below)
#define HIDE_UNSEEN(score, row, key) IS_SEEN(row, key) ? score : -INFINITY
    ROLLED for (int first = 0; first < end; first += KEYS) {
        AWAIT_COPIES(STAGES - 1);
        barrier(CLK_LOCAL_MEM_FENCE);
        // A warp that is past the last query or key only helps to fetch.
        if (warp_row < m && first + own < end) {
            __local const float4 *const keys = TILE(first) + own * PITCH;
            float4 scores[BLOCKS][OWN_KEYS / 8];
            UNROLLED(i, BLOCKS) UNROLLED(j, OWN_KEYS / 8) scores[i][j] = 0.0f;
            UNROLLED(d, HEAD_STEPS) UNROLLED(j, OWN_KEYS / 16) {
                const int line = 16 * j + lane / 16 * 8 + lane % 8;
                const uint4 key = rounded(load_blocks(keys + line * PITCH + 2 * d + lane / 8 % 2));
                UNROLLED(i, BLOCKS) {
                    scores[i][2 * j] = multiply_add(query[i][d], key.lo, scores[i][2 * j]);
                    scores[i][2 * j + 1] = multiply_add(query[i][d], key.hi, scores[i][2 * j + 1]);
                }
            }
            UNROLLED(i, BLOCKS) UNROLLED(j, OWN_KEYS / 8) scores[i][j] *= scale;
            if (MASK) UNROLLED(i, BLOCKS) EACH_SCORE(ADD_MASK);
            if (!IS_SEEN(warp_row, first + own + OWN_KEYS - 1))
                UNROLLED(i, BLOCKS) EACH_SCORE(HIDE_UNSEEN);
            UNROLLED(i, BLOCKS) scores_to_weights(&rows[i], scores[i]);
            add_values(rows, scores, keys + VALUE_AT, lane);
        }
        const int next = first + STAGES * KEYS;
        if (next < end || SLICES > 1) barrier(CLK_LOCAL_MEM_FENCE);
        FETCH(next);
    }
    if (SLICES > 1) join_slices(rows, tiles, slice, lane);
    if (slice) return;

#define STORE(row, pair, part)                                                                    \
    if (row < m && (VALUE_QUADS % 2 == 0 || 8 * e + 2 * t < VALUE_QUADS * PER_QUAD)) {            \
        const bool zero = zero_masked_rows && !(total.part > 0.0f);                               \
        const float2 result = zero ? (float2)(0.0f) : pair * share.part;                          \
        __global OUT *const to = AT(out, row * out_steps.s2 + 2 * t) + 8 * e;                     \
        if (IS_HALF(to)) *(__global uint *)to = narrowed_pair(result.x, result.y);                \
        else *(__global float2 *)to = result;                                                     \
    }
    UNROLLED(i, BLOCKS) {
        float2 total = rows[i].total + from_lanes_xor(rows[i].total, 1);
        total += from_lanes_xor(total, 2);
        const float2 share = (float2)(quick_reciprocal(total.x), quick_reciprocal(total.y));
        UNROLLED(e, VALUE_BLOCKS) {
            STORE(UPPER(i), rows[i].sums[e].lo, x)
            STORE(LOWER(i), rows[i].sums[e].hi, y)
        }
    }
}
