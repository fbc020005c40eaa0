// Attention in portable OpenCL. Eight work-items share ITEM_QUERIES rows: each takes ITEM_KEYS of
// the keys for the scores, and then an eighth of the values' columns for the result. Queries and
// keys are HEAD_QUADS long, and values VALUE_QUADS.

#define ACROSS 8
#define DOWN (GROUP / ACROSS)
#define ITEM_QUERIES (QUERIES / DOWN)
#define ITEM_KEYS (KEYS / ACROSS)
#define ITEM_QUADS ((VALUE_QUADS + ACROSS - 1) / ACROSS)

// Fills `count` lines of a tile from the row `first` on, with zeros after `rows`.
#define FILL(tile, count, quads, tensor, first, rows)                                             \
    UNROLLED(pass, (count * quads + GROUP - 1) / GROUP) {                                         \
        const int line = (id + pass * GROUP) / quads, quad = (id + pass * GROUP) % quads;         \
        const int index = (first + line) * tensor##_steps.s2 + 4 * quad;                          \
        if (line < count)                                                                         \
            tile[line][quad] = first + line < rows ? QUAD(tensor, index) : (float4)(0.0f);        \
    }

GROUP_KERNEL(GROUP) attention(ATTENTION_OPERANDS) {
    // Odd pitches avoid bank conflicts.
    __local float4 queries[QUERIES][HEAD_QUADS | 1], keys[KEYS][HEAD_QUADS | 1];
    __local float4 values[KEYS][VALUE_QUADS], weights[QUERIES][KEYS / 4 | 1];
    __local float4 parts[QUERIES][ACROSS / 4];
    const int id = get_local_id(0) & (GROUP - 1), x = id % ACROSS, y = id / ACROSS;
    FIND_HEAD();
#define LINE(i) (y + (i) * DOWN)
#define OWN(tile, i, index) ((__local float *)tile[LINE(i)])[index]

    float4 sums[ITEM_QUERIES][ITEM_QUADS];
    float largest[ITEM_QUERIES], total[ITEM_QUERIES];
    UNROLLED(i, ITEM_QUERIES) {
        largest[i] = -INFINITY, total[i] = 0.0f;
        UNROLLED(e, ITEM_QUADS) sums[i][e] = 0.0f;
    }
    FILL(queries, QUERIES, HEAD_QUADS, q, first_row, m)
    ROLLED for (int first = 0; first < end; first += KEYS) {
        FILL(keys, KEYS, HEAD_QUADS, k, first, n)
        FILL(values, KEYS, VALUE_QUADS, v, first, n)
        barrier(CLK_LOCAL_MEM_FENCE);
        float scores[ITEM_QUERIES][ITEM_KEYS];
        UNROLLED(i, ITEM_QUERIES) UNROLLED(j, ITEM_KEYS) scores[i][j] = 0.0f;
        _Pragma("unroll 4") for (int d = 0; d < HEAD_QUADS; d++) UNROLLED(j, ITEM_KEYS) {
            const float4 key = keys[x + j * ACROSS][d];
            UNROLLED(i, ITEM_QUERIES) {
                const float4 a = queries[LINE(i)][d];
                scores[i][j] = scores[i][j] + a.x * key.x + a.y * key.y + a.z * key.z + a.w * key.w;
            }
        }
        UNROLLED(i, ITEM_QUERIES) {
            float top = largest[i];
            UNROLLED(j, ITEM_KEYS) {
                const int row = first_row + LINE(i), key = first + x + j * ACROSS;
                float score = scale * scores[i][j];
                if (mask) score = masked(score, MASK_AT(row, key), hides_below);
                scores[i][j] = IS_SEEN(row, key) ? score : -INFINITY;
                top = fmax(top, scores[i][j]);
            }
            OWN(parts, i, x) = top;
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        UNROLLED(i, ITEM_QUERIES) {
            const float4 tops = fmax(parts[LINE(i)][0], parts[LINE(i)][1]);
            const float top = fmax(fmax(tops.x, tops.y), fmax(tops.z, tops.w));
            const float shrink = EXP(largest[i] - anchor(top));
            largest[i] = top, total[i] *= shrink;
            UNROLLED(e, ITEM_QUADS) sums[i][e] *= shrink;
            UNROLLED(j, ITEM_KEYS) {
                const float weight = EXP(scores[i][j] - anchor(top));
                OWN(weights, i, x + j * ACROSS) = weight, total[i] += weight;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        _Pragma("unroll 2") for (int j = 0; j < KEYS / 4; j++) UNROLLED(e, ITEM_QUADS) {
            float4 four[4];
            UNROLLED(r, 4) four[r] = values[4 * j + r][min(x + e * ACROSS, VALUE_QUADS - 1)];
            UNROLLED(i, ITEM_QUERIES) {
                const float4 w = weights[LINE(i)][j];
                sums[i][e] =
                    sums[i][e] + w.x * four[0] + w.y * four[1] + w.z * four[2] + w.w * four[3];
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }

    UNROLLED(i, ITEM_QUERIES) OWN(parts, i, x) = total[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    UNROLLED(i, ITEM_QUERIES) {
        const float4 totals = parts[LINE(i)][0] + parts[LINE(i)][1];
        const float whole = totals.x + totals.y + totals.z + totals.w;
        const bool zero = zero_masked_rows && !(whole > 0.0f);
        UNROLLED(e, ITEM_QUADS) if (first_row + LINE(i) < m && x + e * ACROSS < VALUE_QUADS)
            SET_QUAD(out, (first_row + LINE(i)) * out_steps.s2 + 4 * (x + e * ACROSS),
                     zero ? (float4)(0.0f) : sums[i][e] * (1.0f / whole));
    }
}
