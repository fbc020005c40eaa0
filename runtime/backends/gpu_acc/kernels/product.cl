// The geometry that the matrix-product kernels share. `Product.layout` fills it in.
//
// out[m, n] = activation(sum over k of a[m, k] * b[k, n] + bias[n] + residual[m, n])
//
// The matrix `a` is never built. Its row m is an output pixel (image, y, x) and its column k a
// (tap, channel) of a channels-last input. A plain matrix is m images of one pixel.
// The host makes n, channels and every stride a multiple of four.

typedef struct {
    int m, n, k, b_rows, channels;
    int height, width, out_height, out_width, kernel_width;
    int stride_y, stride_x, dilation_y, dilation_x, top, left;
    int a_image, a_y, a_x, b_row, residual_row, out_row;
    // A launch does outer * inner independent products: matrices of a batch, or groups.
    int outer, inner;
    int a_outer, a_inner, b_outer, b_inner, residual_inner, out_outer, out_inner;
    // Split-K: each of `splits` work-groups sums `split_depth` of k into a matrix of its own.
    int splits, split_depth, out_split;
} Layout;
