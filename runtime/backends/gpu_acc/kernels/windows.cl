// Depthwise convolution and pooling over channels-last images, four channels to a work-item.

// `operators.conv_and_pool` fills it in.
typedef struct {
    int images, channels, height, width, out_height, out_width, kernel_height, kernel_width;
    int stride_y, stride_x, dilation_y, dilation_x, top, left, bottom, right;
    int x_image, x_y, x_x;
} Sweep;

// A work-item's place, when each takes a patch of `tall` by `wide` outputs.
typedef struct {
    int image, y, x, channel;
} Place;

INLINE Place place_of(const Sweep p, uint id, int tall, int wide) {
    const uint quads = p.channels / 4;
    const uint across = (p.out_width + wide - 1) / wide, down = (p.out_height + tall - 1) / tall;
    const uint patch = id / quads, band = patch / across;
    return (Place){band / down, band % down * tall, patch % across * wide, id % quads * 4};
}

#define INSIDE(iy, ix) (((uint)(iy) < p.height) & ((uint)(ix) < p.width))
#define PIXEL(iy, ix) QUAD(x, at.image * p.x_image + (iy) * p.x_y + (ix) * p.x_x + at.channel)
#define OUT_ROW(oy) ((at.image * p.out_height + (oy)) * p.out_width)
#define DENSE(oy, ox) ((OUT_ROW(oy) + (ox)) * p.channels + at.channel)
#define TAP(tap) QUAD(w, (tap) * p.channels + at.channel)
// The bias follows the taps, since each further buffer makes a launch slower.
#define BIAS TAP(p.kernel_height * p.kernel_width)
#define DEPTHWISE_OPERANDS                                                                        \
    INPUT(T, x), INPUT(float, w), INPUT(T, residual), OUTPUT(T, out), const Sweep p,              \
        const Activation activation

KERNEL depthwise(DEPTHWISE_OPERANDS) {
    MAY_LIE_BESIDE(x, out);
    const Place at = place_of(p, get_global_id(0), 1, 1);
    if (at.image >= p.images) return;
    float4 sum = BIAS;
    for (int ky = 0; ky < p.kernel_height; ky++)
        for (int kx = 0; kx < p.kernel_width; kx++) {
            const int iy = at.y * p.stride_y - p.top + ky * p.dilation_y;
            const int ix = at.x * p.stride_x - p.left + kx * p.dilation_x;
            if (INSIDE(iy, ix)) sum += PIXEL(iy, ix) * TAP(ky * p.kernel_width + kx);
        }
    if (residual) sum += QUAD(residual, DENSE(at.y, at.x));
    SET_QUAD(out, DENSE(at.y, at.x), ACTIVATE(sum, activation));
}

#ifdef PATCH
// A square kernel of a size and stride known here. Each input of a patch is loaded once, and
// all loads are in flight together.
KERNEL depthwise_patch(DEPTHWISE_OPERANDS) {
    MAY_LIE_BESIDE(x, out);
    const Place at = place_of(p, get_global_id(0), PATCH, PATCH);
    if (at.image >= p.images) return;
    float4 taps[SIDE * SIDE], sums[PATCH][PATCH];
    UNROLLED(tap, SIDE * SIDE) taps[tap] = TAP(tap);
    const float4 shift = BIAS;
    UNROLLED(i, PATCH) UNROLLED(j, PATCH) sums[i][j] = shift;
    UNROLLED(dy, (PATCH - 1) * STRIDE + SIDE) UNROLLED(dx, (PATCH - 1) * STRIDE + SIDE) {
        const int iy = at.y * STRIDE - p.top + dy, ix = at.x * STRIDE - p.left + dx;
        const float4 nearest = PIXEL(clamp(iy, 0, p.height - 1), clamp(ix, 0, p.width - 1));
        const float4 value = INSIDE(iy, ix) ? nearest : (float4)(0.0f);
        UNROLLED(i, PATCH) UNROLLED(j, PATCH) {
            const int ky = dy - i * STRIDE, kx = dx - j * STRIDE;
            if (ky >= 0 && ky < SIDE && kx >= 0 && kx < SIDE)
                sums[i][j] += value * taps[ky * SIDE + kx];
        }
    }
    UNROLLED(i, PATCH) UNROLLED(j, PATCH)
        if (at.y + i < p.out_height && at.x + j < p.out_width) {
            if (residual) sums[i][j] += QUAD(residual, DENSE(at.y + i, at.x + j));
            SET_QUAD(out, DENSE(at.y + i, at.x + j), ACTIVATE(sums[i][j], activation));
        }
}
#endif

