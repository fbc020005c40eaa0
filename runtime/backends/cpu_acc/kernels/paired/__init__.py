"""Matrix products by Winograd's inner-product method (1968), for processors with spare adders.

    a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1

The last two terms belong to a row alone and to a column alone, so each is summed once. A pair of
terms then costs one multiplication less and two additions more. Half of the terms are paired, which
is all that sixteen registers allow.

The sums lose digits unless a and b are of one size. So `scaling` brings every term and column of
the weights to a size of 1 at load, and every row as the network runs. Its scales are powers of two,
which round nothing.
"""
