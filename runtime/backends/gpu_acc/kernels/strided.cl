// Walks up to four strided tensors of one shape together. `views.walk` makes the description.

typedef struct {
    int size, rank;
    int sizes[RANK];  // innermost first
    int strides[4][RANK];
} Walk;

// The offset of element `index` in each tensor.
INLINE int4 locate(const Walk walk, uint index) {
    int4 at = 0;
    UNROLLED(d, RANK) if (d < walk.rank) {
        const uint rest = d + 1 < walk.rank ? index / walk.sizes[d] : 0;
        const int4 strides = (int4)(walk.strides[0][d], walk.strides[1][d], walk.strides[2][d],
                                    walk.strides[3][d]);
        at += (int)(index - rest * walk.sizes[d]) * strides;
        index = rest;
    }
    return at;
}