#ifdef STRIP
// The same for a large kernel, whose taps would not fit in registers: a strip of one row, and one
// row of taps at a time. A small image would leave a GPU waiting for each row in turn, so on
// NVIDIA's, SHARERS lanes that lie 32 / SHARERS apart may divide the rows between them.
KERNEL depthwise_strip(DEPTHWISE_OPERANDS) {
    MAY_LIE_BESIDE(x, out);
    const uint id = get_global_id(0), apart = 32 / SHARERS, sharer = id % 32 / apart;
    const Place at = place_of(p, id / 32 * apart + id % apart, 1, STRIP);
    float4 sums[STRIP];
    const float4 shift = sharer ? (float4)(0.0f) : BIAS;
    UNROLLED(j, STRIP) sums[j] = shift;
    const int first_y = at.y * STRIDE - p.top;
    const int end = at.image < p.images ? min(SIDE, p.height - first_y) : 0;
    ROLLED for (int ky = max(0, -first_y) + sharer; ky < end; ky += SHARERS) {
        float4 taps[SIDE];
        UNROLLED(kx, SIDE) taps[kx] = TAP(ky * SIDE + kx);
        UNROLLED(dx, (STRIP - 1) * STRIDE + SIDE) {
            const int ix = at.x * STRIDE - p.left + dx;
            const float4 nearest = PIXEL(first_y + ky, clamp(ix, 0, p.width - 1));
            const float4 value = (uint)ix < p.width ? nearest : (float4)(0.0f);
            UNROLLED(j, STRIP) {
                const int kx = dx - j * STRIDE;
                if (kx >= 0 && kx < SIDE) sums[j] += value * taps[kx];
            }
        }
    }
#if SHARERS > 1
    UNROLLED(bit, 5) if (1 << bit >= apart) UNROLLED(j, STRIP) {
        const float4 own = sums[j];
        sums[j] += (float4)(from_lane_xor(own.x, 1 << bit), from_lane_xor(own.y, 1 << bit),
                            from_lane_xor(own.z, 1 << bit), from_lane_xor(own.w, 1 << bit));
    }
#endif
    if (at.image >= p.images || sharer) return;
    UNROLLED(j, STRIP) if (at.x + j < p.out_width) {
        if (residual) sums[j] += QUAD(residual, DENSE(at.y, at.x + j));
        SET_QUAD(out, DENSE(at.y, at.x + j), ACTIVATE(sums[j], activation));
    }
}
#endif

KERNEL pool(INPUT(T, x), OUTPUT(T, out), const Sweep p, const int average,
            const int count_padding) {
    const Place at = place_of(p, get_global_id(0), 1, 1);
    if (at.image >= p.images) return;
    float4 result = average ? 0.0f : -INFINITY;
    int count = 0;
    for (int ky = 0; ky < p.kernel_height; ky++)
        for (int kx = 0; kx < p.kernel_width; kx++) {
            const int iy = at.y * p.stride_y - p.top + ky * p.dilation_y;
            const int ix = at.x * p.stride_x - p.left + kx * p.dilation_x;
            const bool in_padded = iy < p.height + p.bottom && ix < p.width + p.right;
            count += count_padding ? in_padded : INSIDE(iy, ix);
            if (INSIDE(iy, ix))
                result = average ? result + PIXEL(iy, ix) : fmax(result, PIXEL(iy, ix));
        }
    if (average && count)
        result = (float4)(quotient(result.x, count), quotient(result.y, count),
                          quotient(result.z, count), quotient(result.w, count));
    SET_QUAD(out, DENSE(at.y, at.x), result);
}
