"""Each com.microsoft operator that we expand gives onnxruntime's results."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from layertap.errors import ModelError, UnsupportedOperatorError
from layertap.runtime import InferenceSession
from tests.support.guard_pages import guard_pages
from tests.support.networks import assert_close, by_onnxruntime, floats

B, S, PAST, HEADS, SIZE = 2, 5, 3, 4, 16
WIDTH = HEADS * SIZE


class Fed:
    """An operand that is an input of the model. Any other is a constant."""

    def __init__(self, value):
        self.value = np.asarray(value)


def fed(*shape, seed=0):
    return Fed(floats(*shape, seed=seed))


def whole(low, high, *shape, dtype=np.int32):
    return np.random.default_rng(shape).integers(low, high, shape).astype(dtype)


def node(op, *operands, outputs="y", domain="com.microsoft", **attributes):
    """A model of one node, and its inputs. `outputs` has a letter for each, or _ for none."""
    names = ["" if x is None else f"in{slot}" for slot, x in enumerate(operands)]
    given = {name: x for name, x in zip(names, operands, strict=True) if name}
    feeds = {name: x.value for name, x in given.items() if isinstance(x, Fed)}
    results = [letter.strip("_") for letter in outputs]
    graph = helper.make_graph(
        [helper.make_node(op, names, results, "node", domain=domain, **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feeds.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in results if name],
        [numpy_helper.from_array(np.asarray(x), n) for n, x in given.items() if n not in feeds],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds


X, ROW = fed(B, S, WIDTH), floats(WIDTH)
QKV = X, floats(WIDTH, 3 * WIDTH) / 8, floats(3 * WIDTH)
LENGTHS = Fed(np.int32([S, 3]))
RAW_MASK = Fed(np.int32([[1] * S, [0, 1, 1, 1, 0]]))
TABLES = np.cos(floats(20, SIZE // 2)), np.sin(floats(20, SIZE // 2))
SHORT_TABLES = tuple(table[:, :4] for table in TABLES)
POSITIONS = Fed(whole(0, 20, B, S, dtype=np.int64))
BYTES, SCALE = whole(-60, 60, WIDTH, 24, dtype=np.int8), np.float32(0.02)
CODES, ZERO = Fed(whole(0, 255, B, S, WIDTH, dtype=np.uint8)), np.uint8(120)
WORDS, SEGMENTS = Fed(whole(0, 30, B, S)), Fed(whole(0, 2, B, S))
EMBEDDINGS = floats(30, WIDTH), floats(9, WIDTH), floats(2, WIDTH), ROW, ROW / 2


def attention(*more, outputs="y", **attributes):
    return node("Attention", *QKV, *more, outputs=outputs, num_heads=HEADS, **attributes)


def multi_head(*operands, outputs="y", **attributes):
    return node("MultiHeadAttention", X, *operands, outputs=outputs, num_heads=HEADS, **attributes)


def grouped(tokens, past, lengths, *more, packed=False, **attributes):
    widths = [2 * WIDTH, 0, 0] if packed else [WIDTH, WIDTH // 2, WIDTH // 2]
    batch = len(lengths)
    operands = [fed(batch, tokens, n, seed=i) if n else None for i, n in enumerate(widths)]
    caches = [fed(batch, 2, past, SIZE, seed=i) for i in range(2)]
    sizes = Fed(np.int32(lengths) - 1), np.int32(max(lengths))
    model, feeds = node(
        "GroupQueryAttention",
        *(*operands, *caches, *sizes, *more),
        outputs="ykv",
        num_heads=HEADS,
        kv_num_heads=2,
        **attributes,
    )
    if {*lengths} != {past + tokens}:  # what a cache holds beyond a row's length is not defined
        del model.graph.output[1:]
    return model, feeds


def n_bits(rows, depth=80, columns=37, bits=4, block=32, zero=None, bias=None, group=None):
    blocks = -(-depth // block)
    weights = whole(0, 256, columns, blocks, block * bits // 8, dtype=np.uint8)
    zeros = {
        None: None,
        "packed": whole(0, 256, columns * -(-blocks * bits // 8), dtype=np.uint8),
        "float": 8 + floats(columns * blocks),
    }[zero]
    operands = fed(*rows, depth), weights, floats(columns * blocks), zeros, group, bias
    return node("MatMulNBits", *operands, K=depth, N=columns, bits=bits, block_size=block)


CASES = {
    "Gelu": node("Gelu", X),
    "BiasGelu": node("BiasGelu", X, ROW),
    "FastGelu": node("FastGelu", X, ROW),
    "QuickGelu": node("QuickGelu", X, alpha=1.3),
    "FusedMatMul": node("FusedMatMul", X, floats(7, WIDTH), transB=1, alpha=0.5),
    "FusedMatMul, batches": node(
        "FusedMatMul", fed(4, 2, 3, 6), fed(4, 2, 3, 5), transA=1, transBatchA=1, transBatchB=1
    ),
    "FusedGemm": node(
        "FusedGemm", fed(3, 8), floats(6, 8), floats(6), transB=1,
        activation="LeakyRelu", activation_alpha=0.3,
    ),
    "FusedConv": node(
        "FusedConv", fed(1, 3, 6, 6), floats(4, 3, 3, 3), floats(4), fed(1, 4, 4, 4),
        activation="Clip", activation_params=[-1.0, 2.0],
    ),
    "SimplifiedLayerNormalization": node("SimplifiedLayerNormalization", X, ROW, domain=""),
    "SkipLayerNormalization": node(
        "SkipLayerNormalization", X, fed(S, WIDTH), ROW, ROW / 2, ROW / 3, outputs="y__s"
    ),
    "SkipSimplifiedLayerNormalization": node(
        "SkipSimplifiedLayerNormalization", X, fed(B, S, WIDTH, seed=1), ROW, outputs="y__s"
    ),
    "EmbedLayerNormalization": node(
        "EmbedLayerNormalization", WORDS, SEGMENTS, *EMBEDDINGS, RAW_MASK, outputs="yms"
    ),
    "EmbedLayerNormalization, bare": node(
        "EmbedLayerNormalization", WORDS, None, *EMBEDDINGS[:2], None, ROW, ROW, outputs="ym"
    ),
    "QEmbedLayerNormalization": node(
        "QEmbedLayerNormalization", WORDS, SEGMENTS,
        *(whole(0, 255, *x.shape, dtype=np.uint8) for x in EMBEDDINGS),
        RAW_MASK, *[SCALE] * 5, *[ZERO] * 5, outputs="ym",
    ),
    "Attention": attention(),
    "Attention, lengths": attention(LENGTHS),
    "Attention, ends and starts": attention(Fed(np.int32([S, 4, 0, 2]))),
    "Attention, mask and bias": attention(RAW_MASK, None, fed(1, HEADS, S, S), scale=0.1),
    "Attention, mask by query": attention(Fed(whole(0, 2, B, S, S) | np.eye(S, dtype=np.int32))),
    "Attention, past": attention(
        None, fed(2, B, HEADS, PAST, SIZE), outputs="yp", unidirectional=1
    ),
    "Attention, widths": attention(qkv_hidden_sizes=[48, 48, 96]),
    "QAttention": node(
        "QAttention", CODES, whole(-9, 9, WIDTH, 3 * WIDTH, dtype=np.int8), QKV[2],
        SCALE, SCALE, LENGTHS, ZERO, np.int8(0), num_heads=HEADS,
    ),
    "MultiHeadAttention": multi_head(fed(B, 7, WIDTH), fed(B, 7, WIDTH, seed=1), QKV[2]),
    "MultiHeadAttention, mask": multi_head(X, X, None, RAW_MASK, fed(B, 1, S, S)),
    "MultiHeadAttention, cross": multi_head(*(fed(B, HEADS, 7, SIZE, seed=i) for i in range(2))),
    "MultiHeadAttention, past": multi_head(
        X, X, None, None, None, *(fed(B, HEADS, PAST, SIZE, seed=i) for i in range(2)),
        outputs="ykv", unidirectional=1,
    ),
    "RotaryEmbedding": node("RotaryEmbedding", X, POSITIONS, *TABLES),
    "RotaryEmbedding, interleaved": node(
        "RotaryEmbedding", fed(B, HEADS, S, SIZE), Fed([4]), *TABLES, interleaved=1
    ),
    "RotaryEmbedding, partial": node(
        "RotaryEmbedding", X, POSITIONS, *SHORT_TABLES, num_heads=HEADS, rotary_embedding_dim=8
    ),
    "GroupQueryAttention, prompt": grouped(S, 0, [S, S], *TABLES, do_rotary=1),
    "GroupQueryAttention, token": grouped(1, PAST, [4, 4], *TABLES, do_rotary=1, packed=True),
    "GroupQueryAttention, second prompt": grouped(S, PAST, [8], softcap=2.0),
    "GroupQueryAttention, unequal rows": grouped(1, 6, [7, 3], *TABLES, do_rotary=1),
    "GroupQueryAttention, spare room": grouped(1, 12, [5, 5]),
    "GroupQueryAttention, window": grouped(S, 0, [S], local_window_size=2),
    "DynamicQuantizeMatMul": node(
        "DynamicQuantizeMatMul", X, BYTES, floats(24) / 50, np.zeros(24, np.int8), floats(24)
    ),
    "MatMulIntegerToFloat": node("MatMulIntegerToFloat", CODES, BYTES, SCALE, SCALE, ZERO),
    "QLinearWhere": node(
        "QLinearWhere", X.value > 0, CODES, SCALE, ZERO, CODES, SCALE * 2, ZERO, SCALE, ZERO
    ),
    "MatMulNBits": n_bits([1]),
    "MatMulNBits, two rows": n_bits([2, 1], zero="packed", bias=floats(37)),
    "MatMulNBits, many rows": n_bits([3, 50], zero="packed", bias=floats(37), block=16),
    "MatMulNBits, bytes": n_bits([1], bits=8, zero="packed", block=128),
    "MatMulNBits, bytes and rows": n_bits([9], bits=8, columns=64),
    "MatMulNBits, two bits": n_bits([4], bits=2, depth=128),
    "MatMulNBits, float zero points": n_bits([4], zero="float"),
    "MatMulNBits, groups": n_bits([4], depth=96, group=whole(0, 3, 96)),
    "GatherBlockQuantized": node(
        "GatherBlockQuantized", whole(0, 256, 30, 32, dtype=np.uint8), WORDS, floats(30, 2),
        whole(0, 256, 30, 1, dtype=np.uint8), block_size=32,
    ),
    "GatherBlockQuantized, bytes": node(
        "GatherBlockQuantized", whole(0, 256, 30, 32, dtype=np.uint8), WORDS, floats(30, 2),
        block_size=16, bits=8,
    ),
}  # fmt: skip


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef"])
def test_an_operator_agrees_with_onnxruntime_on_one_backend(name, backend):
    model, feeds = CASES[name]
    with InferenceSession(model, backends=[backend], threads=1) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


@pytest.mark.parametrize("at_end", [False, True])
@pytest.mark.parametrize("name", [x for x in CASES if x.startswith(("MatMulNBits", "GroupQuery"))])
def test_the_kernels_stay_inside_their_buffers(name, at_end):
    model, feeds = CASES[name]
    with guard_pages(at_end), InferenceSession(model, threads=2) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


def test_four_bit_weights_stay_packed():
    model, feeds = n_bits([1], depth=512, columns=512)
    with InferenceSession(model, threads=1) as session:
        capture = session.profiler.capture(1)
        session.run(None, feeds)
        (memory,) = capture.inferences(60)[0].plan.memory
    assert 512 * 512 / 2 < memory.weight_bytes < 512 * 512


@pytest.mark.parametrize("backend", ["CpuAcc", "CpuRef"])
def test_a_dynamically_quantised_lstm(backend):
    w, r = (whole(-60, 60, 2, depth, 32, dtype=np.int8) for depth in (6, 8))
    scale, zero = np.abs(floats(2, 32)) / 100, np.zeros((2, 32), np.int8)
    model, feeds = node(
        "DynamicQuantizeLSTM",
        *(fed(9, 3, 6), w, r, floats(2, 64), None, None, None, None, scale, zero, scale, zero),
        outputs="yhc",
        hidden_size=8,
        direction="bidirectional",
    )
    with InferenceSession(model, backends=[backend], threads=1) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


def test_a_variant_with_no_expansion_is_left_to_onnxruntime():
    model, feeds = grouped(S, 0, [S], smooth_softmax=1)
    with pytest.raises(UnsupportedOperatorError, match="add the backend OnnxRuntime"):
        InferenceSession(model)
    with InferenceSession(model, backends=["CpuAcc", "OnnxRuntime"]) as session:
        assert_close(session.run(None, feeds), by_onnxruntime(model, feeds))


def test_weights_that_are_too_few_are_refused_with_the_cause():
    model, _ = node(
        "MatMulNBits", X, np.zeros((4, 1, 16), np.uint8), floats(8), K=WIDTH, N=4, block_size=32
    )
    with pytest.raises(ModelError, match=r"MatMulNBits.*32 quantised values, not 64"):
        InferenceSession(model)
