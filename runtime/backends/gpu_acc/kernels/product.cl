// The geometry that the matrix-product kernels share. `Product.layout` fills it in.
//
// out[m, n] = activation((sum over k of a[m, k] * b[k, n] + bias[n]) * gain[n] + residual[m, n])
//
// The matrix `a` is never built. Its row m is an output pixel (image, y, x) and its column k a
// (tap, channel) of a channels-last input. A plain matrix is m images of one pixel.
// `b` lies in `b_lines` lines, `b_line` apart: its rows, or for the tensor cores its columns.
// The host makes n, channels and every stride a multiple of four, or of eight for float16.

typedef struct {
    int m, n, k, b_lines, channels;
    int height, width, out_height, out_width, kernel_width;
    int stride_y, stride_x, dilation_y, dilation_x, top, left;
    int a_image, a_y, a_x, b_line, residual_row, out_row;
    // A launch does outer * inner independent products: matrices of a batch, or groups.
    int outer, inner;
    int a_outer, a_inner, b_outer, b_inner, residual_inner, out_outer, out_inner;
    // Split-K: each of `splits` work-groups sums `split_depth` of k into a matrix of its own.
    int splits, split_depth, out_split;
} Layout;

// What a product takes besides, if it normalises its rows: see row_norm.cl.
#if NORM
#define NORM_OPERANDS , INPUT(float, column_sums), const float epsilon
#define NORM_ARGUMENTS , column_sums, column_sums_at, epsilon
#else
#define NORM_OPERANDS
#define NORM_ARGUMENTS
#endif
#define KEEPS_ROWS (NORM > 1)
#if KEEPS_ROWS
#define KEPT_OPERANDS , OUTPUT(IN, kept), INPUT(float, scale), INPUT(float, shift)
#define KEPT_ARGUMENTS , kept, kept_at, scale, scale_at, shift, shift_at
#else
#define KEPT_OPERANDS
#endif

// Where the window of row m starts in `a`: its offset, and the pixel, which may be in the padding.
typedef struct {
    int at, y, x;
} Corner;

INLINE Corner corner_of(const Layout p, uint m) {
    const uint pixels = p.out_height * p.out_width;
    uint image = m, y = 0, x = 0;
    if (pixels > 1) {
        image = m / pixels, x = m - image * pixels;
        y = x / p.out_width, x -= y * p.out_width;
    }
    y = y * p.stride_y - p.top, x = x * p.stride_x - p.left;
    // A row past the last one lies far outside the image.
    return (Corner){image * p.a_image + y * p.a_y + x * p.a_x, m < p.m ? (int)y : -(1 << 30), x};
}

// Column k of `a`, as a tap of the window and a channel.
typedef struct {
    int y, x, channel;
} Tap;

INLINE Tap tap_of(const Layout p, uint k) {
    if (k < p.channels) return (Tap){0, 0, k};
    const uint tap = k / p.channels;
    return (Tap){tap / p.kernel_width, tap % p.kernel_width, k % p.channels};
}

INLINE Tap tap_after(Tap tap, const Layout p, int step) {
    ROLLED for (tap.channel += step; tap.channel >= p.channels; tap.channel -= p.channels)
        if (++tap.x == p.kernel_width) tap.x = 0, tap.y++;
    return tap;
}

#define DOWN_BY(tap) ((uint)(tap).y * p.dilation_y)
#define RIGHT_BY(tap) ((uint)(tap).x * p.dilation_x)
#define TAP_OFFSET(tap) (DOWN_BY(tap) * p.a_y + RIGHT_BY(tap) * p.a_x + (tap).channel)
#define IS_WITHIN(corner, tap, height)                                                            \
    (((corner).y + DOWN_BY(tap) < (height)) & ((corner).x + RIGHT_BY(tap) < p.width))
