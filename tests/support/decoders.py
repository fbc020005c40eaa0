"""A one-block decoder with a key-value cache, spelt as PyTorch's exporters spell Llama."""

import numpy as np

from tests.support.networks import floats, parsed

VOCABULARY, WIDTH = 50, 24

TRANSPOSED = "kt = Transpose <perm = [0,1,3,2]> (kr)"
TRANSPOSED_FLAT = """
    ks = Shape (kr)  front = Slice (ks, i0, i2)  n = Slice (ks, i2, i3)
    flat = Concat <axis = 0> (last, n, size)  back = Concat <axis = 0> (front, size, n)
    k3 = Reshape (kr, flat)  t3 = Transpose <perm = [0,2,1]> (k3)  kt = Reshape (t3, back)"""


def _rms_norm(x, y):
    return f"""{y}1 = Pow ({x}, two)  {y}2 = ReduceMean ({y}1, last)  {y}3 = Add ({y}2, tiny)
        {y}4 = Sqrt ({y}3)  {y}5 = Reciprocal ({y}4)  {y}6 = Mul ({x}, {y}5)
        {y} = Mul (gain, {y}6)"""


def _heads(y):
    return f"""{y}1 = MatMul (normed, w{y})  {y}2 = Reshape ({y}1, {y}_split)
        {y} = Transpose <perm = [0,2,1,3]> ({y}2)"""


def _rotary(x, y):
    return f"""{y}1 = Slice ({x}, i0, half, last)  {y}2 = Slice ({x}, half, end, last)
        {y}3 = Neg ({y}2)  {y}4 = Concat <axis = -1> ({y}3, {y}1)
        {y}5 = Mul ({x}, cos)  {y}6 = Mul ({y}4, sin)  {y} = Add ({y}5, {y}6)"""


def _repeated(x, y, axis):
    return f"""{y}1 = Shape ({x})  {y}b = Slice ({y}1, i0, i1)  {y}n = Slice ({y}1, i2, i3)
        {y}2 = Concat <axis = 0> ({y}b, spread, {y}n, size)
        {y}3 = Concat <axis = 0> ({y}b, all_heads, {y}n, size)
        {y}4 = Unsqueeze ({x}, i{axis})  {y}5 = Expand ({y}4, {y}2)  {y} = Reshape ({y}5, {y}3)"""


def decoder(heads=6, groups=2, size=16, transposed=TRANSPOSED, repeat_axis=2):
    """With a `repeat_axis` of 1 the heads are tiled, which is not grouped-query attention."""
    cache = f"[batch,{groups},past,{size}]"
    text = f"""decoder (int64[batch,tokens] input_ids, int64[batch,total] attention_mask,
        int64[batch,tokens] position_ids, float{cache} past_key, float{cache} past_value)
        => (float[batch,tokens,{VOCABULARY}] logits, float[?,?,?,?] present_key,
            float[?,?,?,?] present_value) {{
        x = Gather (embedding, input_ids)
        position = Unsqueeze (position_ids, beside)  turns = Cast <to = 1> (position)
        angles = Mul (turns, speeds)  cos = Cos (angles)  sin = Sin (angles)
        sizes = Shape (attention_mask)  total = Gather (sizes, one)
        places = Range (zero, total, one)  seen = LessOrEqual (places, position)
        real = Cast <to = 9> (attention_mask)  wide = Unsqueeze (real, middle)
        kept = And (seen, wide)  mask = Where (kept, nothing, lowest)
        {_rms_norm("x", "normed")}  {_heads("q")}  {_heads("k")}  {_heads("v")}
        {_rotary("q", "qr")}  {_rotary("k", "new_key")}
        present_key = Concat <axis = 2> (past_key, new_key)
        present_value = Concat <axis = 2> (past_value, v)
        {_repeated("present_key", "kr", repeat_axis)}
        {_repeated("present_value", "vr", repeat_axis)}  {transposed}
        s = MatMul (qr, kt)  scaled = Mul (s, scale)  masked = Add (scaled, mask)
        p = Softmax (masked)  c = MatMul (p, vr)  ct = Transpose <perm = [0,2,1,3]> (c)
        joined = Reshape (ct, whole)  o = MatMul (joined, wo)  h = Add (x, o)
        {_rms_norm("h", "again")}
        g = MatMul (again, wg)  gs = Sigmoid (g)  ga = Mul (g, gs)  u = MatMul (again, wu)
        gated = Mul (ga, u)  d = MatMul (gated, wd)  y = Add (h, d)  logits = MatMul (y, wl)
    }}"""
    inner, outer = heads * size, groups * size
    shapes = {"q": inner, "k": outer, "v": outer, "g": 40, "u": 40, "l": VOCABULARY}
    weights = {f"w{n}": floats(WIDTH, x, seed=ord(n)) / 4 for n, x in shapes.items()}
    spread = [groups, heads // groups]
    return parsed(
        text,
        18,
        **weights,
        **{f"i{i}": [i] for i in range(4)},
        **{f"{n}_split": [0, 0, shapes[n] // size, size] for n in "qkv"},
        wo=floats(inner, WIDTH) / 8, wd=floats(40, WIDTH) / 8, gain=floats(WIDTH),
        embedding=floats(VOCABULARY, WIDTH), speeds=np.tile(floats(size // 2), 2),
        two=2.0, tiny=1e-5, nothing=0.0, lowest=-3e38, scale=size**-0.5, zero=0, one=1,
        last=[-1], half=[size // 2], end=[2**62], size=[size], all_heads=[heads],
        spread=spread if repeat_axis == 2 else spread[::-1],
        beside=[1, 3], middle=[1, 2], whole=[0, 0, inner],
    )  # fmt: skip


def step_inputs(tokens, past, batch=1, groups=2, size=16):
    """The decoder's inputs for so many new tokens after so many earlier ones."""
    return {
        "input_ids": np.random.default_rng(past).integers(0, VOCABULARY, (batch, tokens)),
        "attention_mask": np.ones((batch, past + tokens), np.int64),
        "position_ids": np.arange(past, past + tokens)[None].repeat(batch, 0),
        "past_key": floats(batch, groups, past, size, seed=1),
        "past_value": floats(batch, groups, past, size, seed=2),
    }
